"""The batches that a Lightning fit would see."""

import itertools
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_llmft.recovery.batches import RetainedBatch


class _Drawn(Exception):
    pass


class BatchDraw(Callback):
    """Ends a fit as it starts, with the batches that the recipe's loaders give.

    Attributes:
        epoch_length: Batches in an epoch, or ``None`` if the first one has no known end.
        held_out: The batches of each validation loader.
    """

    def __init__(self, count: int, held_out: int | None) -> None:
        self._count, self._held_out = count, held_out
        self.training: list[RetainedBatch] = []
        self.held_out: list[list[RetainedBatch]] = []
        self.epoch_length: int | None = None

    def run(self, trainer: Trainer, *arguments: Any, **options: Any) -> None:
        try:
            trainer.fit(*arguments, **options)
        except _Drawn:
            return

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop: Any = trainer.fit_loop
        if trainer.num_training_batches != float("inf"):
            self.epoch_length = int(trainer.num_training_batches)
        for epoch in itertools.count():
            loop.epoch_progress.current.processed = epoch
            for loader in loop._combined_loader.flattened:
                _set_sampler_epoch(loader, epoch)
            batches = _draw(loop._combined_loader, self._count - len(self.training))
            self.training += batches
            if not batches or len(self.training) == self._count:
                break
            self.epoch_length = self.epoch_length or len(batches)
        if (held_out := loop.epoch_loop.val_loop._combined_loader) is not None:
            self.held_out = [_draw(CombinedLoader(one, "sequential"), self._held_out) for one in held_out.flattened]
        raise _Drawn


def _draw(loader: CombinedLoader, most: int | None) -> list[RetainedBatch]:
    return [RetainedBatch(batch) for batch, *_ in itertools.islice(loader, most)]
