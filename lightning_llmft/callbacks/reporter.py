"""Carries what the engine finds to the callbacks' lists, the loggers, the event log and the terminal."""

import warnings
from collections import Counter
from dataclasses import asdict

from rich.console import Console

from lightning_llmft.callbacks.dual_recovery import DualRecovery
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.feature_extractor import FeatureExtractor
from lightning_llmft.callbacks.output import EventLog
from lightning_llmft.callbacks.summary import summary_table
from lightning_llmft.detection.features import FEATURE_VERSION, Features
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.files.jsonl import JsonLinesWriter
from lightning_llmft.integrations.host import Host
from lightning_llmft.records import MOST_RECORDS, Action, Alarm, Incident, Verdict
from lightning_llmft.text import say

_DETECTOR_METRICS = ("steps", "alarms", "severe_alarms", "edits", "scaler_overflows", "seconds")
_RECOVERY_METRICS = ("incidents", *Verdict, "skips", "replays", "rerun_steps", "snapshots")


class FeatureReporter:
    """All that an extractor reports when it runs alone."""

    def __init__(self, host: Host, extractor: FeatureExtractor) -> None:
        self._host, self._extractor = host, extractor
        self._speaks = host.collectives.rank == 0
        self._file = JsonLinesWriter(extractor.path, FEATURE_VERSION) if extractor.path and self._speaks else None

    def features(self, step: int, features: Features, alarm: Alarm | None) -> None:
        self._extractor.features = features.values
        if self._file:
            self._file.write({"step": step, "suspect": alarm is not None} | features.values)

    def alarm(self, alarm: Alarm, *, show: bool) -> None:
        pass

    def incident(self, incident: Incident) -> None:
        pass

    def event(self, name: str, message: str | None = None, **fields: object) -> None:
        pass

    def count(self, name: str, amount: float = 1) -> None:
        pass

    def finish(self) -> None:
        pass


class Reporter(FeatureReporter):
    def __init__(
        self,
        host: Host,
        extractor: FeatureExtractor,
        detector: FaultDetector,
        recovery: DualRecovery | None,
    ) -> None:
        super().__init__(host, extractor)
        self._detector = detector
        self._recovery = recovery
        self._log = EventLog(host, detector.event_log)
        self._shown_in_a_row: Counter[str] = Counter()
        self._last_shown: dict[str, int] = {}
        self._has_logger_failed = False

    def alarm(self, alarm: Alarm, *, show: bool) -> None:
        self._detector.alarms.append(alarm)
        del self._detector.alarms[:-MOST_RECORDS]
        self.count("alarms")
        self.count("severe_alarms", alarm.severe)
        self._log.write("alarm", **asdict(alarm))
        if show:
            self._show(alarm)
            self._write_metrics()

    def _show(self, alarm: Alarm) -> None:
        """A run that has gone to NaN alarms at every step, so a series gets ever fewer lines."""
        continues = self._last_shown.get(alarm.kind) == alarm.step - 1
        count = self._shown_in_a_row[alarm.kind] = self._shown_in_a_row[alarm.kind] + 1 if continues else 1
        self._last_shown[alarm.kind] = alarm.step
        if count <= 3 or str(count).rstrip("0") == "1":
            series = f" That makes {count:,} steps in a row; the event log has every one." if count >= 3 else ""
            self._say(f"step {alarm.step}: {alarm.reason}.{series}")

    def incident(self, incident: Incident) -> None:
        assert self._recovery is not None
        self._recovery.incidents.append(incident)
        del self._recovery.incidents[:-MOST_RECORDS]
        self.count("incidents")
        self.count(incident.verdict.value)
        self.count("skips", incident.action == Action.SKIP)
        self._log.write("incident", **asdict(incident))
        self._say(incident.message)
        self._write_metrics()
        if self._recovery.on_incident is not None and self._speaks:
            try:
                self._recovery.on_incident(incident)
            except Exception as error:  # a failing alert must not undo a repair
                warnings.warn(f"`on_incident` raised {error!r}. Training goes on.", LLMFTWarning, stacklevel=2)

    def event(self, name: str, message: str | None = None, **fields: object) -> None:
        self._log.write(name, **fields, **({"message": message} if message else {}))
        if message:
            self._say(message)

    def count(self, name: str, amount: float = 1) -> None:
        self._detector._counts[name] += amount  # type: ignore[assignment]
        if name == "steps" and self._host.is_logging_step:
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
        self._log.write("end", **{name.removeprefix("llmft/"): value for name, value in self._metrics().items()})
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
        try:
            Console(stderr=True).print(summary_table(figures, self._recovery.incidents if self._recovery else []))
        except (OSError, ValueError):  # a closed terminal
            return

    def _say(self, message: str) -> None:
        if self._detector.verbose and self._speaks:
            say(message)
