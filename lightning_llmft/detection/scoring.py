"""From a step's features to the detector's decision. Live runs and evaluations share this."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_llmft.detection.history import MINIMUM_VALUES
from lightning_llmft.detection.model import Model
from lightning_llmft.detection.threshold import Threshold

DEFAULT_RATE = 0.005
HIGHEST_RATE = 0.25
# Those that healthy runs keep within a known range, whatever a model has learnt.
MAGNITUDES = ("loss", "total_norm", "grad_norm", "grad_max", "output_max")
# In powers of ten over the largest value in the history.
_SEVERE_OVER_RECORD = 2.0
_EXTREME_OVER_RECORD = 4.0
_SEVERE_Z = 10.0


class Suspicion(NamedTuple):
    """``score`` is the odds of a fault over those at the threshold. ``severe`` names the statistic that is."""

    score: float
    severe: str | None


def is_extreme(features: Mapping[str, float]) -> bool:
    """Whether something is 10,000 times its record, which data hardly ever causes."""
    return max(features[f"{name}.over_record"] for name in MAGNITUDES) > _EXTREME_OVER_RECORD


def is_scored(features: Mapping[str, float]) -> bool:
    """Whether the model has a say: not in the warm-up, and not when a loss scaler has overflowed."""
    return features["history"] >= MINIMUM_VALUES and not features["grad_max.non_finite"]


def _severe_statistic(features: Mapping[str, float]) -> str | None:
    def is_severe(name: str) -> bool:
        unusual = features[f"{name}.z_max"] > _SEVERE_Z
        return features[f"{name}.over_record"] > (_SEVERE_OVER_RECORD if unusual else _EXTREME_OVER_RECORD)

    return max(filter(is_severe, MAGNITUDES), key=lambda name: features[f"{name}.over_record"], default=None)


class Scorer:
    def __init__(self, model: Model, rate: float) -> None:
        self.model = model
        self._rate = rate
        self._setting = [model.name, rate]
        self.threshold = Threshold(model.threshold_for(rate), rate)

    def share_among(self, ranks: int) -> None:
        """Any rank's alarm replays the whole job, so each starts from its share of the rate."""
        self.threshold.start = self.model.threshold_for(self._rate / ranks)

    def suspect(self, features: Mapping[str, float]) -> Suspicion | None:
        margin = self.model.score(features) - self.threshold.value if is_scored(features) else 0.0
        severe = _severe_statistic(features)
        if severe:
            margin = max(margin, math.log(10) * (features[f"{severe}.over_record"] - _SEVERE_OVER_RECORD))
        return Suspicion(math.exp(min(margin, 700)), severe) if severe or margin > 0 else None

    def learn(self, step: int, features: Mapping[str, float], *, alarmed: bool) -> None:
        """From a step that is taken to be clean. No threshold could have prevented a severe alarm."""
        if is_scored(features) and not (alarmed and _severe_statistic(features)):
            self.threshold.observe(step, alarmed=alarmed)

    def state_dict(self) -> dict[str, Any]:
        return {"setting": self._setting, "threshold": self.threshold.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether it applied. Another model or rate needs another threshold."""
        if same := state["setting"] == self._setting:
            self.threshold.load_state_dict(state["threshold"])
        return same
