"""Pads token sequences into batches, in an order that repeats and resumes."""

import os
import signal
import threading
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_llmft.errors import LLMFTWarning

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


def outlast_sigterm(_: int) -> None:
    """For a loader's workers. A node's shutdown signals them too, and one that dies takes the last step with it."""

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_only_the_parent, daemon=True).start()


class ResumableLoader(StatefulDataLoader[Sample]):
    """Continues in mid-epoch. Lightning saves and restores the state of a loader that has one.

    torchdata's own state knows no epoch, and fits only the same number of workers.
    """

    trainer: Trainer | None = None
    _epoch = 0
    _served = 0
    _restored: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Batch]:
        if self.trainer and isinstance(self.sampler, DistributedSampler):
            # The epoch that Lightning hands to samplers is one too high after some resumes.
            self._epoch = self.trainer.current_epoch
            self.sampler.set_epoch(self._epoch)
        state, self._restored = self._restored or {}, None
        self._served = passed_over = state["served"] if state.get("epoch") == self._epoch else 0
        if 0 < self._served < len(self):
            if state.get("layout") == self._layout():
                super().load_state_dict(state["position"])
                passed_over = 0
            elif state.get("layout", self._layout())[:2] != self._layout()[:2]:
                message = "The number of ranks or the batch size has changed, so this epoch repeats or skips samples."
                warnings.warn(message, LLMFTWarning, stacklevel=2)
        for batch in islice(super().__iter__(), passed_over, None):
            self._served += 1
            yield batch

    def _layout(self) -> list[int | None]:
        return [getattr(self.sampler, "num_replicas", 1), self.batch_size, self.num_workers]

    def state_dict(self) -> dict[str, Any]:
        position = {"layout": self._layout(), "position": super().state_dict()} if self._served else {}
        return self._restored or {"epoch": self._epoch, "served": self._served, **position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict
