"""The six outcomes of a full trial. docs/campaigns.md states the same rules in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

OUTCOMES = ("masked", "spike", "slow_degradation", "sharp_degradation", "latent_damage", "divergence")
# `stopped` is protection's doing; `unmeasured` is a step trial whose clean gradient is zero or not finite.
NO_OUTCOME = ("stopped", "crashed", "timed_out", "unmeasured")
# A fault that brings its run down is not masked either.
NOT_MASKED = (*OUTCOMES[1:], "crashed", "timed_out")
HARMFUL = 0.1
MEANINGS = {
    "masked": "The run has the clean run's bits, or stays as close to it as runs with other seeds do.",
    "spike": "The loss rose beyond that band, and came back.",
    "slow_degradation": "The loss drifted above the band, and ended there.",
    "sharp_degradation": "The loss jumped above the band, and ended there.",
    "latent_damage": "The loss ended within the band, but the held-out metric is worse or a tensor stopped learning.",
    "divergence": "The weights or the metric are not finite, or the loss ended ten times as high, or twice and rising.",
    "stopped": "Protection stopped the run, and named the cause.",
    "crashed": "The trial raised an error, or its process died.",
    "timed_out": "The trial passed its time limit.",
    "harmless": f"The gradient moved by less than {HARMFUL:.0%} of its norm.",
    "harmful": "It moved by more, or is not finite.",
    "unmeasured": "The clean gradient was zero or not finite.",
}

_SIGMAS = 3.0
# As a share of the clean value, for recipes in which seeds make no difference.
_NARROWEST_BAND = 1e-3
_STALLED_SHARE = 0.1


@dataclass(kw_only=True)
class Course:
    """A run from the step of the fault on.

    Attributes:
        movement: How far each trained tensor moved in the second half of the horizon.
        digests: Of the whole state, by the number of steps since the fault's began.
        finite: Whether the weights are.
    """

    losses: list[float] = field(default_factory=list)
    held_out: float | None = None
    movement: dict[str, float] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    finite: bool = True


class Band:
    """How far clean runs lie apart. ``twin`` has the trial's own seed, and ``others`` have other ones."""

    def __init__(self, twin: Course, others: Sequence[Course], *, higher_is_better: bool) -> None:
        self.twin = twin
        runs = [twin, *others]
        self._sign = -1 if higher_is_better else 1
        self._window = max(3, len(twin.losses) // 10)
        losses = np.array([run.losses for run in runs])
        self.step_width = _width(losses)
        self._window_width = _width(np.array([self._means(row) for row in losses]))
        self.held_out_width = _width(np.array([[run.held_out] for run in runs], dtype=float))
        self._least_movement = {name: min(run.movement.get(name, 0.0) for run in runs) for name in twin.movement}

    def _means(self, values: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(values, self._window).mean(axis=1)

    def stalled(self, course: Course) -> list[str]:
        least = self._least_movement
        return [name for name, moved in course.movement.items() if moved < _STALLED_SHARE * least.get(name, 0.0)]

    def judge(self, course: Course) -> str:
        """For a trial that did not end with the twin's bits. The first rule that fits applies."""
        if not course.finite or course.held_out is None or not math.isfinite(course.held_out):
            return "divergence"
        window = self._window
        excess = np.array(course.losses) - self.twin.losses
        excess[~np.isfinite(excess)] = math.inf
        means = self._means(excess)
        end, level = means[-1], max(abs(float(np.mean(self.twin.losses[-window:]))), self._window_width)
        climbing = end > means[-1 - window] > means[-1 - 2 * window]
        if end > 9 * level or (end > level and climbing):
            return "divergence"
        if end > self._window_width:
            means = self._means(np.concatenate([np.zeros(2 * window), np.minimum(excess, 1e300)]))
            steepest = (means[window:] - means[:-window]).max()
            return "sharp_degradation" if steepest >= means.max() / 2 else "slow_degradation"
        assert self.twin.held_out is not None
        if self._sign * (course.held_out - self.twin.held_out) > self.held_out_width or self.stalled(course):
            return "latent_damage"
        return "spike" if excess.max() > self.step_width or means.max() > self._window_width else "masked"


def _width(runs: np.ndarray) -> float:
    """One row a run. The variance is pooled over the columns, since a few runs say little about any one."""
    spread = math.sqrt(runs.var(axis=0, ddof=1).mean())
    return max(_SIGMAS * spread, _NARROWEST_BAND * float(np.abs(runs[0]).mean()))
