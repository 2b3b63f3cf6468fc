"""Batches held in memory and served by position, so that a run can be forked anywhere."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_llmft.recovery.batches import RetainedBatch


def seed_generators(key: str) -> None:
    seed = random.Random(key).getrandbits(32)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes a millisecond
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class Feed(Dataset[Any]):
    """Serves the next batch whatever index is asked for, and seeds the global generators for it.

    Attributes:
        position: Batches served since step 0.
    """

    def __init__(self, batches: Sequence[RetainedBatch], epoch_length: int, seed: int, position: int = 0) -> None:
        self._batches = list(batches)
        self._epoch_length = epoch_length
        self._key = str(seed)
        self._other_seed: tuple[int, Callable[[], bool]] | None = None
        self.position = position

    def change_seed(self, seed: int, when: Callable[[], bool]) -> None:
        """From then on, the batches that are left come in another order, with other random numbers."""
        self._other_seed = seed, when

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self, batch_size=None, collate_fn=lambda batch: batch)

    def __len__(self) -> int:
        return self._epoch_length

    def __getitem__(self, index: int) -> Any:
        if self._other_seed and self._other_seed[1]():
            self._key, self._other_seed = f"{self._key}/other/{self._other_seed[0]}", None
            rest = self._batches[self.position :]
            self._batches[self.position :] = random.Random(self._key).sample(rest, len(rest))
        seed_generators(f"{self._key}/{self.position}")
        self.position += 1
        return self._batches[(self.position - 1) % len(self._batches)].fresh_copy()
