"""Puts the page together. It has no script and loads nothing, and all text from the logs is escaped."""

import base64
import functools
import hashlib
import itertools
import shlex
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple, TypeVar

import jinja2

from lightning_llmft.reports.run import answers, charts, provider
from lightning_llmft.reports.run.devices import Device, clean_places, device_records, faults_of
from lightning_llmft.reports.run.history import History
from lightning_llmft.reports.run.launches import Happening, Launch
from lightning_llmft.reports.run.records import Record, utc
from lightning_llmft.text import counted, duration, listed, printable

_MOST_LETTERS, _MOST_GAPS = 8, 30
_Item = TypeVar("_Item")


class Report:
    """``now`` is a time in seconds, which tells a live run from a killed one."""

    def __init__(self, history: History, now: float) -> None:
        self.history, self.now = history, now
        self.devices = device_records(history)
        self.trust, self.hardware = answers.trust(history, now), answers.hardware(history, self.devices)
        self.drill = answers.drill(history, self.devices)
        self._until = dict(history.lineage)

    def state_of(self, launch: Launch) -> str:
        if launch.stop:
            return "stopped"
        if launch.has_ended:
            return "broke off" if launch.error else "ended"
        return "running" if launch is self.history.newest and launch.is_live(self.now) else "killed or hung"

    def share_of(self, launch: Launch) -> str:
        """Which of its steps are in the model."""
        until = self._until.get(launch, 0)
        return "none" if until <= launch.first_step else "all" if until >= launch.last_step else f"before {until:,}"

    @property
    def notes(self) -> list[str]:
        """About the logs themselves."""
        history, newest, notes = self.history, self.history.newest, []
        last_sign = f"{duration(self.now - newest.last_seen)} before this report, at step {newest.last_step:,}"
        if self.state_of(newest) == "running":
            notes.append(f"The run seems to be going on: it last wrote to its log {last_sign}.")
        elif newest.error and not newest.stop:
            notes.append(f"The run did not finish. At step {newest.last_step:,} it raised {newest.error}")
        elif not (newest.has_ended or newest.stop):
            notes.append(f"The log has no end, and was last written {last_sign}. The run was killed, or it hangs.")
            if newest.is_legacy:
                notes[-1] += " Or it is still going on: release 0.2.0 writes nothing while all is well."
        if cut := [history.relative(log.path) for log in history.logs if log.is_cut]:
            notes.append(f"The last line of {listed(cut)} is cut off, as by a kill or a copy of a live log.")
        if others := [launch for launch in history.launches if launch not in self._until]:
            spoilt = sum(any(not fault.is_repaired for fault in faults_of(launch)) for launch in others)
            notes.append(
                f"This is about the newest model, in {history.relative(newest.log)}. Unless you loaded their weights "
                f"yourself, it owes nothing to the {len(others):,} other launch{'es' * bool(others[1:])} here"
                + (f", of which {spoilt:,} had a fault that was not repaired" if spoilt else "")
                + ". Their faults count only for the devices."
            )
        if any(part.launch.is_legacy for part in history.lineage):
            notes.append(
                "Release 0.2.0 logged no loss, no sizes of layers and no list of devices, and it did not grade faults "
                "as proven or suspected. Its drills are told by their injected flips."
            )
        return notes

    def html(self) -> str:
        history, style, steps = self.history, _read("page.css"), charts.Steps.of(self.history)
        letters = [device for device in self.devices if not device.is_drill] or self.devices
        return _template().render(
            report=self,
            history=history,
            name=_name(history),
            style=style,
            style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
            limits=answers.limits(history),
            steps=steps,
            loss=charts.LossChart(history, steps),
            layers=charts.LayerMap(history, steps),
            marks=charts.MARKS,
            shades=list(charts.SHADES.values()),
            side=charts.SIDE,
            clean=clean_places(history, self.devices),
            incidents=_incident_groups(history),
            coverage=_coverage(history),
            time=_time(history),
            letters=[(one, provider.letter(one), _evidence(history, one)) for one in letters[:_MOST_LETTERS]],
        )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"n": "{:,}".format, "utc": utc, "sentence": answers.sentence, "ends": _ends}
    environment.globals |= {"counted": counted, "listed": listed, "mark_of": charts.mark_of}
    return environment.from_string(_read("page.html"))


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _name(history: History) -> str:
    """Enough of the path to know the run by."""
    parts = history.path.resolve().parts[1:]
    return printable("/".join(parts[-3 if history.path.is_file() else -2 :]))


def _ends(items: Sequence[_Item], most: int) -> list[_Item | int]:
    """The first and the last, and between them how many are left out."""
    if len(items) <= most:
        return list(items)
    return [*items[: most // 2], len(items) - most, *items[-most // 2 :]]


def _incident_groups(history: History) -> dict[str, list[Happening]]:
    titles = "Faults", "Faults in drills", "Severe alarms without a verdict", "Not the hardware"
    groups: dict[str, list[Happening]] = {title: [] for title in titles}
    for launch, _ in history.lineage:
        for one in sorted((*launch.incidents, *launch.alarms), key=lambda one: one.time):
            groups[titles[launch.is_drill if one.is_fault else 3 if one.verdict else 2]].append(one)
    return {title: group for title, group in groups.items() if group}


class _Coverage(NamedTuple):
    checks: list[tuple[str, str]]
    gaps: list[str]
    start_line: str


def _coverage(history: History) -> _Coverage:
    """The checks of the newest launch, and the gaps of all that made the model."""
    launches = [part.launch for part in reversed(history.lineage)]
    checks = map(Record, stated.items("checks")[:_MOST_GAPS] if (stated := launches[0].coverage) else ())
    gaps = (gap for one in launches for gap in (one.coverage.texts("gaps") if one.coverage else one.gaps))
    return _Coverage(
        [(check.text("check"), check.text("covers")) for check in checks],
        list(dict.fromkeys(gaps))[:_MOST_GAPS],
        launches[0].start.text("message") if launches[0].has_start else "",
    )


def _time(history: History) -> list[tuple[str, str, str]]:
    """Rows of what, how much, and a remark."""
    launches = [part.launch for part in history.lineage]
    total = sum(launch.last_seen - launch.began for launch in launches)

    def spent(seconds: float) -> str:
        return _span(seconds) + (f" ({seconds / total:.1%})" if 0 < seconds <= total else "")

    rows = [("Training", _span(total), "from each start to its last record")]
    if None not in (seconds := [launch.seconds for launch in launches]):
        remark = "counts the wait for the device, but not operators that ran twice"
        rows.append(("Checks and repairs", spent(sum(filter(None, seconds))), remark))
    incidents = [incident for launch in launches for incident in launch.incidents]
    rows.append(("Repairs alone", spent(sum(one.seconds for one in incidents)), counted(len(incidents), "incident")))
    if steps := sum(launch.steps for launch in launches):
        checked = sum(launch.checked for launch in launches)
        rows.append(("Checked steps", f"{checked:,} of {steps:,}", "every operator ran twice"))
    if launches[1:]:
        idle = sum(max(after.began - before.last_seen, 0) for before, after in itertools.pairwise(launches))
        rows.append(("Between launches", _span(idle), counted(len(launches) - 1, "restart")))
    if lost := sum(max(launch.last_step - until, 0) for launch, until in history.lineage):
        rows.append(("Steps lost", f"{lost:,}", "after the checkpoint that a restart or a stop went back to"))
    return rows


def _span(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.{1 if seconds >= 1 else 2}f} s"


def _evidence(history: History, device: Device) -> list[tuple[str, str]]:
    """Each file to attach, with the command that runs it again, if there is one."""
    wanted, rows = set(map(id, device.evidence[: provider.MOST_FILES])), []
    for launch in history.launches:
        for file in (file for file in launch.evidence if id(file) in wanted):
            path = history.relative(launch.log.parent / file.file)
            word = shlex.quote(f"./{path}" if path.startswith("-") else path)
            rows.append((path, f"llmft replay {word}" if file.kind == "operator" else ""))
    return rows
