"""Pads token sequences into batches, in an order that repeats and resumes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

IGNORED = -100  # The label that the loss leaves out.

Batch = dict[str, torch.Tensor]


class Sample(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor


def collate(samples: list[Sample]) -> Batch:
    # Padding comes last and is masked, so any token serves and the tokenizer needs no pad token.
    return {
        "input_ids": pad_sequence([s.tokens for s in samples], batch_first=True).long(),
        "attention_mask": pad_sequence([torch.ones_like(s.tokens) for s in samples], batch_first=True).long(),
        "labels": pad_sequence([s.labels for s in samples], batch_first=True, padding_value=IGNORED).long(),
    }


class ResumableLoader(DataLoader[Sample]):
    """Continues in mid-epoch. Lightning saves and restores the state of a loader that has one."""

    _served = 0
    _skip = 0

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self._served, self._skip = self._skip, 0
        for batch in islice(super().__iter__(), self._served, None):
            self._served += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"served": self._served % len(self)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._skip = state["served"]
