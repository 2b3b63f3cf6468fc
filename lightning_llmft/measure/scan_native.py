"""Calls scan.cpp, which lists where tensors lie in a table, and scans those in host memory on PyTorch's threads.

Asking a tensor for its pointer, dtype, shape, strides and storage from Python costs more than scanning a small one.
PyTorch's C interface answers so quickly that the table is written afresh for each scan, and is never out of date.
"""

import ctypes
import functools
import os
import struct
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.measure import cpp
from lightning_llmft.measure.scan_reference import FLOAT8S, MEASURABLE, Wanted

# A table's columns. From SHAPE on, each dimension has three: its size, its stride, and the partner's stride.
DEVICE, COUNT, ADDRESS, PARTNER, KIND, PARTNER_KIND, DIMENSIONS, SHAPE = range(8)
HOST = -1
# A kind is a place in this list. An integer's kind only says how wide it is.
KINDS = (torch.int8, torch.int16, torch.int32, torch.int64, *MEASURABLE)
FIRST_MEASURABLE = KINDS.index(MEASURABLE[0])
KIND_OF = {dtype: kind for kind, dtype in enumerate(KINDS)}
KIND_OF |= {torch.bool: 0, torch.uint8: 0, torch.uint16: 1, torch.uint32: 2, torch.uint64: 3}
_GETTERS = "dtype device_type device_index dim storage_offset storage_size sizes strides data_ptr"
_USUAL_DIMENSIONS = 3
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_handle = attrgetter("_cdata")
memory_of: Callable[[Any], object] = (ctypes.c_char * 0).from_buffer
# OpenMP's threads do not survive a fork, and a child that calls for them hangs.
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


class _Summary(ctypes.Structure):
    _fields_ = [("dimensions", ctypes.c_int32), ("is_usual", ctypes.c_bool), ("is_on_host", ctypes.c_bool)]


@functools.cache
def float8_values() -> np.ndarray:
    """What each of the 256 bytes means in each 8-bit float."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    return np.stack([np.from_dlpack(codes.view(dtype).float()) for dtype in FLOAT8S])


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        pytorch = ctypes.CDLL(torch._C.__file__)
        getters = [_layout_getter(), *(getattr(pytorch, f"aoti_torch_get_{name}") for name in _GETTERS.split())]
        loaded = cpp.load(Path(__file__).with_name("scan.cpp"))
    except (*cpp.BUILD_ERRORS, AttributeError) as error:
        warnings.warn(
            f"The native scan could not be built ({error}), so tensors are read with PyTorch's operations, which is "
            "much slower. Install a C++ compiler, or name one in CXX.",
            LLMFTWarning,
            stacklevel=2,
        )
        return None
    kinds, code = np.full(128, -1, np.int8), ctypes.c_int32()
    for dtype, kind in KIND_OF.items():
        example = torch.empty(0, dtype=dtype, device="cpu")
        pytorch.aoti_torch_get_dtype(struct.pack("P", _handle(example)), ctypes.byref(code))
        kinds[code.value] = kind
    pointer, long = ctypes.c_void_p, ctypes.c_int64
    addresses = (pointer * len(getters))(*(ctypes.cast(getter, pointer) for getter in getters))
    loaded.llmft_start(addresses, memory_of(kinds), memory_of(float8_values()))
    loaded.llmft_describe.argtypes, loaded.llmft_describe.restype = [pointer, pointer, long, pointer, long], _Summary
    loaded.llmft_fields.argtypes = [pointer, long, long, pointer, pointer]
    loaded.llmft_versions.argtypes = [pointer, pointer, long, pointer]
    loaded.llmft_scan.argtypes = [pointer, long, long, ctypes.c_int, ctypes.c_int, pointer]
    loaded.llmft_peak.argtypes, loaded.llmft_peak.restype = [pointer, ctypes.c_int], ctypes.c_double
    return loaded


@functools.cache
def _layout_getter() -> Any:
    """PyTorch 2.7 has none."""
    return getattr(ctypes.CDLL(torch._C.__file__), "aoti_torch_get_layout", None)


def _are_strided(tensors: Iterable[Tensor | None]) -> bool:
    with torch._C.DisableTorchFunction():
        return {torch.strided}.issuperset(map(getattr, tensors, repeat("layout"), repeat(torch.strided)))


def describe(
    loaded: ctypes.CDLL, tensors: Sequence[Tensor], partners: Sequence[Tensor | None] | None
) -> tuple[np.ndarray, bool] | None:
    """The table, and whether all of it is in host memory. None unless all are arrays on the host or a CUDA device."""
    if _layout_getter() is None and not _are_strided(chain(tensors, partners or ())):
        return None
    count, room = len(tensors), _USUAL_DIMENSIONS
    own, others = handles(loaded, tensors), handles(loaded, partners) if partners else None
    while True:
        table = np.empty((count, SHAPE + 3 * room), np.int64)
        summary = loaded.llmft_describe(own, others, count, memory_of(table), room)
        if not summary.is_usual:
            return None
        if summary.dimensions <= room:
            return table, summary.is_on_host
        room = summary.dimensions


def handles(loaded: ctypes.CDLL, tensors: Sequence[Tensor | None]) -> object:
    """Asking Python for each would take as long as all the rest of the table."""
    if (offset := _handle_offset()) is None:
        with torch._C.DisableTorchFunction():  # or a subclass or a mode would be asked for each handle
            return struct.pack(f"{len(tensors)}P", *map(getattr, tensors, repeat("_cdata"), repeat(0)))
    objects, found = tuple(tensors), memory_of(bytearray(_POINTER * len(tensors)))
    loaded.llmft_fields(id(objects) + tuple.__basicsize__, len(objects), offset, id(None), found)
    return found


def knows_layouts() -> bool:
    return _handle_offset() is not None


@functools.cache
def _handle_offset() -> int | None:
    """Where a tensor's Python object keeps its handle. None unless that, and a tuple, are laid out as in CPython."""
    examples = torch.empty(0, device="cpu"), torch.nn.Parameter(torch.empty(0, device="cpu"))
    if sys.implementation.name != "cpython":
        return None
    if list((ctypes.c_void_p * 2).from_address(id(examples) + tuple.__basicsize__)) != list(map(id, examples)):
        return None
    with torch._C.DisableTorchFunction():
        for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__, _POINTER):
            if all(ctypes.c_void_p.from_address(id(one) + offset).value == _handle(one) for one in examples):
                return offset
    return None


def scan(loaded: ctypes.CDLL, table: np.ndarray, wanted: Wanted) -> np.ndarray:
    """The reference's five numbers, in a column for each tensor."""
    count, width = table.shape
    results = np.empty((5, count), np.int64)
    loaded.llmft_scan(memory_of(table), count, (width - SHAPE) // 3, wanted, threads(), memory_of(results))
    return results


def peak(loaded: ctypes.CDLL, tensor: Tensor) -> float | None:
    if _layout_getter() is None and tensor.layout != torch.strided:
        return None
    found = loaded.llmft_peak(tensor._cdata, threads())
    return None if found < 0 else found


def threads() -> int:
    return 1 if _forks else torch.get_num_threads()
