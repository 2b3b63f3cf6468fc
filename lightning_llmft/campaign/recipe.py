"""The parts that a campaign puts around a recipe: a module for a plain model, its first checkpoint, its batches."""

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_llmft.arguments import user_path
from lightning_llmft.campaign.plan import METRIC, Spec, build, resolve
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.text import listed

Measure = Callable[[nn.Module, Any], Tensor]


class PlainModel(LightningModule):
    def __init__(self, model: nn.Module, optimizer: Spec, loss: Spec, metric: str | None) -> None:
        super().__init__()
        self.model = model
        self._optimizer = optimizer
        self._loss = _measure(loss)
        self._metric = _measure({"class_path": metric, "init_args": {}}) if metric else self._loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._loss(self.model, batch)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log(METRIC, self._metric(self.model, batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build(self._optimizer, [weight for weight in self.parameters() if weight.requires_grad])


def _measure(spec: Spec) -> Measure:
    target = resolve(spec["class_path"])
    function, options = (build(spec), {}) if isinstance(target, type) else (target, spec["init_args"])
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    if next(iter(signature.parameters), "") == "model":
        return lambda model, batch: function(model, batch, **options)

    def compare(model: nn.Module, batch: Any) -> Tensor:
        *inputs, targets = batch
        return function(model(*inputs), targets, **options)

    return compare


class Start(Callback):
    """Loads the weights, and the optimizer's and schedulers' state if the file has them. Steps count from 0."""

    def __init__(self, path: str) -> None:
        self._path = user_path(path)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self._read()
        if "state_dict" in saved:
            pl_module.on_load_checkpoint(saved)
        weights = saved.get("state_dict", saved)
        model: torch.nn.Module = pl_module
        if isinstance(pl_module, PlainModel) and weights.keys().isdisjoint(pl_module.state_dict()):
            model = pl_module.model
        self._load_weights(model, weights)
        try:
            for optimizer, state in zip(trainer.optimizers, saved.get("optimizer_states", ()), strict=False):
                optimizer.load_state_dict(state)
            for config, state in zip(trainer.lr_scheduler_configs, saved.get("lr_schedulers", ()), strict=False):
                config.scheduler.load_state_dict(state)
        except (KeyError, ValueError) as error:
            raise ConfigurationError(f"`checkpoint`: {self._path} is from another optimizer: {error}") from error

    def _read(self) -> dict[str, Any]:
        try:
            if self._path.suffix == ".safetensors":
                from safetensors.torch import load_file

                return load_file(self._path)
            saved = torch.load(self._path, map_location="cpu", weights_only=True)
        except Exception:  # what a damaged file raises depends on where it is damaged
            saved = None
        if not isinstance(saved, dict):
            raise ConfigurationError(
                f"`checkpoint`: {self._path} is damaged, or holds objects that only unpickling could load. Give a "
                "Lightning checkpoint or a state dict that loads with weights_only=True, or a .safetensors file."
            )
        return saved

    def _load_weights(self, model: torch.nn.Module, weights: dict[str, Any]) -> None:
        try:
            missing, unexpected = model.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise ConfigurationError(f"`checkpoint`: {self._path} does not fit the model: {error}") from error
        # Safetensors keeps one name of each tied tensor.
        own = model.state_dict(keep_vars=True)
        loaded = {id(tensor) for name, tensor in own.items() if name in weights}
        missing = [name for name in missing if id(own[name]) not in loaded]
        if missing or unexpected:
            raise ConfigurationError(
                f"`checkpoint`: {self._path} does not fit the model. It lacks: {listed(missing) or 'nothing'}. "
                f"The model lacks: {listed(unexpected) or 'nothing'}."
            )


def seed_generators(key: str) -> None:
    seed = random.Random(key).getrandbits(32)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes a millisecond
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class Feed(Dataset[Any]):
    """Batches held in memory and served by position, so that a run can be forked anywhere.

    It serves the next batch whatever index is asked for, and seeds the global generators for it.
    """

    def __init__(self, batches: Sequence[RetainedBatch], epoch_length: int, seed: int, position: int = 0) -> None:
        self._batches = list(batches)
        self._epoch_length = epoch_length
        self._key = str(seed)
        self._other_seed: tuple[int, Callable[[], bool]] | None = None
        self.position = position  # batches served since step 0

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
