"""Recognising a loss whose size says nothing, such as policy optimization's sum of advantages of both signs."""

from collections import deque

# Cross-entropy gets this small too, but then its gradient is about as small.
_NEAR_ZERO, _GRADIENT_OVER_LOSS = 1e-6, 1e3
# One sign may be a fault, or a likelihood that passes 0. It fades, unless it is early or one of several.
_FIRST_STEPS, _SIGNS, _MEMORY = 8, 3, 64


class Objective:
    """Attributes:
    is_centred: Whether the loss is known to lie around 0. Its gradients then swing with the rewards.
    """

    def __init__(self) -> None:
        self.is_centred = False
        self._signs: deque[int] = deque(maxlen=_SIGNS)
        self._last = 0.0

    def observe(self, step: int, loss: float, gradient_norm: float) -> bool:
        """Returns whether this step's loss is to be left unjudged."""
        cancels = abs(loss) < _NEAR_ZERO and gradient_norm > _GRADIENT_OVER_LOSS * abs(loss)
        if (cancels or loss * self._last < 0) and step not in self._signs:
            self._signs.append(step)
            are_several = len(self._signs) == _SIGNS and step - self._signs[0] < _MEMORY
            self.is_centred |= are_several or (cancels and step < _FIRST_STEPS)
        self._last = loss or self._last
        return self.is_centred or (bool(self._signs) and step - self._signs[-1] < _MEMORY)
