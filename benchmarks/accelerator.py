"""What the library asks of an accelerator, counted on a CPU.

    with accelerator_path(), counted() as counts:
        train()
    print(counts.operators, counts.waits)

Only the kernels, the copies and the events are stood in for. The results are right, and the rest is the code that runs
on a GPU. The stand-in device finishes nothing until the host waits for it, which is the worst case.
"""

import contextlib
import ctypes
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_llmft.measure import pending, scan, scan_native, scan_triton

# Each of these needs a value on the host. The operators serve `item`, `bool`, `int`, `float`, and results whose
# size depends on the data; the methods reach no operator on a CPU.
_WAITING_OPERATORS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_WAITING_METHODS = ("tolist", "cpu", "numpy")


@dataclass
class Counts:
    """Operators include launches and copies. Waits are those of all code, so subtract a bare run's.

    On a CPU every tensor counts as the device's, except what `Pending` has brought to the host. So an optimizer's
    `step.item()` counts, though that tensor stays on the host in a run on a GPU.
    """

    by_operator: Counter[str] = field(default_factory=Counter)
    by_wait: Counter[str] = field(default_factory=Counter)

    @property
    def operators(self) -> int:
        return self.by_operator.total()

    @property
    def launches(self) -> int:
        return self.by_operator["scan_chunks"] + self.by_operator["add_chunks"]

    @property
    def waits(self) -> int:
        return self.by_wait.total()


@dataclass
class Device:
    """One stream. ``seconds`` is the thread's processor time in the stand-in for the kernels, which no host pays."""

    queued: int = 0
    done: int = 0
    seconds: float = 0.0

    def record(self) -> "_Event":
        self.queued += 1
        return _Event(self, self.queued)


@dataclass
class _Event:
    device: Device
    place: int

    def query(self) -> bool:
        return self.device.done >= self.place

    def synchronize(self) -> None:
        if not self.query():
            self.device.done = self.place
            for counts in _counting:
                counts.by_wait["Pending.result"] += 1


_counting: list[Counts] = []
_arrived = WeakIdKeyDictionary()


@contextlib.contextmanager
def accelerator_path() -> Iterator[Device]:
    """Makes the library treat the CPU as an accelerator."""
    device, queue = Device(), scan_triton.scan

    def stand_in(table: np.ndarray, place: torch.device, wanted: Any) -> Tensor | None:
        results = queue(table, place, wanted)
        _operators("_pin_memory", "_to_copy")
        start = time.thread_time()
        found = scan_native.scan(scan_native.library(), table, wanted)
        ctypes.memmove(results.data_ptr(), found.ctypes.data, found.nbytes)  # no operator, which would be counted
        device.seconds += time.thread_time() - start
        return results

    def start_copy(tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        _arrived[copy] = True
        return copy

    with contextlib.ExitStack() as stack:
        for module, name, replacement in (
            (scan, "on_host", lambda _: False),
            (scan_triton, "scan", stand_in),
            (scan_triton, "_launch", lambda kernel, *_: _operators(kernel)),
            (pending, "_start_copy", start_copy),
            (pending, "_record_event", lambda _: ("stand-in", device.record())),
        ):
            stack.enter_context(mock.patch.object(module, name, replacement))
        yield device


@contextlib.contextmanager
def counted() -> Iterator[Counts]:
    """Counts as it goes, so the totals can be read at the start and end of a step. This slows every operator down."""
    counts = Counts()
    with contextlib.ExitStack() as stack:
        if not _counting:
            for name in _WAITING_METHODS:
                stack.enter_context(mock.patch.object(Tensor, name, _waiting(name, getattr(Tensor, name))))
            stack.enter_context(_CountOperators())
        _counting.append(counts)
        stack.callback(_counting.pop)
        yield counts


class _CountOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if operator.namespace != "profiler":
            _operators(name)
        result = operator(*args, **(kwargs or {}))
        if name in _WAITING_OPERATORS:
            _wait(name, args[0])
        elif args and isinstance(args[0], Tensor) and args[0] in _arrived and isinstance(result, Tensor):
            _arrived[result] = True
        return result


def _waiting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        _wait(name, tensor)
        result = method(tensor, *args, **kwargs)
        if name == "cpu" and result is tensor:
            # Another object, since the original is still the device's.
            with torch._C._DisableTorchDispatch():
                result = tensor.view_as(tensor)
            _arrived[result] = True
        return result

    return call


def _operators(*names: str) -> None:
    for counts in _counting:
        counts.by_operator.update(names)


def _wait(cause: str, tensor: Tensor) -> None:
    # The device is not drained: the tensor may be one that a GPU run keeps on the host, and that would hide waits.
    if tensor not in _arrived:
        for counts in _counting:
            counts.by_wait[cause] += 1
