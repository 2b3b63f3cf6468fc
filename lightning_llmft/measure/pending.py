"""Results that travel from the device to the host without making anyone wait."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")

# The event behind the latest copy on each stream.
_latest: dict[Hashable, torch.cuda.Event] = {}


class Pending(Generic[T]):
    """Starts copying small tensors to the host; ``result`` waits for them and converts them once.

    A result that has to wait does so for every copy queued on its stream, so one wait serves them all, in any order.
    """

    def __init__(self, tensors: Sequence[Tensor], finish: Callable[[list[Tensor]], T]) -> None:
        self._finish: Callable[[list[Tensor]], T] | None = finish
        self._copies = list(map(_start_copy, tensors))
        self._events: dict[Hashable, torch.cuda.Event] = {}
        if tensors:
            self._events.update(filter(None, map(_record_event, {tensor.device for tensor in tensors})))
            _latest.update(self._events)

    def result(self) -> T:
        if self._finish is not None:
            for stream, event in self._events.items():
                if not event.query():
                    _latest[stream].synchronize()
                if not event.query():  # two threads raced for the latest place
                    event.synchronize()
            self._result = self._finish(self._copies)
            self._finish, self._copies, self._events = None, [], {}
        return self._result

    def then(self, change: Callable[[T], U]) -> "Pending[U]":
        return Pending((), lambda _: change(self.result()))


def ready(value: T) -> Pending[T]:
    return Pending((), lambda _: value)


def _start_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def _record_event(device: torch.device) -> tuple[Hashable, torch.cuda.Event] | None:
    if device.type != "cuda":
        return None
    stream = torch.cuda.current_stream(device)
    return stream, stream.record_event()
