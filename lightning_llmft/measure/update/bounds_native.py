"""Calls bounds.cpp, which lists the tensors of many updates in a table, and bounds those in host memory."""

import ctypes
import functools
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.measure import cpp, scan_native
from lightning_llmft.measure.scan_native import memory_of
from lightning_llmft.measure.update.bounds_reference import PARTS

# What a tensor is to an update. The first four are its parts.
WEIGHT, FIRST_MOMENT, SECOND_MOMENT, LARGEST, GRADIENT, STEP = range(6)
# A table's columns. From ADDRESS on, each role has one.
DEVICE, COUNT, FIRST_CHUNK, SORT, GROUP, STEPS_DONE, ADDRESS = range(7)
WIDTH = ADDRESS + STEP + 1
# A sort is a sum of these flags, or else the update cannot be bounded.
UNFIT, IS_BFLOAT16, HAS_LARGEST, IS_UNALIGNED = -1, 1, 2, 4
# For each role, the weight's first, a tensor of each update.
Roles = Mapping[int, Sequence[Tensor]]


class Summary(ctypes.Structure):
    _fields_ = [("chunks", ctypes.c_int32), ("unfit", ctypes.c_int32), ("is_on_host", ctypes.c_bool)]


@functools.cache
def library() -> ctypes.CDLL | None:
    if scan_native.library() is None:
        return None
    try:
        loaded = cpp.load(Path(__file__).with_name("bounds.cpp"))
    except cpp.BUILD_ERRORS as error:
        message = f"The native check of updates could not be built ({error}), so it uses PyTorch, which is much slower."
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        return None
    pointer, long = ctypes.c_void_p, ctypes.c_int64
    loaded.llmft_list_updates.argtypes = [pointer, long, long, pointer, long, pointer, pointer, pointer]
    loaded.llmft_list_updates.restype = Summary
    for function in (loaded.llmft_predict, loaded.llmft_compare):
        function.argtypes = [pointer, long, pointer, ctypes.c_int, pointer]
    return loaded


def list_updates(roles: Roles, groups: np.ndarray, earlier: np.ndarray | None) -> tuple[np.ndarray, Summary] | None:
    """After the update, ``earlier`` is the table from before it, whose chunks the new one keeps."""
    loaded, scan = library(), scan_native.library()
    if not (loaded and scan and (found := scan_native.describe(scan, tuple(chain(*roles.values())), None))):
        return None
    described, table = found[0], np.empty((len(groups), WIDTH), np.int64)
    given = memory_of(described), described.shape[1], len(groups), bytes(roles), len(roles), memory_of(groups)
    return table, loaded.llmft_list_updates(*given, None if earlier is None else memory_of(earlier), memory_of(table))


def predict(table: np.ndarray, chunks: int, settings: np.ndarray) -> np.ndarray:
    loaded, bounds = library(), np.empty((chunks, PARTS, 2), np.int32)
    assert loaded is not None
    loaded.llmft_predict(memory_of(table), len(table), memory_of(settings), scan_native.threads(), memory_of(bounds))
    return bounds


def compare(table: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    loaded, wrong = library(), np.zeros((len(table), PARTS), np.int32)
    assert loaded is not None
    loaded.llmft_compare(memory_of(table), len(table), memory_of(bounds), scan_native.threads(), memory_of(wrong))
    return wrong
