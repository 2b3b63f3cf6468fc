"""Whether a product waits for arithmetic or for memory."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

# Larger than the last cache of most devices.
_STREAMED_BYTES = 256_000_000


class Roofline(NamedTuple):
    """Operations and bytes a second."""

    compute: float
    bandwidth: float

    @property
    def ridge(self) -> float:
        """The intensity below which a product waits for memory."""
        return self.compute / self.bandwidth


def intensity(rows: int, count: int, depth: int, dtype: torch.dtype) -> float:
    """Operations for each byte of the three matrices."""
    return 2 * rows * count * depth / (dtype.itemsize * (rows * depth + count * depth + rows * count))


@functools.cache
def measure_roofline(device: torch.device, dtype: torch.dtype) -> Roofline:
    """Takes about half a second, and draws no random numbers."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        size, seconds = 128, 0.0
        while seconds < 0.01 and size < 4096:
            size *= 2
            matrix = torch.full((size, size), 0.01, dtype=dtype, device=device)
            seconds = fastest(functools.partial(torch.mm, matrix, matrix), device)
        stream = torch.ones(_STREAMED_BYTES // 4, dtype=torch.float32, device=device)
        return Roofline(2 * size**3 / seconds, stream.nbytes / fastest(stream.sum, device))


def fastest(action: Callable[[], object], device: torch.device, runs: int = 5) -> float:
    best = math.inf
    for _ in range(runs):
        wait_for(device)
        started = time.perf_counter()
        action()
        wait_for(device)
        best = min(best, time.perf_counter() - started)
    return best


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
