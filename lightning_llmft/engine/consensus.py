"""Where the ranks agree on what was found. Every branch that runs something again depends on this alone."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lightning_llmft.detection.features import Features
from lightning_llmft.detection.scoring import is_extreme
from lightning_llmft.engine.attribution import FaultAttribution, by_name
from lightning_llmft.engine.events import Event
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.replicas import Replicas
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.operator_checks import WrongResult
from lightning_llmft.measure.stats import JobStats, StepStats
from lightning_llmft.records import Alarm


class _Tally(NamedTuple):
    """Summed over the ranks, in the one collective of a clean step."""

    found: float = 0
    digest: float = 0
    snapshots: float = 0
    cut_offs: float = 0
    edits: float = 0
    pauses: float = 0
    readings: float = 0
    losses: float = 0
    loss: float = 0
    bad_losses: float = 0
    bad_steps: float = 0
    gradient_bound: float = 0
    check_cost: float = 0
    differences: float = 0


class _Report(NamedTuple):
    changed: list[str]
    late: Alarm | None
    alarm: Alarm | None
    is_extreme: bool
    failure: str | None
    is_origin: bool
    notices: list[Alarm]
    wrong_results: list[WrongResult]
    events: list[Event]
    is_void: bool
    is_near_miss: bool


@dataclass(frozen=True)
class Findings:
    """The same on every rank, but for ``features`` and the rank's own part of ``stats``.

    Attributes:
        changed: Tensors whose checksums are wrong.
        diverged: Others, on which replicas disagree.
        late: An alarm about updates that are already applied.
        failure: Why a rank cannot go on with recovery.
        wrong_results: Of operators, by rank.
        snapshots: How many ranks hold a snapshot that is not confirmed yet.
        cut_off: Whether some rank's new snapshot makes the older one useless.
        passes_differ: Whether the two forward passes of some rank's checkpointed region do, by however little.
        is_near_miss: Whether some rank came close to an alarm.
    """

    changed: list[str] = field(default_factory=list)
    diverged: list[str] = field(default_factory=list)
    late: Alarm | None = None
    failure: str | None = None
    alarm: Alarm | None = None
    is_extreme: bool = False
    stats: StepStats | None = None
    features: Features | None = None
    snapshots: int = 0
    cut_off: bool = False
    wrong_results: dict[int, list[WrongResult]] = field(default_factory=dict)
    passes_differ: bool = False
    is_near_miss: bool = False

    @property
    def concern_state(self) -> bool:
        return bool(self.changed or self.diverged or self.late or self.failure)


@dataclass(eq=False)
class Consensus:
    """What a rank finds between two meetings waits here, so that a clean step needs only one.

    Attributes:
        damage: Tensors that this rank found changed.
        failure: Why this rank cannot go on with recovery.
        has_edits: Whether user code changed this rank's state since the last update.
        editing_ranks: How many ranks said so at the last meeting.
        wants_pause: Set by the loop. From the next meeting on, ``pause_is_agreed`` holds on every rank.
    """

    _loop: Loop
    _sink: Sink
    _verifier: StateVerifier
    _monitor: Monitor
    _attribution: FaultAttribution
    replicas: Replicas

    def __post_init__(self) -> None:
        self._collectives = self._loop.collectives
        self.damage: list[str] = []
        self.failure: str | None = None
        self._notices: list[Alarm] = []
        self.has_edits = False
        self.editing_ranks = 0
        self.wants_pause = self.pause_is_agreed = False

    def begin(self) -> None:
        """The first checksums are taken. No snapshot is older, so what differs now cannot be repaired."""
        if self._collectives.sums([self.replicas.digest()])[0]:
            self.replicas.set_apart(list(self.replicas.compare()), meant=True)

    def end_step(self) -> None:
        self.has_edits = False
        self._attribution.clear()

    def announce(self, alarm: Alarm) -> None:
        """An alarm that needs no answer, for every rank's list."""
        self._notices.append(alarm)

    def confer(self, attempt: Attempt | None = None, *, snapshot: bool = False, cut_off: bool = False) -> Findings:
        monitor, collectives = self._monitor, self._collectives
        stats = attempt.stats if attempt else None
        features, alarm = monitor.assess(self._loop.step, stats) if stats else (None, None)
        is_origin = bool(stats and alarm and alarm.severe and (alarm.kind != "non_finite" or _made_non_finite(stats)))
        if stats and not alarm:
            alarm = monitor.suspect_reduced(self._loop.step, stats)
        changed, self.damage = list(dict.fromkeys(self.damage + (attempt.changed if attempt else []))), []
        late, wrong, events = monitor.late_alarm(), monitor.wrong_results(), monitor.take_events()
        self._attribution.wrongly_updated = monitor.wrongly_updated() if late and late.kind == "update" else ()
        self._attribution.mismatches = stats.mismatches if stats and not late else ()
        is_void = bool(stats and stats.differences and stats.checkpoint_error)
        is_near = bool(stats) and monitor.is_near_miss
        own = _Tally(
            found=any((changed, late, alarm, self.failure, self._notices, wrong, events, is_void, is_near)),
            check_cost=monitor.sampling.cost,
            digest=self.replicas.digest(),
            snapshots=snapshot,
            cut_offs=cut_off,
            edits=self.has_edits,
            pauses=self.wants_pause,
            **(_terms(stats) if stats else {}),
        )
        tally = _Tally(*collectives.sums(own))
        if tally.readings not in (0, collectives.size):
            raise UnsupportedSetup(
                f"The ranks are out of step at step {self._loop.step}: some train while others validate or save. "
                "Every rank must make the same calls, on equally many batches."
            )
        self.editing_ranks, self.pause_is_agreed = int(tally.edits), tally.pauses > 0
        if stats:
            monitor.sampling.agree(tally.check_cost / collectives.size)
            loss = tally.loss / tally.losses if tally.losses else None
            job = JobStats(loss, not tally.bad_losses, not tally.bad_steps, tally.gradient_bound)
            stats = replace(stats, job=job)
        findings = Findings(stats=stats, features=features, snapshots=int(tally.snapshots), cut_off=tally.cut_offs > 0)
        if tally.differences:
            findings = replace(findings, passes_differ=True)
        if (tally.found or tally.digest) and not self._verifier.is_complete:
            # Whatever was found may come from a frozen tensor that is waiting for its turn.
            changed += self._verifier.start_check().result()
        if tally.found or tally.digest:
            extreme = bool(features and is_extreme(features.values))
            report = _Report(
                changed, late, alarm, extreme, self.failure, is_origin, self._notices, wrong, events, is_void, is_near
            )
            findings, self._notices, self.failure = self._merge(findings, report), [], None
        if tally.digest:
            diverged = {name: ranks for name, ranks in self.replicas.compare().items() if name not in findings.changed}
            self._attribution.note_damage(diverged)
            findings = replace(findings, diverged=list(diverged))
        return findings

    def _merge(self, findings: Findings, own: _Report) -> Findings:
        reports = self._collectives.gather(own)
        changed = by_name([report.changed for report in reports])
        self._attribution.note_damage(changed)
        notices = [self._seen_by(rank, alarm) for rank, report in enumerate(reports) for alarm in report.notices]
        for notice in notices if self._collectives.is_alone else notices[:1]:
            self._sink.alarm(notice, show=True)
        events = [event for report in reports for event in report.events]
        for at, event in enumerate(events):
            if event not in events[:at]:
                self._sink.event(event)
        if any(report.is_void for report in reports):  # the reduce has spread gradients that mean nothing
            reports = [report if report.is_void else report._replace(alarm=None) for report in reports]
        # The reduce spreads a fault to every rank, so the one that made it speaks first.
        alarms = [
            ((report.is_origin, alarm.severe, alarm.score), self._seen_by(rank, alarm))
            for rank, report in enumerate(reports)
            if (alarm := report.alarm)
        ]
        late = [
            ((alarm.kind == "state_jump", alarm.score), self._seen_by(rank, alarm))
            for rank, report in enumerate(reports)
            if (alarm := report.late)
        ]
        failures = (self._of_rank(rank, report.failure) for rank, report in enumerate(reports) if report.failure)
        return replace(
            findings,
            changed=list(changed),
            late=max(late, key=lambda pair: pair[0])[1] if late else None,
            alarm=max(alarms, key=lambda pair: pair[0])[1] if alarms else None,
            is_extreme=any(report.is_extreme for report in reports),
            failure=next(failures, None),
            is_near_miss=any(report.is_near_miss for report in reports),
            wrong_results={rank: report.wrong_results for rank, report in enumerate(reports) if report.wrong_results},
        )

    def _seen_by(self, rank: int, alarm: Alarm) -> Alarm:
        if self._collectives.is_alone or alarm.kind == "sustained_rise":  # of the mean over the ranks
            return alarm
        return replace(alarm, rank=rank, reason=self._of_rank(rank, alarm.reason))

    def _of_rank(self, rank: int, text: str) -> str:
        return text if self._collectives.is_alone else f"on rank {rank}, {text}"


def _terms(stats: StepStats) -> dict[str, float]:
    return {
        "readings": 1,
        "losses": stats.loss is not None,
        "loss": stats.loss or 0.0,
        "bad_losses": not stats.loss_is_finite,
        "bad_steps": not stats.is_finite,
        "gradient_bound": float(np.max(stats.sizes["grad_max"].values, initial=0)),
        "differences": len(stats.differences),
    }


def _made_non_finite(stats: StepStats) -> bool:
    return not all(np.isfinite(stats.losses)) or bool(stats.hidden or stats.sizes["grad_max"].non_finite())
