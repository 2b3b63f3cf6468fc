"""Which optimizers are known to compute what PyTorch's own do."""

import inspect
import os
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.pytorch.shards import are_plain, is_distributed, local

# Their steps read nothing but weights, gradients, settings and state, and treat each weight by itself.
_ELEMENTWISE = ("Adam", "SGD", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_BY_MATRIX = ("Adafactor", "Muon")
_PYTORCH = torch.__path__[0] + os.sep
_NAMES = {
    inspect.unwrap(getattr(torch.optim, name).step): name
    for name in (*_ELEMENTWISE, *_BY_MATRIX)
    if hasattr(torch.optim, name)  # Muon came with PyTorch 2.9
}


def algorithm_of(optimizer: Optimizer) -> str | None:
    """``Adam`` for AdamW too. None unless its class has the step of one of PyTorch's, and adds nothing to it."""
    kind: Any = type(optimizer)
    name = _NAMES.get(inspect.unwrap(kind.step))
    # torch.compile wraps this method anew for each class.
    if name is None or len({inspect.unwrap(one._init_group) for one in (kind, getattr(torch.optim, name))}) > 1:
        return None
    # A decorator that copies its function's attributes would pass for PyTorch's own.
    step: Any = kind.step
    while step is not None and is_pytorchs(step):
        step = getattr(step, "__wrapped__", None)
    return name if step is None and not optimizer.defaults.get("differentiable") else None


def is_pytorchs(function: Any) -> bool:
    return inspect.isfunction(function) and function.__code__.co_filename.startswith(_PYTORCH)


def is_local(weight: Tensor, algorithm: str) -> bool:
    """Whether this rank's part of a weight is updated from its own part of the gradient and the state alone."""
    gradient = weight if weight.grad is None else weight.grad
    if is_distributed(weight):
        placements = getattr(weight, "placements", None), getattr(gradient, "placements", None)
        if algorithm not in _ELEMENTWISE or placements[0] != placements[1]:
            return False
    return are_plain([local(weight), local(gradient)]) and gradient.layout == weight.layout == torch.strided


def repeats(weight: Tensor, group: dict[str, Any], algorithm: str) -> bool:
    """On a CPU, PyTorch 2.13's fused SGD reads past the end of a momentum buffer of 16 bits."""
    return not (algorithm == "SGD" and group.get("fused") and weight.is_cpu and weight.itemsize == 2)


def held_twice(index: TensorIndex) -> set[int]:
    """The ids of weights that get more than one update in a step."""
    holders = Counter(weight for _, weights in index.group_layout for weight in weights)
    return {weight for weight, count in holders.items() if count > 1}
