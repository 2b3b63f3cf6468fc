"""An event log as launches: what each start of training recorded, up to its end or its last sign of life."""

import math
import re
from array import array
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_llmft.engine.progress import HEARTBEAT_SECONDS, NOT_FINITE
from lightning_llmft.records import Action, Verdict
from lightning_llmft.reports.run.records import Log, Record, is_count, number, shown

# What no hard batch can cause.
HARD_KINDS = ("checksum", "operator", "recompute", "update", "matmul")
_INJECTORS = ("flip", "never_struck")
# These clear an alarm without an incident, up to this many steps after it.
_ACQUITTALS, _ACQUITTAL_STEPS = ("outvoted", "noise", "update_unchecked"), 2
# What narrows the checks, or bears on the run's health.
_GAPS = (
    *("unchecked", "update_unchecked", "unrepeatable_regions", "noisy_regions", "self_updating", "replicas_apart"),
    *("no_second_opinion", "centred_loss", "sanitized", "not_replayed", "noise"),
)
_WARNINGS = ("checkpoint_wrong", "unrepeated", "nothing_learnt", "snapshot_damaged")
_MOST_GAPS = 40
_RESTORED = re.compile(r"restored step (\d{1,14}) and ran ([\d,]{1,18}) step")
_RATIO = re.compile(r"was (\d[\d.,]{0,12}(?:e\+\d{1,3})?)× its usual size")
_PLACE = re.compile(r"on host (.+?), rank \d+, (?:device|one of the devices) (.+?), the operator ")


class Place(NamedTuple):
    host: str
    device: str

    def __str__(self) -> str:
        which = "one of the devices" if "|" in self.device else "device"
        return f"host {self.host}, {which} {self.device.replace('|', ', ')}"


@dataclass(slots=True)
class Happening:
    """An incident, or an alarm, which has no ``verdict``. ``kind`` is that of the alarm."""

    step: int
    time: float
    text: str
    kind: str = ""
    rank: int | None = None
    place: Place | None = None
    verdict: str = ""
    action: str = ""
    evidence: str = ""
    seconds: float = 0.0

    @property
    def is_fault(self) -> bool:
        return self.verdict != Verdict.REPRODUCIBLE if self.verdict else self.kind in HARD_KINDS

    @property
    def is_repaired(self) -> bool:
        return self.action in (Action.REPLAY, Action.ROLLBACK)

    @property
    def redone(self) -> tuple[int, int]:
        """The first and the last step that its repair ran again."""
        if found := _RESTORED.search(self.text):
            return int(found[1]), int(found[1]) + int(found[2].replace(",", "") or 0)
        return self.step, self.step


class Column(NamedTuple):
    """For each block, by how many tenths of a power of ten it exceeded its usual size in these steps."""

    first: int
    last: int
    blocks: tuple[str, ...]
    tenths: list[int]


class Notice(NamedTuple):
    event: str
    step: int
    text: str


class Stop(NamedTuple):
    step: int
    cause: str
    checkpoint: str


class EvidenceFile(NamedTuple):
    place: Place
    step: int
    file: str
    inputs: str
    kind: str
    platform: dict[str, str]


@dataclass(eq=False)
class Launch:
    """Attributes:
    last_step: How far it is known to have come.
    watched: The protected steps that its checkpoint had on record.
    error: The exception that it ended with.
    alarms: The severe ones that got no verdict.
    spikes: Alarms' reasons, with their step and size, for the ranks whose sizes the log does not hold.
    undone: For each loss, whether a rollback has replaced its step.
    flipped: The steps whose first attempt the injector struck.
    outvoted: The steps in which a majority replaced an attempt, without an incident.
    """

    log: Path
    start: Record
    began: float
    first_step: int

    def __post_init__(self) -> None:
        start = self.start
        self.last_seen, self.last_step, self.has_ended = self.began, self.first_step, False
        self.has_start = start.fields["event"] == "start"
        self.recovers = bool(start.flag("recovery"))
        self.is_drill = bool(start.flag("drill"))
        # Release 0.2.0 had no operator checks, and so no bound.
        self.is_legacy = self.has_start and "bound" not in start.fields
        self.bound, self.ranks = start.count("bound"), start.count("ranks") or 1
        self.watched, self.error = start.count("watched"), ""
        self.places = [_place(Record(one)) for one in start.items("places")]
        self.platform = _platform(start)
        self.incidents: list[Happening] = []
        self.alarms: list[Happening] = []
        self.spikes: list[tuple[int, str, int]] = []
        self.warnings: list[Notice] = []
        self.gaps: dict[str, None] = {}
        self.coverage: Record | None = None
        self.evidence: list[EvidenceFile] = []
        self.stop: Stop | None = None
        self.recovery_off: Notice | None = None
        self.loss_steps, self.losses, self.undone = array("q"), array("d"), bytearray()
        self.columns: list[Column] = []
        self.steps = self.checked = 0
        self.seconds: float | None = None
        self.flipped: set[int] = set()
        self.outvoted: set[int] = set()
        self._longest_silence = HEARTBEAT_SECONDS

    @property
    def model(self) -> tuple[int | None, int | None]:
        """All that a log tells about which model it trained."""
        return self.start.count("gradients"), self.start.count("layers")

    def is_live(self, now: float) -> bool:
        return not (self.has_ended or self.stop) and now - self.last_seen < max(3 * self._longest_silence, 600)

    def is_recovering_at(self, step: int) -> bool:
        return self.recovers and not (self.recovery_off and step >= self.recovery_off.step)

    def note_injected(self, record: Record) -> None:
        self.is_drill = True
        # A later attempt belongs to a repair, which keeps only what is confirmed.
        if record.fields["event"] == "flip" and not record.count("attempt"):
            self.flipped.add(record.fields["step"])

    def add(self, record: Record) -> None:
        event, step = record.fields["event"], record.fields["step"]
        if (time := record.time) is not None and time > self.last_seen:
            self._longest_silence, self.last_seen = max(self._longest_silence, time - self.last_seen), time
        self.last_step = max(self.last_step, step)
        if event == "progress":
            self._add_progress(record)
        elif event in _INJECTORS:
            self.note_injected(record)
        elif event == "alarm":
            self._add_alarm(record, step)
        elif event == "incident":
            self._add_incident(record, step)
        elif event == "withdrawn" and self.alarms and self.alarms[-1].step == step:
            self.alarms.pop()
        elif event == "evidence_file" and (place := _place(record)):
            names = map(record.text, ("file", "inputs", "kind"))
            self.evidence.append(EvidenceFile(place, step, next(names), next(names), next(names), _platform(record)))
        elif event == "coverage":
            self.coverage = record
        elif event == "sampling":
            self.bound = record.count("bound") or self.bound
        elif event == "stop":
            self.stop = Stop(step, record.text("cause"), record.text("checkpoint"))
        elif event == "recovery_off":
            self.recovery_off = Notice(event, step, record.text("cause"))
        elif event == "end":
            self.has_ended, self.error = True, record.text("error")
            if self.seconds is None and not self.first_step:  # the count goes on from a checkpoint's
                self.seconds = record.seconds("seconds")
        elif event in _WARNINGS:
            self.warnings.append(Notice(event, step, record.text("message")))
        elif event in _GAPS and len(self.gaps) < _MOST_GAPS and (message := record.text("message")):
            self.gaps[message] = None
        if event in ("outvoted", "recomputed_again", "retried"):
            self.outvoted.add(step)
        if event in _ACQUITTALS and self.is_recovering_at(step):
            self._settle_alarms(step - _ACQUITTAL_STEPS)

    def _add_alarm(self, record: Record, step: int) -> None:
        reason, kind, rank = record.text("reason"), record.text("kind"), record.count("rank")
        if rank and (ratio := _RATIO.search(reason)) and (size := number(ratio[1].replace(",", ""))):
            self.spikes.append((step, reason, round(min(10 * math.log10(size), NOT_FINITE))))
        elif rank and kind == "non_finite":
            self.spikes.append((step, reason, NOT_FINITE))
        if named := _PLACE.match(reason):
            place: Place | None = Place(named[1], named[2].replace(", ", "|"))
        else:
            at = 0 if self.ranks == 1 else rank
            place = self.places[at] if at is not None and at < len(self.places) else None
        if record.flag("severe") is not False:
            self.alarms.append(Happening(step, self.last_seen, reason, kind, rank, place))

    def _add_incident(self, record: Record, step: int) -> None:
        self.recovers = True
        incident = Happening(step, self.last_seen, record.text("message"), self._settle_alarms(step))
        incident.rank, incident.place, incident.seconds = (
            record.count("rank"),
            _place(record),
            record.seconds("seconds"),
        )
        incident.verdict, incident.action = record.text("verdict") or "unknown", record.text("action") or "unknown"
        incident.evidence = record.text("evidence")
        self.incidents.append(incident)

    def _settle_alarms(self, since: int) -> str:
        """Returns the kind of the latest."""
        kinds = []
        while self.alarms and self.alarms[-1].step >= since:
            kinds.append(self.alarms.pop().kind)
        return kinds[0] if kinds else ""

    def _add_progress(self, record: Record) -> None:
        for step, value in enumerate(record.items("losses"), record.count("first_step") or 0):
            if (loss := value if type(value) is float else number(value)) is not None:
                self.loss_steps.append(step)
                self.losses.append(loss)
        self.undone += bytes(len(self.losses) - len(self.undone))
        if (since := record.count("undone_since")) is not None:
            at = bisect_left(self.loss_steps, since)
            self.undone[at:] = b"\1" * (len(self.undone) - at)
        self.steps += record.count("steps") or 0
        self.checked += record.count("checked") or 0
        self.seconds = record.seconds("seconds")
        blocks = tuple(map(shown, record.items("blocks")))
        if self.columns and self.columns[-1].blocks == blocks:
            blocks = self.columns[-1].blocks
        for column in record.items("sizes"):
            match column:
                case [first, last, [*tenths]] if all(map(is_count, (first, last, *tenths))) and first <= last:
                    self.columns.append(Column(first, last, blocks, tenths[: len(blocks)]))


def read_launches(log: Log) -> list[Launch]:
    """An injector also writes to the log where nothing protects the run. That is no launch."""
    launches: list[Launch] = []
    for record in log.records():
        event, is_open = record.fields["event"], launches and not launches[-1].has_ended
        if event == "start" or not (launches or event in _INJECTORS):
            began = record.time or (launches[-1].last_seen if launches else 0.0)
            launches.append(Launch(log.path, record, began, record.fields["step"]))
        elif not is_open and event in _INJECTORS:
            continue
        launches[-1].add(record)
    return launches


def add_flips(log: Log, launches: list[Launch]) -> None:
    """From another rank's file, to the launches of rank 0's."""
    starts = [launch.began for launch in launches]
    for record in log.records():
        if record.fields["event"] in _INJECTORS and (time := record.time) is not None:
            # Hosts' clocks differ a little.
            launch = launches[max(bisect_left(starts, time) - 1, 0)]
            if launch.began - 1 <= time and (time <= launch.last_seen + 1 or not launch.has_ended):
                launch.note_injected(record)


def _place(record: Record) -> Place | None:
    return Place(host, device) if (host := record.text("host")) and (device := record.text("device")) else None


def _platform(record: Record) -> dict[str, str]:
    platform = Record(record.fields.get("platform"))
    keys = "model", "driver", "cuda", "torch", "python", "lightning_llmft"
    return {key: value for key in keys if (value := platform.text(key))}
