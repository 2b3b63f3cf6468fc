"""The state and the loss scale of a run. DeepSpeed keeps both in places of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_llmft.integrations import deepspeed
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.parallelism import Parallelism


def training_state(
    model: nn.Module, optimizers: Callable[[], Sequence[Optimizer]], parallelism: Parallelism
) -> TrainingState:
    if parallelism.deepspeed:
        return deepspeed.DeepSpeedState(model, parallelism.deepspeed)
    return TrainingState(model, optimizers, wrapper_swaps_parameters=bool(parallelism.fsdp1 or parallelism.fsdp2))


def loss_scale(scaler: Any, parallelism: Parallelism) -> Tensor | None:
    if (engine := parallelism.deepspeed) and engine.fp16_enabled():
        return deepspeed.loss_scale(engine)
    scale = getattr(scaler, "_scale", None)
    return None if scale is None else scale.reshape(())
