"""One occurrence of a fault: its drawn target, and the flipping itself."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_llmft.core.bits import bit_field, bit_mask, words
from lightning_llmft.core.errors import ConfigurationError
from lightning_llmft.faults.fault import Fault


class Change(NamedTuple):
    element: int
    bit: int
    old: float
    new: float


class Strike:
    """A fault that arose at ``step``. Its draws depend on ``key`` alone, so a resumed run repeats them."""

    def __init__(self, fault: Fault, index: int, step: int, key: str) -> None:
        self.fault = fault
        self.index = index
        self.step = step
        self.target = ""
        self.has_struck = False
        self._key = key
        self._stuck_at: dict[int, int] = {}

    def draw(self, purpose: str) -> random.Random:
        return random.Random(f"{self._key}/{purpose}")

    @property
    def spent(self) -> bool:
        return self.has_struck and self.fault.kind == "transient"

    def flip(self, tensor: Tensor) -> Iterator[Change]:
        """Flips the bits in ``tensor``'s own memory."""
        bit = self._bit(tensor)
        mask = bit_mask(bit, tensor.dtype)
        values, integers = tensor.data, words(tensor)
        sticks = self.fault.kind == "permanent" and self.fault.site in ("weight", "optimizer_state")
        for element in self._elements(tensor):
            self.has_struck = True
            position = tuple(map(int, np.unravel_index(element, tuple(tensor.shape))))
            word = int(integers[position])
            if sticks and self._stuck_at.setdefault(element, ~word & mask) == word & mask:
                continue
            old = float(values[position])
            integers[position] = word ^ mask
            yield Change(element, bit, old, float(values[position]))

    def _bit(self, tensor: Tensor) -> int:
        bits = self.fault.bits
        if isinstance(bits, str):
            return self.draw("bit").choice(bit_field(bits, tensor.dtype))
        if bits >= (width := 8 * tensor.element_size()):
            raise ConfigurationError(
                f"Fault ({self.fault}): `bits` is {bits}, but {self.target} is {tensor.dtype}, "
                f"with bits 0 to {width - 1}."
            )
        return int(bits)

    def _elements(self, tensor: Tensor) -> list[int]:
        size, first, count = tensor.numel(), self.fault.element, self.fault.count
        if first is None:
            return self.draw("elements").sample(range(size), min(count, size))
        if first + count > size and not self.has_struck:
            raise ConfigurationError(
                f"Fault ({self.fault}): element {first + count - 1} is out of range; {self.target} has {size} elements."
            )
        # Later batches may be shorter than the one in which a lasting fault first struck.
        return list(range(first, min(first + count, size)))
