"""The detector on a run that is known to have no fault."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft import FeatureExtractor
from lightning_llmft.callbacks.assembly import protect_fit
from lightning_llmft.campaign.trial_runner import quiet_detector
from lightning_llmft.detection.features import Features
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.watcher import Watcher
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import Alarm


class HealthyWatcher(Watcher):
    """Clears every alarm, as DualRecovery's replays would. So the features do not depend on the detector's model."""

    def __init__(self, monitor: Monitor, record: Callable[[dict[str, Any]], None] | None = None) -> None:
        super().__init__(monitor)
        self._record = record

    def judge(self, attempt: Attempt) -> StepStats | None:
        step, reading = self.loop.step, attempt.reading
        self.adopt(attempt.changed)
        features, alarm = self.monitor.assess(step, reading)
        self.monitor.accept(step, features, reading)
        self.monitor.calibrate(step, features, reading, alarm)
        if self._record:
            self._record({"step": step} | pass_columns(reading, features, alarm))
        return reading


def watched_by(make: Callable[[Monitor, Trainer], Watcher]) -> list[Callback]:
    class Extractor(FeatureExtractor):
        state_key = FeatureExtractor.__qualname__  # shares its history with the plain class, through the forks

        def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
            protect_fit(trainer, self, lambda monitor, **_: make(monitor, trainer))

    return [Extractor(), quiet_detector()]


def pass_columns(reading: StepStats, features: Features, alarm: Alarm | None) -> dict[str, Any]:
    return {
        "finite": reading.is_finite,
        "overflow": reading.is_overflow,
        "alarm": alarm is not None,
        "loss": reading.loss,
        "grad_norm": float(reading.sizes["total_norm"].values[0]),
        "features": list(features.values.values()),
    }
