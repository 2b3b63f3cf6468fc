"""A LightningModule around a plain model, optimizer and loss."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_llmft.campaign.imports import build, resolve
from lightning_llmft.campaign.plan import METRIC, Spec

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
