"""From a step's features to the detector's decision. Live runs and evaluations share this."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_llmft.detection.history import MINIMUM_VALUES
from lightning_llmft.detection.model import Model

DEFAULT_RATE = 0.005
HIGHEST_RATE = 0.25
# Those that healthy runs keep within a known range, whatever a model has learnt.
MAGNITUDES = ("loss", "total_norm", "grad_norm", "grad_max", "output_max")
# In powers of ten over the largest value in the history.
_SEVERE_OVER_RECORD = 2.0
_EXTREME_OVER_RECORD = 4.0
_SEVERE_Z = 10.0
# What a false alarm adds to the threshold. In log-odds, like the scores.
_RISE = 1.0
# False alarms this close together have one cause, such as new data.
_BURST_STEPS = 8
# By then the history has taken the cause in, so alarms that go on are there to stay.
_LONGEST_BURST = 32
_SURGE_KEPT = 0.9
# No rollback reaches further back than this many false alarms.
_UNDOABLE = 256
# In log-odds. The threshold takes hundreds of steps to sink this far, in a run that is quieter than most.
_NEAR = 3.0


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


class Threshold:
    """Each false alarm raises it, and each clean step lowers it by ``rate`` times as much.

    So it rests only where false alarms have that rate, whatever the scores' distribution, and one wild score moves it
    no further than a mild one. A burst adds a surge that fades within tens of steps, since the features' history
    adapts as fast; otherwise one change of data would blunt the detector for thousands.
    """

    def __init__(self, start: float, rate: float) -> None:
        self.start, self._rate = start, rate
        self._offset = self._surge = 0.0
        self._burst_began = 0
        self._raised: deque[tuple[int, float]] = deque(maxlen=_UNDOABLE)

    @property
    def value(self) -> float:
        return self.start + self._offset + self._surge

    def observe(self, step: int, *, alarmed: bool) -> None:
        """For a step that is taken to be clean."""
        self._offset -= _RISE * self._rate
        if not alarmed:
            self._surge *= _SURGE_KEPT
            return
        # At a high rate, chance alone puts alarms close together.
        if not self._raised or step - self._raised[-1][0] > min(_BURST_STEPS, 0.05 / self._rate):
            self._burst_began = step
        lasting = 0.0 if 0 < step - self._burst_began <= _LONGEST_BURST else _RISE
        self._offset += lasting
        self._surge += _RISE - lasting
        self._raised.append((step, lasting))

    def forget_since(self, step: int) -> None:
        """Those steps had a fault after all, so their alarms were not false."""
        while self._raised and self._raised[-1][0] >= step:
            self._offset -= self._raised.pop()[1]
            self._surge = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"offset": self._offset, "surge": self._surge, "burst": self._burst_began, "raised": list(self._raised)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offset, self._surge, self._burst_began = state["offset"], state["surge"], state["burst"]
        self._raised = deque(map(tuple, state["raised"]), maxlen=_UNDOABLE)


class Scorer:
    def __init__(self, model: Model, rate: float) -> None:
        self.model = model
        self._rate = rate
        self._setting = [model.name, rate]
        self.threshold = Threshold(model.threshold_for(rate), rate)
        self.is_near_miss = False

    def share_among(self, ranks: int) -> None:
        """Any rank's alarm replays the whole job, so each starts from its share of the rate."""
        self.threshold.start = self.model.threshold_for(self._rate / ranks)

    def suspect(self, features: Mapping[str, float]) -> Suspicion | None:
        margin = self.model.score(features) - self.threshold.value if is_scored(features) else 0.0
        self.is_near_miss = -_NEAR < margin < 0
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
