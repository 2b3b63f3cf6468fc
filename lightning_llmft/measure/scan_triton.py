"""Queues the scan of a table on a CUDA device: an upload, a launch for each sort of tensor, and one to finish.

A sort is a pair of dtypes, dense or not. Each has a kernel of its own, so the compiler knows the width of every load.
"""

import functools
import importlib
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.measure import scan_native
from lightning_llmft.measure.scan_native import ADDRESS, COUNT, DIMENSIONS, KIND, KINDS, PARTNER, PARTNER_KIND, SHAPE
from lightning_llmft.measure.scan_reference import Wanted

# Small, so that one activation is enough to occupy the whole device.
CHUNK_BYTES = 1 << 16
# In place of columns that the kernels do not need: the range of an entry's chunks, and its place before sorting.
FIRST, END, ORIGIN = scan_native.DEVICE, KIND, PARTNER_KIND
_SIZES = np.array([dtype.itemsize for dtype in KINDS])
_INTEGER_KINDS = np.log2(_SIZES).astype(np.int64)
_failures: list[str] = []


def scan(table: np.ndarray, device: torch.device, wanted: Wanted) -> Tensor | None:
    """The reference's five numbers, in a column for each tensor. None where Triton does not work."""
    if _failures:
        return None
    count, width = table.shape
    flags = tuple(flag in wanted for flag in Wanted)
    sorts = _sorts(table, *flags[1:])
    order = sorts.argsort(kind="stable")
    table, sorts = table[order], sorts[order]
    chunks = (table[:, COUNT] * _SIZES[table[:, KIND]] + (CHUNK_BYTES - 1)) // CHUNK_BYTES
    ends = chunks.cumsum()
    table[:, FIRST], table[:, END], table[:, ORIGIN] = ends - chunks, ends, order
    uploaded = upload(table, device)
    partials = torch.empty(5 * int(ends[-1]) + 1, dtype=torch.int64, device=device)
    results = torch.empty(5, count, dtype=torch.int64, device=device)
    arrays, low = (uploaded, partials, _float8_values(device)), 0
    launches: list[tuple[Any, ...]] = []
    while low < count:
        high = int(sorts.searchsorted(sorts[low], "right"))
        if programs := int(ends[high - 1] - table[low, FIRST]):
            launches.append(("scan_chunks", programs, *arrays, width, low, high, *constants(int(sorts[low])), *flags))
        low = high
    launches.append(("add_chunks", count, uploaded, partials, results, width))
    return results if launch_all(launches, device) else None


def launch_all(launches: Iterable[tuple[Any, ...]], device: torch.device) -> bool:
    """Each is a kernel's name, its number of programs and its arguments. Returns whether Triton works."""
    if _failures:
        return False
    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            for launch in launches:
                _launch(*launch)
    except Exception as error:  # its import, its compilers and its launcher's build each raise their own
        _failures.append(repr(error))
        warnings.warn(
            f"Triton cannot run here ({error!r}), so tensors on the GPU are read with PyTorch's operations, which is "
            "much slower. It needs a C compiler and Python's headers.",
            LLMFTWarning,
            stacklevel=2,
        )
        return False
    return True


def _sorts(table: np.ndarray, peaks: bool, moments: bool) -> np.ndarray:
    """Dense is what can be loaded 16 bytes at a time."""
    is_dense = (table[:, DIMENSIONS] == 1) & (table[:, SHAPE + 1] == 1) & (table[:, SHAPE + 2] == 1)
    is_dense &= (table[:, ADDRESS] | table[:, PARTNER] | table[:, COUNT]) & 15 == 0
    kinds = table[:, KIND] if peaks or moments else _INTEGER_KINDS[table[:, KIND]]
    return (kinds * len(KINDS) + table[:, PARTNER_KIND]) * 2 + is_dense


def constants(sort: int) -> tuple[int, int, int, int, bool]:
    kind, partner_kind = divmod(sort // 2, len(KINDS))
    return kind, KINDS[kind].itemsize, partner_kind, KINDS[partner_kind].itemsize, bool(sort % 2)


def _launch(kernel: str, programs: int, *arguments: Any) -> None:
    module, _, name = kernel.rpartition(".")
    kernels = importlib.import_module(f"lightning_llmft.measure.{module or 'scan_kernels'}")
    getattr(kernels, name)[(programs,)](*arguments)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@functools.cache
def _float8_values(device: torch.device) -> Tensor:
    return upload(scan_native.float8_values(), device)
