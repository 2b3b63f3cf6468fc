"""Stand-ins for a healthy GPU, whose sums come out in another order in every execution."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_llmft.pytorch.bits import words
from lightning_llmft.pytorch.operators import Layer, Operator


def _own_generators(seed: int) -> Callable[[], random.Random]:
    """A new one for each call, so that no rewind finds a state to put back."""
    calls = itertools.count()
    return lambda: random.Random(f"{seed}/{next(calls)}")


def _change_last_bits(tensor: Tensor, share: float, draw: random.Random) -> None:
    """Of at least one element. A sum of nothing has no round-off, so zeros stay."""
    places = tensor.nonzero()
    chosen = places[draw.sample(range(len(places)), math.ceil(share * len(places)))]
    words(tensor)[chosen.unbind(1)] ^= 1


def in_attention(share_of_passes: float, seed: int) -> Layer:
    """The last bit of 1 in 10,000 elements of the query's gradient."""
    generator, is_noisy = _own_generators(seed), True

    def layer(operator: Operator, args: Any, kwargs: Any, execute: Callable[[], Any]) -> Any:
        nonlocal is_noisy
        output = execute()
        if operator.name == "nll_loss_backward":  # a backward pass begins
            is_noisy = generator().random() < share_of_passes
        elif is_noisy and operator.family == "attention" and operator.name.endswith("backward"):
            _change_last_bits(output[0], 1e-4, generator())
        return output

    return layer


def in_experts(seed: int) -> Layer:
    """The last bit of one in ten sums, where the forward pass adds up the experts' outputs."""
    generator = _own_generators(seed)

    def layer(operator: Operator, args: Any, kwargs: Any, execute: Callable[[], Any]) -> Any:
        output = execute()
        if operator.name == "index_add" and torch._C._current_graph_task_id() == -1:
            _change_last_bits(output, 0.1, generator())
        return output

    return layer


@torch.no_grad()
def tie_routers(model: nn.Module) -> None:
    """Keeps the experts' scores so close that round-off in one layer reroutes tokens in the next."""
    for name, weight in model.named_parameters():
        if name.endswith(".gate.weight"):
            weight.copy_(weight[0] + 0.02 * weight).requires_grad_(False)


NOISES: dict[str, Callable[[int], Layer]] = {
    "all passes": functools.partial(in_attention, 1.0),
    "one pass of ten": functools.partial(in_attention, 0.1),
    "router": in_experts,
}
