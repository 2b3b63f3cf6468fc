"""Adds LoRA adapters to a model, and folds them into a copy of its weights."""

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_ADAPTER = "default"


def add_adapters(model: PreTrainedModel, rank: int) -> None:
    """Freezes the model and adapts every linear layer but the output head, in place."""
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        # GPT-2 stores its matrices transposed.
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    inject_adapter_in_model(config, model, _ADAPTER)


@torch.no_grad()
def merged_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The state dict of the plain architecture.

    peft's own merge edits the live weights, and unmerging does not give the same bits back.
    """
    weights = {
        key.replace(".base_layer.", "."): tensor for key, tensor in model.state_dict().items() if ".lora_" not in key
    }
    for name, module in model.named_modules():
        if isinstance(module, lora.Linear):
            base = weights[f"{name}.weight"]
            weights[f"{name}.weight"] = (base + module.get_delta_weight(_ADAPTER)).to(base.dtype)
    return weights
