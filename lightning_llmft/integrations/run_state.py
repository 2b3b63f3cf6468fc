"""The state and the loss scale of a run. DeepSpeed keeps both in places of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_llmft.measure.index import Slot, TrainingState
from lightning_llmft.pytorch.parallelism import Parallelism


class _DeepSpeedState(TrainingState):
    def __init__(self, model: nn.Module, engine: Any) -> None:
        inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
        super().__init__(model, lambda: [inner], wrapper_swaps_parameters=True)
        self._inner = inner
        # Stage 3 lends the optimizer its master weights for the update alone.
        masters = getattr(engine.optimizer, "fp32_partitioned_groups_flat", None)
        self._master_group = {"params": masters} if masters else None

    def parameter_groups(self) -> list[dict[str, Any]]:
        if self._master_group is None:
            return super().parameter_groups()
        self._master_group["lr"] = max(group["lr"] for group in self._inner.param_groups)
        return [self._master_group]

    def model_slots(self) -> dict[str, Slot]:
        # Under stage 3 a parameter is empty or whole by turns. Its partition stays.
        return {
            name: Slot(slot.kind, part, vars(slot.tensor), "ds_tensor")
            if (part := getattr(slot.tensor, "ds_tensor", None)) is not None
            else slot
            for name, slot in super().model_slots().items()
        }


def training_state(
    model: nn.Module, optimizers: Callable[[], Sequence[Optimizer]], parallelism: Parallelism
) -> TrainingState:
    if parallelism.deepspeed:
        return _DeepSpeedState(model, parallelism.deepspeed)
    return TrainingState(model, optimizers, wrapper_swaps_parameters=bool(parallelism.fsdp1 or parallelism.fsdp2))


def loss_scale(scaler: Any, parallelism: Parallelism) -> Tensor | None:
    if (engine := parallelism.deepspeed) and engine.fp16_enabled():
        return torch.tensor(float(getattr(engine.optimizer, "loss_scale", None) or engine.optimizer.cur_scale))
    scale = getattr(scaler, "_scale", None)
    return None if scale is None else scale.reshape(())
