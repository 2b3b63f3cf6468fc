"""A threshold that finds the level at which a run has its stated share of false alarms."""

from collections import deque
from typing import Any

# In log-odds, like the scores.
_RISE = 1.0
# False alarms this close together have one cause, such as new data.
_BURST_STEPS = 8
# By then the history has taken the cause in, so alarms that go on are there to stay.
_LONGEST_BURST = 32
_SURGE_KEPT = 0.9
# No rollback reaches further back than this many false alarms.
_UNDOABLE = 256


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
