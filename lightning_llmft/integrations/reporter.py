"""Carries what the engine finds to the callbacks' lists, the loggers, the event log and the terminal."""

import logging
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_llmft.detection.features import FEATURE_VERSION, Features
from lightning_llmft.engine.events import Event, Stop
from lightning_llmft.engine.progress import ProgressLog
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.files.jsonl import JsonLinesWriter
from lightning_llmft.integrations.host import Host
from lightning_llmft.integrations.parts import DualRecoveryPart, FaultDetectorPart, FeatureExtractorPart
from lightning_llmft.records import MOST_RECORDS, Action, Alarm, Incident, Verdict
from lightning_llmft.text import first_line, listed, say

EVENT_LOG_VERSION = 1
_DETECTOR_METRICS = ("steps", "alarms", "severe_alarms", "edits", "scaler_overflows", "seconds")
_RECOVERY_METRICS = ("incidents", *Verdict, "skips", "replays", "rerun_steps", "snapshots")


class EventLog:
    """Rank 0 writes what all ranks agree on. Another rank's own events go to a file with its number."""

    def __init__(self, host: Host, path: Path | None) -> None:
        self._host = host
        self.path = path or host.folder / "llmft-events.jsonl"
        if rank := host.collectives.rank:
            self.path = self.path.with_stem(f"{self.path.stem}-rank{rank}")
        self._writer = JsonLinesWriter(self.path, EVENT_LOG_VERSION)

    def write(self, event: str, /, **fields: object) -> None:
        if self._host.collectives.rank == 0:
            self.write_all(event, [fields])

    def write_all(self, event: str, records: Iterable[dict[str, object]]) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        common: dict[str, object] = {"event": event, "time": time, "step": self._host.step}
        self._writer.write(*(common | fields for fields in records))


class FeatureReporter:
    """All that an extractor reports when it runs alone."""

    def __init__(self, host: Host, extractor: FeatureExtractorPart) -> None:
        self._host, self._extractor = host, extractor
        self._speaks = host.collectives.rank == 0
        self._file = JsonLinesWriter(extractor.path, FEATURE_VERSION) if extractor.path and self._speaks else None

    def features(self, step: int, features: Features, alarm: Alarm | None) -> None:
        self._extractor.features = features.values
        if self._file:
            self._file.write({"step": step, "suspect": alarm is not None} | features.values)

    def end_step(self, step: int, loss: float | None, *, is_checked: bool) -> None:
        pass

    def undo_since(self, step: int) -> None:
        pass

    def alarm(self, alarm: Alarm, *, show: bool) -> None:
        pass

    def withdraw(self, alarm: Alarm) -> None:
        pass

    def incident(self, incident: Incident) -> None:
        pass

    def event(self, event: Event) -> None:
        pass

    def count(self, name: str, amount: float = 1) -> None:
        pass

    def finish(self) -> None:
        pass


class Reporter(FeatureReporter):
    def __init__(
        self,
        host: Host,
        extractor: FeatureExtractorPart,
        detector: FaultDetectorPart,
        recovery: DualRecoveryPart | None,
    ) -> None:
        super().__init__(host, extractor)
        self._detector = detector
        self._recovery = recovery
        self._log = EventLog(host, detector.event_log)
        self._shown_in_a_row: Counter[str] = Counter()
        self._last_shown: dict[str, int] = {}
        self._has_logger_failed = False
        self._progress = ProgressLog(self.event)
        # Training may begin within an `except`, to try a smaller batch, say.
        self._earlier_error = sys.exception()

    def features(self, step: int, features: Features, alarm: Alarm | None) -> None:
        super().features(step, features, alarm)
        if self._speaks:
            # Without that alarm, what is not finite is a mask or a loss scaler's routine.
            self._progress.note_sizes(step, features, is_finite=alarm is None or alarm.kind != "non_finite")

    def end_step(self, step: int, loss: float | None, *, is_checked: bool) -> None:
        if self._speaks:
            self._progress.end_step(step, loss, is_checked=is_checked)

    def undo_since(self, step: int) -> None:
        self._progress.undo_since(step)

    def alarm(self, alarm: Alarm, *, show: bool) -> None:
        self._detector.alarms.append(alarm)
        del self._detector.alarms[:-MOST_RECORDS]
        self.count("alarms")
        self.count("severe_alarms", alarm.severe)
        self._log.write("alarm", **asdict(alarm))
        if show:
            self._show(alarm)
            self._write_metrics()

    def withdraw(self, alarm: Alarm) -> None:
        self._detector.alarms[:] = [other for other in self._detector.alarms if other is not alarm]
        self.count("alarms", -1)
        self.count("severe_alarms", -alarm.severe)
        self._log.write("withdrawn", step=alarm.step, reason=alarm.reason)

    def _show(self, alarm: Alarm) -> None:
        """A run that has gone to NaN alarms at every step, so a series gets ever fewer lines."""
        continues = self._last_shown.get(alarm.kind) == alarm.step - 1
        count = self._shown_in_a_row[alarm.kind] = self._shown_in_a_row[alarm.kind] + 1 if continues else 1
        self._last_shown[alarm.kind] = alarm.step
        if count <= 3 or str(count).rstrip("0") == "1":
            series = f" That makes {count:,} steps in a row; the event log has every one." if count >= 3 else ""
            self._say(f"step {alarm.step}: {alarm.reason}.{series}", logging.WARNING)

    def incident(self, incident: Incident) -> None:
        assert self._recovery is not None
        self._recovery.incidents.append(incident)
        del self._recovery.incidents[:-MOST_RECORDS]
        self.count("incidents")
        self.count(incident.verdict.value)
        self.count("skips", incident.action == Action.SKIP)
        self._log.write("incident", **asdict(incident))
        self._say(incident.message, logging.WARNING)
        self._write_metrics()
        if self._recovery.on_incident is not None and self._speaks:
            try:
                self._recovery.on_incident(incident)
            except Exception as error:  # a failing alert must not undo a repair
                warnings.warn(f"`on_incident` raised {error!r}. Training goes on.", LLMFTWarning, stacklevel=2)

    def event(self, event: Event) -> None:
        if isinstance(event, Stop):
            self._progress.finish()
        self._log.write(event.name, **event.fields())
        if event.message:
            self._say(event.message)

    def count(self, name: str, amount: float = 1) -> None:
        self._detector._counts[name] += amount  # type: ignore[assignment]
        if name == "seconds":  # the count above goes on from the checkpoint's
            self._progress.seconds += amount
        elif name == "steps" and self._host.is_logging_step:
            self._write_metrics()

    def _metrics(self) -> dict[str, float]:
        names = _DETECTOR_METRICS + (_RECOVERY_METRICS if self._recovery else ())
        return {f"llmft/{name}": float(self._detector._counts[name]) for name in names}

    def _write_metrics(self) -> None:
        try:
            if self._speaks:
                self._host.log_metrics(self._metrics())
        except Exception as error:  # a bare run would not have called its loggers here
            if not self._has_logger_failed:
                self._has_logger_failed = True
                warnings.warn(
                    f"A logger raised {error!r} on the llmft metrics. Training goes on.", LLMFTWarning, stacklevel=2
                )

    def finish(self) -> None:
        counts = self._detector._counts
        self._progress.finish()
        fields: dict[str, Any] = {name.removeprefix("llmft/"): value for name, value in self._metrics().items()}
        if (error := sys.exception()) is not None and error is not self._earlier_error:
            fields["error"] = f"{type(error).__name__}: {first_line(error, 300)}".removesuffix(": ")
        self._log.write("end", **fields)
        self._write_metrics()
        if not (self._detector.verbose and self._speaks):
            return
        figures = {
            "steps": f"{counts['steps']:,}",
            "alarms": f"{counts['alarms']:,} ({counts['severe_alarms']:,} severe)",
        }
        if self._recovery:
            figures["steps run again"] = f"{counts['replays'] + counts['rerun_steps']:,}"
            figures["snapshots"] = f"{counts['snapshots']:,}"
        for name, label in (("edits", "edits by user code"), ("scaler_overflows", "loss scaler overflows")):
            if counts[name]:
                figures[label] = f"{counts[name]:,}"
        figures |= {"checks and repairs": f"{counts['seconds']:,.1f} s", "event log": str(self._log.path)}
        figures["for a report"] = shlex.join(["llmft", "report", str(self._log.path.parent)])
        try:
            Console(stderr=True).print(_summary_table(figures, self._recovery.incidents if self._recovery else []))
        except (OSError, ValueError):  # a closed terminal
            return

    def _say(self, message: str, level: int = logging.INFO) -> None:
        if self._detector.verbose and self._speaks:
            say(message, level)


def _summary_table(figures: Mapping[str, str], incidents: Sequence[Incident]) -> Table:
    """Names and paths stay text: nothing here is read as markup."""
    table = Table(title="llmft summary", title_justify="left", show_header=False)
    table.add_column()
    table.add_column(overflow="fold")
    for (verdict, action), count in Counter((item.verdict, item.action) for item in incidents).items():
        steps = [str(item.step) for item in incidents if (item.verdict, item.action) == (verdict, action)]
        style = {"stop": "bold red", "skip": "yellow", "continue": ""}.get(action, "green")
        at = f"step{'s' if count > 1 else ''} {listed(steps, 8)}"
        table.add_row(Text(f"{verdict} → {action}"), Text(f"{count:,} ({at})"), style=style)
    table.add_section()
    for name, figure in figures.items():
        table.add_row(Text(name), Text(figure))
    return table
