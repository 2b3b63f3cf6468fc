"""Whether any of many tensors or dicts has been written to, in one native call.

After a pass their Python objects have left every cache, and asking each in turn costs several percent of a step.
"""

import ctypes
import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.measure import scan_native
from lightning_llmft.pytorch.writes import versions_of

_VERSION_OF_TENSOR = "_ZNK2at10TensorBase8_versionEv"  # at::TensorBase::_version
_WORD = ctypes.sizeof(ctypes.c_uint64)


def tensor_versions(tensors: list[Tensor]) -> np.ndarray:
    if not tensors or (loaded := scan_native.library()) is None or (getter := _version_getter()) is None:
        return np.array(versions_of(tensors), np.int64)
    versions = np.empty(len(tensors), np.int64)
    loaded.llmft_versions(getter, scan_native.handles(loaded, tensors), len(tensors), scan_native.memory_of(versions))
    return versions


@functools.cache
def _version_getter() -> ctypes.c_void_p | None:
    getter = getattr(ctypes.CDLL(torch._C.__file__), _VERSION_OF_TENSOR, None)
    return getter and ctypes.cast(getter, ctypes.c_void_p)


class DictVersions:
    """Up to 3.12, CPython gives a dict a new number whenever it changes (PEP 509)."""

    def __init__(self, dicts: Iterable[dict[Any, Any]]) -> None:
        self._dicts = tuple(dicts)

    def read(self) -> bytearray | None:
        """``None`` where there are no such numbers."""
        if not self._dicts or (offset := _tag_offset()) is None or (loaded := scan_native.library()) is None:
            return None
        tags, members = bytearray(_WORD * len(self._dicts)), id(self._dicts) + tuple.__basicsize__
        loaded.llmft_fields(members, len(self._dicts), offset, id(None), scan_native.memory_of(tags))
        return tags


@functools.cache
def _tag_offset() -> int | None:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13) or not scan_native.knows_layouts():
        return None
    offset, example = object.__basicsize__ + _WORD, {"key": 0}
    tag = ctypes.c_uint64.from_address(id(example) + offset)
    before, example["key"] = tag.value, 1
    return offset if tag.value > before else None
