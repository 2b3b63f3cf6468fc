"""One occurrence of a fault: its drawn target, and the corruption itself."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.fault import SHAPES, Fault
from lightning_llmft.pytorch.bits import bit_field, bit_mask, words
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import untraced

# The output of one matrix instruction on a GPU.
_TILE = 16


class Change(NamedTuple):
    element: int
    bit: int
    mask: int
    old: float
    new: float


class Strike:
    """A fault that arose at ``step``. Its draws depend on ``key`` alone, so a resumed run repeats them."""

    def __init__(self, fault: Fault, index: int, step: int, key: str, rank: int, collectives: Collectives) -> None:
        self.fault = fault
        self.index = index
        self.step = step
        self.target = ""
        self.has_struck = False
        self._key = key
        self.rank = rank
        self.is_here = self.rank == collectives.rank
        self._held: Tensor | None = None
        self._shape = fault.shape
        if fault.site == "operator" and not (fault.shape or fault.sets_elements or fault.sets_values):
            self._shape = self.draw("shape").choice(list(SHAPES))

    def draw(self, purpose: str) -> random.Random:
        return random.Random(f"{self._key}/{purpose}")

    @property
    def spent(self) -> bool:
        return self.has_struck and self.fault.kind == "transient"

    def corrupt(self, tensor: Tensor) -> list[Change]:
        """Changes ``tensor``'s own memory, and returns the elements that now differ."""
        with _disable_current_modes():  # hardware calls no operator to do that
            return self._corrupt(tensor)

    def _corrupt(self, tensor: Tensor) -> list[Change]:
        if not self.is_here:
            self.has_struck = True
            return []
        tensor = torch.atleast_1d(untraced(local(tensor)))
        if not (elements := self._elements(tensor)):
            return []
        position = tuple(torch.from_numpy(axis) for axis in np.unravel_index(elements, tuple(tensor.shape)))
        old = words(tensor)[position].cpu()
        new = self._corrupted(old, tensor.dtype)
        words(tensor)[position] = new.to(tensor.device)
        self.has_struck = True
        masks = [mask % (1 << 8 * tensor.element_size()) for mask in (old ^ new).tolist()]
        rows = zip(elements, masks, old.view(tensor.dtype).tolist(), new.view(tensor.dtype).tolist(), strict=True)
        return [Change(element, mask.bit_length() - 1, mask, was, now) for element, mask, was, now in rows if mask]

    def _corrupted(self, old: Tensor, dtype: torch.dtype) -> Tensor:
        corruption = self.fault.corruption
        if self._shape and not self.fault.sets_values:
            if self._shape == "zeros":
                return torch.zeros_like(old)
            lowest = bit_field("exponent", dtype)[0]
            return old ^ (1 << lowest if self._shape == "run" else 0b11 << (lowest - 2))
        if callable(corruption):
            generator = torch.Generator().manual_seed(self.draw("values").getrandbits(63))
            new = corruption(old.view(dtype).clone(), generator)
            if not isinstance(new, Tensor) or new.shape != old.shape:
                raise ConfigurationError(
                    f"Fault ({self.fault}): `corruption` must return a tensor of shape {tuple(old.shape)}, got "
                    f"{tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__}."
                )
            return words(new.to("cpu", dtype))
        if corruption == "zero":
            return torch.zeros_like(old)
        if corruption == "random":
            return torch.frombuffer(bytearray(self.draw("values").randbytes(old.nbytes)), dtype=old.dtype)
        mask = sum(bit_mask(bit, dtype) for bit in self._bits(dtype))
        if corruption != "flip":
            return old | mask if corruption == "stuck_at_1" else old & ~mask
        if self.fault.kind != "permanent" or self.fault.site not in ("weight", "optimizer_state"):
            return old ^ mask
        if self._held is None:
            self._held = ~old & mask
        return old & ~mask | self._held

    def _bits(self, dtype: torch.dtype) -> list[int]:
        bits, width = self.fault.bits, 8 * dtype.itemsize
        first = self.draw("bit").choice(bit_field(bits, dtype)) if isinstance(bits, str) else int(bits)
        if first >= width:
            raise ConfigurationError(
                f"Fault ({self.fault}): `bits` is {bits}, but {self.target} is {dtype}, with bits 0 to {width - 1}."
            )
        others = [bit for bit in range(width) if bit != first]
        return [first, *self.draw("more bits").sample(others, self.fault.bit_count - 1)]

    def _elements(self, tensor: Tensor) -> list[int]:
        """Seen as a matrix of its last dimension's rows, the tensor is cut into equal regions."""
        if not tensor.numel():
            return []
        if self._shape:
            offsets, size = SHAPES[self._shape], tensor.numel()
            start = int(self.draw("elements").random() * max(size - offsets.stop + 1, 0))
            return [start + offset for offset in offsets if start + offset < size]
        columns, region = tensor.shape[-1], self.fault.region
        rows = tensor.numel() // columns
        height, width = {"element": (1, 1), "row": (1, columns), "tile": (_TILE, _TILE)}[region]
        across = -(-columns // width)
        size, count, first = across * -(-rows // height), self.fault.count, self.fault.element
        if first is None:
            chosen = self.draw("elements").sample(range(size), min(count, size))
        else:
            start = first // columns // height * across + first % columns // width
            if (first >= tensor.numel() or start + count > size) and not self.has_struck:
                raise ConfigurationError(
                    f"Fault ({self.fault}): {count:,} {region}(s) from element {first:,} on are out of range; "
                    f"{self.target} has {tensor.numel():,} elements."
                )
            # Later batches may be shorter than the one in which a lasting fault first struck.
            chosen = list(range(start, min(start + count, size)))
        corners = ((number // across * height, number % across * width) for number in chosen)
        return [
            row * columns + column
            for top, left in corners
            for row in range(top, min(top + height, rows))
            for column in range(left, min(left + width, columns))
        ]
