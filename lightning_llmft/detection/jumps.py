"""Weights and moments that grew by more than an update can explain."""

import math

import numpy as np

from lightning_llmft.measure.stats import Series, Sizes
from lightning_llmft.records import Alarm
from lightning_llmft.text import times

_ALLOWED_GROWTH = 16.0


def find_jump(
    step: int, before: Sizes, after: Sizes, gradients: Series, learning_rate: float, unknown: float = 0.0
) -> Alarm | None:
    """The worst jump across one update. ``gradients`` holds each parameter's largest gradient element, and
    ``unknown`` stands for those that it lacks.

    No optimizer is assumed: a moment may follow the gradient or its square, and a weight may move by the
    learning rate, times the gradient where that is larger than 1. So a hard batch is never a jump.
    """
    worst: tuple[float, str] = (1.0, "")
    for statistic, series in after.items():
        earlier = before[statistic].aligned(series.names)
        with np.errstate(all="ignore"):
            grown = np.isfinite(earlier) & ~(series.values <= _ALLOWED_GROWTH * earlier)
        if not grown.any():
            continue
        peaks, existed = gradients.by_name(), set(before[statistic].names)
        for place in np.flatnonzero(grown):
            name, was, now = series.names[place], float(earlier[place]), float(series.values[place])
            gradient = peaks.get(name.partition("[")[0], unknown)
            if statistic == "weight_max":
                explained = learning_rate * max(1.0, gradient)
            else:
                explained = max(gradient, gradient * gradient)
            # A tensor that is new, or was all zeros, may start from anything reasonable.
            expected = max(was, explained) if was else max(explained, 1.0 if name in existed else 1e4)
            if not math.isfinite(now):
                worst = max(worst, (math.inf, f"{name} turned non-finite"))
            elif (ratio := now / expected) > _ALLOWED_GROWTH:
                reason = f"the largest element of {name} jumped from {was:.3g} to {now:.3g}"
                worst = max(worst, (ratio / _ALLOWED_GROWTH, f"{reason}, {times(ratio)} what an update explains"))
    score, reason = worst
    return Alarm(step=step, score=score, reason=reason, kind="state_jump", severe=True) if reason else None
