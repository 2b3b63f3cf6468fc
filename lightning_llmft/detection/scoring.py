"""From features to a score. A learned model fits in wherever a ``Scorer`` does."""

from typing import Protocol

import numpy as np

from lightning_llmft.core.records import Alarm
from lightning_llmft.core.text import times
from lightning_llmft.detection.features import Features

# The z-score at which each statistic raises an alarm, and the powers of ten by which it must also beat its record.
# Pretrained models have outputs that hardly move until a rare token comes, so a z-score alone cries wolf.
_LIMITS = {
    "loss": (7.0, 0.05),
    "total_norm": (7.0, 0.3),
    "grad_norm": (10.0, 0.6),
    "grad_max": (10.0, 0.6),
    "grad_peak": (10.0, 0.5),
    "output_max": (10.0, 0.6),
}
# In powers of ten over the largest value in the history.
_SEVERE_OVER_RECORD = 2.0
_EXTREME_OVER_RECORD = 4.0


class Scorer(Protocol):
    def __call__(self, step: int, features: Features) -> Alarm | None:
        """The alarm for a finite step, if it deserves one."""


def is_extreme(features: Features) -> bool:
    """Whether something is 10,000 times its record, which data hardly ever causes."""
    return max(features.values[f"{name}.over_record"] for name in _LIMITS) > _EXTREME_OVER_RECORD


def robust_rule(step: int, features: Features) -> Alarm | None:
    """Alarms on the largest robust z-score, and during warm-up on extreme values alone."""
    candidates = []
    for name, (z_limit, margin) in _LIMITS.items():
        deviation = features.deviations[name]
        unusual = np.minimum(deviation.z / z_limit, deviation.over_record / margin)
        scores = np.fmax(unusual, deviation.over_record / _EXTREME_OVER_RECORD)
        for index in np.flatnonzero(scores > 1).tolist():
            severe = bool(deviation.over_record[index] > _SEVERE_OVER_RECORD)
            candidates.append((severe, float(scores[index]), name, index))
    if not candidates:
        return None
    severe, score, name, index = max(candidates)
    ratio = 10 ** min(features.deviations[name].over_median[index], 300)
    reason = f"{features.describe(name, index)} was {times(ratio)} its usual size"
    return Alarm(step=step, score=score, reason=reason, kind="statistics", severe=severe)
