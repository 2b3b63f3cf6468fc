"""FSDP2 for a Hugging Face model, and the way back to whole weights."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, fully_shard

from lightning_llmft.errors import ConfigurationError


def shard(model: Any, mesh: Any) -> None:
    """Each decoder layer is a unit, and the rest of the model is one."""
    if isinstance(model, FSDPModule):
        return
    if mesh["tensor_parallel"].size() > 1:
        raise ConfigurationError(
            "CausalLM shards with FSDP2 alone. Pass ModelParallelStrategy(tensor_parallel_size=1)."
        )
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    for unit in (*layers, model):
        fully_shard(unit, mesh=mesh["data_parallel"])


def whole_weights(module: nn.Module) -> dict[str, Tensor]:
    """A collective. Only rank 0 gets them, in host memory."""
    return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))  # type: ignore[return-value]
