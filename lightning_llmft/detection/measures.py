"""Single numbers of tensors, left on the device."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.pytorch.bits import real_values
from lightning_llmft.pytorch.shards import is_allocated, local

# BLAS counts elements in 32 bits.
_LONGEST_DOT = 2**30


def is_measurable(values: Tensor) -> bool:
    return values.is_floating_point() and values.element_size() > 1 and values.numel() > 0


def measurable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    values = {name: real_values(tensor) for name, tensor in tensors.items()}
    return {name: value for name, value in values.items() if is_measurable(value)}


def extremes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Two numbers a tensor, whose larger magnitude is the tensor's."""
    if len(tensors) > 1 and tensors[0].is_cuda:
        return [value for largest in torch._foreach_norm(list(tensors), math.inf) for value in (largest, largest)]
    # On CPUs the infinity norm takes ten times as long.
    return [value for tensor in tensors for value in torch.aminmax(tensor)]


def largest(pairs: Sequence[float] | np.ndarray) -> np.ndarray:
    """From what ``extremes`` gave, once it is on the host."""
    return np.abs(np.array(pairs, dtype=np.float64)).reshape(-1, 2).max(axis=1)


def slope(weight: Tensor, gradient: Tensor) -> Tensor:
    """⟨gradient, weight⟩, or 0 where sharding has freed the weight already."""
    gradient, weight = local(gradient).detach(), local(weight).detach()
    if weight.shape != gradient.shape or not is_allocated(weight):
        return torch.zeros((), device=gradient.device)
    if gradient.layout != torch.strided:
        sparse = gradient.to_sparse_coo().coalesce()
        gradient, weight = sparse.values(), weight.to_dense()[tuple(sparse.indices())]
    weight = weight if weight.dtype == gradient.dtype else weight.to(gradient.dtype)
    left, right = real_values(gradient).reshape(-1), real_values(weight).reshape(-1)
    if left.numel() <= _LONGEST_DOT:
        return torch.dot(left, right)
    return torch.stack(list(map(torch.dot, left.split(_LONGEST_DOT), right.split(_LONGEST_DOT)))).sum()


def gradient_measures(
    dense: Mapping[str, Tensor], pairs: Mapping[str, tuple[Tensor, Tensor]]
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Norms, extremes and slopes. ``pairs`` has the weight and gradient of those in ``dense`` that need all three."""
    # Half-precision norms would overflow.
    wide = any(dense[name].dtype == torch.float64 for name in pairs)
    # A GPU wants few launches. A CPU wants a tensor's readings together, while it is in the cache.
    on_host = all(tensor.is_cpu for tensor in dense.values())
    norms: list[Tensor] = []
    ends: list[Tensor] = []
    slopes: list[Tensor] = []
    for names in [[name] for name in dense] if on_host else [list(dense)]:
        ends += extremes([dense[name] for name in names])
        if whole := [name for name in names if name in pairs]:
            tensors = [dense[name] for name in whole]
            norms += torch._foreach_norm(tensors, 2, dtype=torch.float64 if wide else torch.float32)
            slopes += [slope(*pairs[name]) for name in whole]
    return norms, ends, slopes
