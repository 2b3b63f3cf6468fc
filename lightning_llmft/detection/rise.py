"""The watch for a loss that goes up and stays up."""

import math
from collections import deque
from statistics import median
from typing import Any

from lightning_llmft.detection.history import MAD_TO_SIGMA
from lightning_llmft.detection.objective import Objective
from lightning_llmft.records import Alarm

_WINDOW = 32
# One high point is a hard batch. Two in a row are a rise; more are asked for while the baseline is thin.
_POINTS, _POINTS_EARLY = 2, 4
_SPREADS, _SHARE = 5.0, 0.25


class RiseWatch:
    """Fires on a sudden rise over the last 32 steps, or on a slow one over the best 32 steps so far."""

    def __init__(self) -> None:
        self._points: deque[tuple[int, float]] = deque(maxlen=_WINDOW + _POINTS)
        self._best: tuple[float, float] | None = None  # the lowest level seen, and its spread
        self._quiet_for = 0
        self.objective = Objective()

    def observe(self, step: int, loss: float) -> Alarm | None:
        if not math.isfinite(loss):
            return None
        self._points.append((step, float(loss)))
        if self._quiet_for:
            self._quiet_for -= 1
            return None
        losses = [value for _, value in self._points]
        alarm = self._sudden(step, losses) or self._slow(step, losses)
        if alarm:
            # One rise is one alarm: whatever level follows becomes the new normal.
            self._quiet_for, self._best = _WINDOW, None
        return alarm

    def _sudden(self, step: int, losses: list[float]) -> Alarm | None:
        points = _POINTS if len(losses) >= 6 else _POINTS_EARLY
        if len(losses) <= points:
            return None
        level, spread = _level(losses[:-points])
        caution = 1 if len(losses) >= 16 else 3  # a few points say little about the spread
        margin = caution * max(_SPREADS * spread, _SHARE * abs(level))
        return _alarm(step, level, min(losses[-points:]), margin, points)

    def _slow(self, step: int, losses: list[float]) -> Alarm | None:
        if len(losses) < _WINDOW:
            return None
        now = _level(losses[-_WINDOW:])
        self._best = level, spread = min(now, self._best or now)
        return _alarm(step, level, now[0], max(_SPREADS * spread, _SHARE * abs(level)), _WINDOW // 2)

    def forget_since(self, step: int) -> None:
        while self._points and self._points[-1][0] >= step:
            self._points.pop()
        self._quiet_for = 0

    def state_dict(self) -> dict[str, Any]:
        state = {"points": list(self._points), "best": self._best, "quiet_for": self._quiet_for}
        return state | ({"is_centred": True} if self.objective.is_centred else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._points = deque(map(tuple, state["points"]), maxlen=self._points.maxlen)
        self._best = state["best"] and tuple(state["best"])
        self._quiet_for, self.objective.is_centred = state["quiet_for"], state.get("is_centred", False)


def _level(losses: list[float]) -> tuple[float, float]:
    level = median(losses)  # of so few values, NumPy's takes ten times as long
    return level, MAD_TO_SIGMA * median([abs(loss - level) for loss in losses])


def _alarm(step: int, level: float, now: float, margin: float, points: int) -> Alarm | None:
    if margin == 0 or now - level <= margin:
        return None
    reason = f"the loss rose from {level:.3g} and has been {now:.3g} or more for {points} steps"
    return Alarm(step=step, score=(now - level) / margin, reason=reason, kind="sustained_rise", severe=True)
