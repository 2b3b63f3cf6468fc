"""The time and the memory that a run takes, read from PyTorch's profiler and allocator."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile, record_function

_MARK = "gauge.mark"


@contextmanager
def ranges(prefix: str) -> Iterator[Counter[str]]:
    """Afterwards, the host's seconds in each of the profiler ranges whose names start so."""
    seconds: Counter[str] = Counter()
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        yield seconds
    for event in recorded.profiler.kineto_results.events():
        if event.name().startswith(prefix):
            seconds[event.name().removeprefix(prefix)] += event.duration_ns() / 1e9


@dataclass
class MemoryGauge:
    """Counts the bytes that the device's allocator hands out within ``running``, which one thread must do.

    Attributes:
        held: At each ``mark``.
        peaks: The most at any time between a ``mark`` and the one before it.
    """

    device: str
    held: list[int] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)

    @contextmanager
    def running(self) -> Iterator[None]:
        gc.collect()
        if self.device != "cpu":
            self._before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            yield
            return
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            yield
        held = peak = 0
        for event in sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
            if event.name() == "[memory]":
                held += event.nbytes()
                peak = max(peak, held)
            elif event.name() == _MARK:
                self.held.append(held)
                self.peaks.append(peak)
                peak = held

    def mark(self) -> None:
        if self.device == "cpu":
            with record_function(_MARK):
                return
        self.held.append(torch.cuda.memory_allocated() - self._before)
        self.peaks.append(torch.cuda.max_memory_allocated() - self._before)
        torch.cuda.reset_peak_memory_stats()
