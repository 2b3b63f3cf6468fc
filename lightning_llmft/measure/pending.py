"""Results that travel from the device to the host without making anyone wait."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Pending(Generic[T]):
    """Starts copying small tensors to the host; ``result`` waits for them and converts them once.

    Copies finish in order, so reading the newest result first makes one wait serve all the others.
    """

    def __init__(self, tensors: Sequence[Tensor], finish: Callable[[list[Tensor]], T]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]
        self._finish = finish
        self._results: list[T] = []

    def result(self) -> T:
        if not self._results:
            for event in self._events:
                if not event.query():
                    event.synchronize()
            self._results.append(self._finish(self._copies))
            self._copies, self._events = [], []
        return self._results[0]


def scalars(values: Sequence[Tensor]) -> Pending[list[float]]:
    """Numbers of any dtypes and devices, in one transfer for each combination of the two."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, value in enumerate(values):
        groups.setdefault((value.device, value.dtype), []).append(index)
    count = len(values)

    def finish(stacks: list[Tensor]) -> list[float]:
        numbers = [0.0] * count
        for indices, stack in zip(groups.values(), stacks, strict=True):
            for index, number in zip(indices, stack.tolist(), strict=True):
                numbers[index] = number
        return numbers

    return Pending([torch.stack([values[index] for index in indices]) for indices in groups.values()], finish)
