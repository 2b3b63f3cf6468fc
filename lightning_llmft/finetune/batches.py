"""Pads token sequences into batches, in an order that repeats and resumes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler

IGNORED = -100  # The label that the loss leaves out.

Batch = dict[str, torch.Tensor]


class Sample(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor


class Samples(list[Sample], Dataset[Sample]):  # type: ignore[misc]
    """A list is all that a data set held in memory needs to be."""


def collate(samples: list[Sample]) -> Batch:
    # Padding comes last and is masked, so any token serves and the tokenizer needs no pad token.
    return {
        "input_ids": pad_sequence([s.tokens for s in samples], batch_first=True).long(),
        "attention_mask": pad_sequence([torch.ones_like(s.tokens) for s in samples], batch_first=True).long(),
        "labels": pad_sequence([s.labels for s in samples], batch_first=True, padding_value=IGNORED).long(),
    }


class ResumableLoader(DataLoader[Sample]):
    """Continues in mid-epoch. Lightning saves and restores the state of a loader that has one."""

    trainer: Trainer | None = None
    _epoch = 0
    _served = 0
    _restored: tuple[int, int] | None = None

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if self.trainer and isinstance(self.sampler, DistributedSampler):
            # The epoch that Lightning hands to samplers is one too high after some resumes.
            self._epoch = self.trainer.current_epoch
            self.sampler.set_epoch(self._epoch)
        epoch, served = self._restored or (self._epoch, 0)
        self._served, self._restored = served if epoch == self._epoch else 0, None
        for batch in islice(super().__iter__(), self._served, None):
            self._served += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        epoch, served = self._restored or (self._epoch, self._served)
        return {"epoch": epoch, "served": served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._restored = state["epoch"], state["served"]
