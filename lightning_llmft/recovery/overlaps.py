"""Arrays of a batch that share memory, as inputs and shifted labels do. A write to one must reach the other."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Kernels are chosen by alignment too.
_ALIGNMENT = 64


class _View(NamedTuple):
    """``held`` has its values. All else is in bytes."""

    held: Any
    device: torch.device
    start: int
    end: int
    strides: tuple[int, ...]


class Overlap(NamedTuple):
    views: list[_View]

    def rebuild(self, accelerator: torch.device | None) -> dict[int, Any]:
        """New views of one new buffer, by the id of each one's held copy."""
        first, end = self.views[0], max(view.end for view in self.views)
        device = first.device if first.device.type == "cpu" else accelerator or first.device
        origin = first.start - first.start % _ALIGNMENT
        memory = torch.empty(-(-(end - origin) // _ALIGNMENT) * _ALIGNMENT, dtype=torch.uint8, device=device)
        return {id(view.held): _filled(view, memory, view.start - origin) for view in self.views}


def find_overlaps(arrays: list[tuple[Any, Any]]) -> list[Overlap]:
    """Takes pairs of an original and its copy."""
    views = sorted(filter(None, (_view(*pair) for pair in arrays)), key=lambda view: (str(view.device), view.start))
    groups: list[list[_View]] = []
    for _, neighbours in groupby(views, key=lambda view: view.device):
        end = 0
        for view in neighbours:
            groups += [[]] * (view.start >= end)
            groups[-1].append(view)
            end = max(end, view.end)
    return [Overlap(group) for group in groups if len(group) > 1]


def _view(array: Any, held: Any) -> _View | None:
    if type(array) is np.ndarray and not array.dtype.hasobject:
        device, address, strides = torch.device("cpu"), array.ctypes.data, array.strides
    elif type(array) is Tensor and array.layout == torch.strided and not (array.is_nested or array.requires_grad):
        device, address = array.device, array.data_ptr()
        strides = tuple(stride * array.itemsize for stride in array.stride())
    else:
        return None
    if not address or 0 in array.shape or any(stride < 0 for stride in strides):
        return None
    span = array.itemsize + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    return _View(held, device, address, address + span, strides)


def _filled(view: _View, memory: Tensor, offset: int) -> Any:
    held = view.held
    # An expanded array holds each value once.
    once = tuple(slice(None) if stride else slice(1) for stride in view.strides)
    if isinstance(held, np.ndarray):
        array: Any = np.ndarray(held.shape, held.dtype, memory.numpy(), offset, view.strides)
    else:
        strides = [stride // held.itemsize for stride in view.strides]
        array = memory.view(held.dtype).as_strided(held.shape, strides, offset // held.itemsize)
    array[once] = held[once]
    return array
