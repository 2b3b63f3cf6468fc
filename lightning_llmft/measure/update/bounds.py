"""Bounds on many Adam updates, wherever their tensors live: one read before the update, and one after it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.measure import scan
from lightning_llmft.measure.pending import Pending, ready
from lightning_llmft.measure.scan_native import HOST
from lightning_llmft.measure.update import bounds_native, bounds_reference, bounds_triton
from lightning_llmft.measure.update.bounds_native import (
    COUNT,
    DEVICE,
    FIRST_CHUNK,
    GRADIENT,
    SORT,
    STEP,
    UNFIT,
    WEIGHT,
    Roles,
)
from lightning_llmft.measure.update.bounds_reference import CHUNK, PARTS, Settings

DTYPES = (torch.float32, torch.bfloat16)
# Stands for state that does not exist.
ABSENT = torch.empty(0, device="cpu")
_CPU = torch.device("cpu")


class Bounds(Protocol):
    """Attributes:
    unfit: The updates that have none, because their tensors differ in dtype, device or layout.
    """

    unfit: Sequence[int]

    def compare(self, parts: Roles, *, may_have_moved: bool) -> Pending[np.ndarray] | None:
        """For each update, whether each part is out of its bounds. None if the tensors can no longer be read."""


def predict(roles: Roles, groups: np.ndarray, settings: Sequence[Settings]) -> Bounds:
    """Takes plain tensors. ``groups`` holds each update's place among the ``settings``."""
    if listed := bounds_native.list_updates(roles, groups, None):
        bounds = _TableBounds(*listed, groups, settings)
        if bounds.is_complete:
            return bounds
    return ReferenceBounds(roles, groups, settings)


class _TableBounds:
    def __init__(
        self, table: np.ndarray, summary: bounds_native.Summary, groups: np.ndarray, settings: Sequence[Settings]
    ) -> None:
        self._table, self._groups = table, groups
        self.unfit: Sequence[int] = []
        if summary.unfit:
            self.unfit = np.flatnonzero((table[:, SORT] == UNFIT) & (table[:, COUNT] > 0)).tolist()
        self._places: list[slice | np.ndarray] = [slice(None)]
        if not summary.is_on_host and len(devices := set(table[:, DEVICE].tolist())) > 1:
            self._places = [np.flatnonzero(table[:, DEVICE] == index) for index in sorted(devices, reverse=True)]
        self._bounds: list[np.ndarray | Tensor | None] = []
        for place in self._places:
            own, chunks = (table, summary.chunks) if isinstance(place, slice) else _part_of(table, place)
            device = _CPU if own[0, DEVICE] == HOST else torch.device("cuda", int(own[0, DEVICE]))
            if scan.on_host(device) or not chunks:
                self._bounds.append(bounds_native.predict(own, chunks, np.array(_as_numbers(settings))))
            else:
                self._bounds.append(bounds_triton.predict(own, chunks, settings, device))
        self.is_complete = all(bounds is not None for bounds in self._bounds)

    def compare(self, parts: Roles, *, may_have_moved: bool) -> Pending[np.ndarray] | None:
        table, wrong = self._table, np.zeros((len(self._table), PARTS), np.int32)
        if may_have_moved:
            if (listed := bounds_native.list_updates(parts, self._groups, table)) is None:
                return None
            table = listed[0]
        places, launched = [], []
        for place, bounds in zip(self._places, self._bounds, strict=True):
            own = table if isinstance(place, slice) else _part_of(table, place)[0]
            if isinstance(bounds, np.ndarray):
                wrong[place] = bounds_native.compare(own, bounds)
            elif bounds is None or (found := bounds_triton.compare(own, bounds)) is None:
                return None
            else:
                places.append(place)
                launched.append(found)

        def finish(copies: list[Tensor]) -> np.ndarray:
            for place, copy in zip(places, copies, strict=True):
                wrong[place] = np.from_dlpack(copy)
            return wrong

        return Pending(launched, finish) if launched else ready(wrong)


class ReferenceBounds:
    def __init__(self, roles: Roles, groups: np.ndarray, settings: Sequence[Settings]) -> None:
        self._count, self._bounds = len(groups), {}
        self.unfit: Sequence[int] = []
        for number, gradient in enumerate(roles[GRADIENT]):
            parts = _parts_of(roles, number)
            if gradient.numel() and _are_alike(parts, gradient):
                step, own = roles[STEP][number], settings[groups[number]]
                self._bounds[number] = gradient.shape, bounds_reference.predict(parts, gradient, step, own)
            elif gradient.numel():
                self.unfit = [*self.unfit, number]

    def compare(self, parts: Roles, *, may_have_moved: bool) -> Pending[np.ndarray] | None:
        found = {
            number: bounds_reference.compare(own, bounds)
            for number, (shape, bounds) in self._bounds.items()
            if _are_alike(own := _parts_of(parts, number), own[WEIGHT])
            and (own[WEIGHT].shape, own[WEIGHT].device) == (shape, bounds.device)
        }

        def finish(copies: list[Tensor]) -> np.ndarray:
            wrong = np.zeros((self._count, PARTS), np.int32)
            for number, copy in zip(found, copies, strict=True):
                wrong[number] = np.from_dlpack(copy)
            return wrong

        return Pending(list(found.values()), finish)


def _as_numbers(settings: Sequence[Settings]) -> list[list[float]]:
    return [list(map(float, group)) for group in settings]


def _part_of(table: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, int]:
    """One device's table, and its number of chunks."""
    own = table[place]
    chunks = (own[:, COUNT] + (CHUNK - 1)) // CHUNK
    own[:, FIRST_CHUNK] = chunks.cumsum() - chunks
    return own, int(chunks.sum())


def _parts_of(roles: Roles, number: int) -> list[Tensor]:
    return [roles[part][number] if part in roles else ABSENT for part in range(PARTS)]


def _are_alike(parts: Sequence[Tensor], model: Tensor) -> bool:
    traits = {(one.shape, one.dtype, one.device, one.layout) for one in (*parts, model) if one is not ABSENT}
    return len(traits) == 1 and model.dtype in DTYPES and model.layout == torch.strided
