"""The check of a product that activation checkpointing does not run again: its rows must have the right sums."""

import torch
from torch import Tensor, nn

from lightning_llmft.pytorch.products import is_transposed
from lightning_llmft.pytorch.shards import are_plain


def is_plain_product(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or is_transposed(module)


def row_sum_errors(module: nn.Module, inputs: object, output: Tensor) -> list[Tensor]:
    """By how much each row's sum is off, and each row's norm. Empty where the output need not be the product."""
    # The module's own tables, since a weight that is computed on access would be computed once more.
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return []
    if weight is None or not isinstance(inputs, Tensor) or not are_plain([inputs, weight, output]):
        return []
    if inputs.is_nested or inputs.layout != torch.strided or weight.layout != torch.strided:
        return []
    with torch.no_grad(), torch._C._DisableAutocast():
        dtype = inputs.dtype
        sums = weight.sum(0 if isinstance(module, nn.Linear) else 1)
        errors = torch.mv(inputs.reshape(-1, len(sums)), sums.to(dtype))
        errors = output.sum(-1, dtype=dtype if dtype == torch.float64 else torch.float32).view(-1).sub_(errors)
        if bias is not None:
            errors -= bias.sum()
        return [errors, torch.linalg.vector_norm(output, dim=-1)]
