"""The detector on a run that is known to have no fault."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft import FeatureExtractor
from lightning_llmft.campaign.protection import quiet_detector
from lightning_llmft.detection.features import Features
from lightning_llmft.engine.monitor import Attempt
from lightning_llmft.engine.policy import ReportOnly
from lightning_llmft.integrations.lightning.fit import protect_fit
from lightning_llmft.integrations.session import Session
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import Alarm


class KnownHealthy(ReportOnly):
    """Clears every alarm, as DualRecovery's replays would. So the features do not depend on the detector's model."""

    def __init__(self, session: Session, record: Callable[[dict[str, Any]], None] | None = None) -> None:
        super().__init__(*session.basis)
        self._record = record

    def judge(self, attempt: Attempt) -> StepStats | None:
        step, stats = self._loop.step, attempt.stats
        self._adopt(attempt.changed)
        features, alarm = self._monitor.assess(step, stats)
        self._monitor.accept(step, features, stats)
        self._monitor.calibrate(step, features, stats, alarm)
        if self._record:
            self._record({"step": step} | pass_columns(stats, features, alarm))
        return stats


def watched_by(make: Callable[[Session, Trainer], ReportOnly]) -> list[Callback]:
    class Extractor(FeatureExtractor):
        state_key = FeatureExtractor.__qualname__  # shares its history with the plain class, through the forks

        def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
            protect_fit(trainer, lambda session: make(session, trainer))

    return [Extractor(), quiet_detector()]


def pass_columns(stats: StepStats, features: Features, alarm: Alarm | None) -> dict[str, Any]:
    return {
        "finite": stats.is_finite,
        "overflow": stats.is_overflow,
        "alarm": alarm is not None,
        "loss": stats.loss,
        "grad_norm": float(stats.sizes["total_norm"].values[0]),
        "features": list(features.values.values()),
    }
