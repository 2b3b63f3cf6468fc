"""What a session needs from each public callback. The callbacks derive from these, so that imports point down."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import nn

from lightning_llmft.abft.protection import Protection
from lightning_llmft.detection.features import FeatureHistory
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.detection.scoring import Scorer
from lightning_llmft.engine.sampling import Sampling
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.integrations.support import names_callback
from lightning_llmft.records import Alarm, Incident

C = TypeVar("C")


class FeatureExtractorPart:
    path: Path | None
    features: dict[str, float]
    _history: FeatureHistory
    _scorer: Scorer


class FaultDetectorPart:
    budget: float
    stop_on_alarm: bool
    self_updating: list[str]
    event_log: Path | None
    evidence: str
    verbose: bool
    alarms: list[Alarm]
    _counts: Counter[str]
    _watch: RiseWatch
    _sampling: Sampling | None = None
    _scorer: Scorer


class DualRecoveryPart:
    audit_every: int | None
    probation: int
    snapshot_every: int
    snapshot_dir: Path | None
    max_host_gb: float | None
    max_skips: int
    track: list[Any]
    observers: list[Any]
    on_incident: Callable[[Incident], object] | None
    on_unrecoverable: str
    max_strikes: int | None
    strike_log: Path | None
    incidents: list[Incident]
    _loop: Any


class FaultInjectorPart:
    """A session knows only that there is one, so that the strike log can tell a drill."""


class MatmulCheckerPart:
    def _install(self, model: nn.Module, rank: int, exits: ExitStack) -> Protection:
        raise NotImplementedError


class Parts(NamedTuple):
    extractor: FeatureExtractorPart
    detector: FaultDetectorPart | None
    recovery: DualRecoveryPart | None
    checker: MatmulCheckerPart | None
    is_drill: bool

    @classmethod
    def among(cls, callbacks: list[Any], others: list[Any]) -> "Parts | None":
        """``None`` if nothing is to be measured. ``others`` are the framework's callbacks."""
        detector, recovery = only_one(callbacks, FaultDetectorPart), only_one(callbacks, DualRecoveryPart)
        if recovery and detector and detector.stop_on_alarm:
            raise ConfigurationError(
                "FaultDetector(stop_on_alarm=True) would stop the run before DualRecovery could repair it. Drop one."
            )
        for observer in recovery.observers if recovery else ():
            if isinstance(observer, str) and not any(names_callback(observer, callback) for callback in others):
                known = ", ".join(type(callback).__name__ for callback in others) or "there are none"
                raise ConfigurationError(f"DualRecovery: the observer {observer!r} is none of the callbacks: {known}.")
        extractor = only_one(callbacks, FeatureExtractorPart)
        is_drill = any(isinstance(callback, FaultInjectorPart) for callback in callbacks)
        return (
            cls(extractor, detector, recovery, only_one(callbacks, MatmulCheckerPart), is_drill) if extractor else None
        )

    @property
    def observers(self) -> list[Any]:
        return self.recovery.observers if self.recovery else []


def only_one(callbacks: Iterable[object], kind: type[C]) -> C | None:
    found = [callback for callback in callbacks if isinstance(callback, kind)]
    if len(found) > 1:
        raise ConfigurationError(f"A run takes one {kind.__name__.removesuffix('Part')}, got {len(found)}.")
    return found[0] if found else None
