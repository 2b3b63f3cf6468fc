"""What the checks find, and where it waits until someone looks."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_llmft.measure.pending import Pending
from lightning_llmft.records import Mismatch


@dataclass(frozen=True, kw_only=True)
class Detection:
    """A product that did not match its checksum.

    Attributes:
        layer: The module's name.
        product: ``forward``, ``input_grad`` or ``weight_grad``.
        scheme: ``global`` or ``fused``.
        excess: The discrepancy over what round-off explains, so above 1.
        repaired: Whether it was computed again, and then matched. In training that is left to ``DualRecovery``.
    """

    layer: str
    product: str
    scheme: str
    excess: float
    repaired: bool


class Check(NamedTuple):
    layer: str
    product: str
    scheme: str


class Unread:
    """Results that may still be on their device. They are read together, so that no layer waits for its own."""

    def __init__(self) -> None:
        self._results: list[tuple[Check, Tensor | float]] = []

    def add(self, check: Check, excess: Tensor | float) -> None:
        if isinstance(excess, Tensor) or excess > 1:
            self._results.append((check, excess))

    def clear(self) -> None:
        self._results = []

    def take(self) -> Pending[list[Mismatch]]:
        """The mismatches, in the order in which they were computed."""
        results, self._results = self._results, []
        by_device: dict[torch.device, list[Tensor]] = {}
        for _, excess in results:
            if isinstance(excess, Tensor):
                by_device.setdefault(excess.device, []).append(excess if excess.dim() == 1 else excess.reshape(-1))

        def finish(worst: list[Tensor]) -> list[Mismatch]:
            some = any(float(one) > 1 for one in worst)
            sizes = (
                (check, (float(one.max()) if some else 0.0) if isinstance(one, Tensor) else one)
                for check, one in results
            )
            return [Mismatch(*check, size) for check, size in sizes if size > 1]

        return Pending([torch.cat(parts).max() for parts in by_device.values()], finish)


class PassState(threading.local):
    """Of the forward pass that this thread is in.

    Attributes:
        unread: Set while an outer module will read the results at its end, and repeat itself if need be.
    """

    is_open = False
    unread: Unread | None = None
