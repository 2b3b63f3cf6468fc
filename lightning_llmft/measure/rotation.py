"""Which tensors a scan reads. Frozen ones cannot change, so a large set of them takes turns."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.measure.stamps import tensor_versions

# Every resting tensor is read within this many steps.
TURNS = 8
# Reading this much takes a GPU about as long as launching the scan.
SMALLEST_TURN_BYTES = 32 << 20


class Selection(NamedTuple):
    places: np.ndarray
    tensors: list[Tensor]
    homes: list[torch.device] | None


class Rotation:
    """Unless the ``candidates`` ``are_verified``, they come from another rotation, and some still await their turn.

    Attributes:
        resting: Names of the tensors that take turns.
        everything, awake: All tensors of the index, and those that do not rest.
    """

    def __init__(self, index: TensorIndex, candidates: Collection[str], *, are_verified: bool = True) -> None:
        self.index, self._is_overdue = index, not are_verified
        places = [place for place, name in enumerate(index.names) if name in candidates]
        sizes = np.array([sum(map(_size, inner_tensors(index.shards[place]))) for place in places])
        count = max(1, min(TURNS, int(sizes.sum()) // SMALLEST_TURN_BYTES))
        places = places if count > 1 or not are_verified else []
        self.resting = {index.names[place]: index.tensors[place] for place in places}
        self._watched = list(self.resting.values())
        self._versions = tensor_versions(self._watched)
        self.everything = self.awake = self._select(np.arange(len(index.names)))
        turns = [self.everything]
        if places:
            self.awake = self._select(np.setdiff1d(self.everything.places, places))
            turn_of = (sizes.cumsum() - sizes) * count // max(1, sizes.sum())
            turns = [self._select(np.union1d(self.awake.places, np.array(places)[turn_of == n])) for n in range(count)]
        self._turns = turns

    def _select(self, places: np.ndarray) -> Selection:
        shards, homes = self.index.shards, self.index.homes
        return Selection(places, [shards[place] for place in places], homes and [homes[place] for place in places])

    def turn(self, number: int) -> Selection:
        was_overdue, self._is_overdue = self._is_overdue, False
        return self.everything if was_overdue else self._turns[number % len(self._turns)]

    def written(self) -> list[str]:
        """The resting tensors that PyTorch has written to."""
        is_written = tensor_versions(self._watched) != self._versions
        return list(itertools.compress(self.resting, is_written)) if is_written.any() else []


def _size(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.layout == torch.strided else 0
