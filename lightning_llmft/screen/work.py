"""Pieces of a transformer's training step, on random numbers. None of them waits for the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from lightning_llmft.screen.formats import Format

_EXPERTS = 4


class Sizes(NamedTuple):
    rows: int
    length: int
    width: int
    heads: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


def sizes_for(device: torch.device) -> Sizes:
    """A GPU gets 65,536 elements of a result for each multiprocessor: two of the largest tiles of a product."""
    if device.type != "cuda":
        return Sizes(rows=1, length=32, width=32, heads=2)
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return Sizes(rows=-(-multiprocessors // 8), length=512, width=1024, heads=8)


class Inputs:
    """Like devices draw the same numbers from the same seed."""

    def __init__(self, device: torch.device, format: Format, sizes: Sizes, seed: int) -> None:
        self.device, self.format, self.sizes = device, format, sizes
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, deviation: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, device=self.device, dtype=dtype or self.format.dtype)
        return empty.normal_(0.0, deviation, generator=self._generator)

    def integers(self, least: int, most: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(least, most + 1, shape, device=self.device, dtype=dtype, generator=self._generator)

    def weight(self, *shape: int) -> Tensor:
        return self.normal(*shape, deviation=shape[-1] ** -0.5).requires_grad_()

    def activations(self) -> Tensor:
        return self.normal(self.sizes.tokens, self.sizes.width).requires_grad_()


def _learn_to_predict(inputs: Inputs, hidden: Tensor) -> None:
    """The sum keeps gradients within the range of fp16, as loss scaling would."""
    tokens, width = hidden.shape
    scores = F.linear(hidden, inputs.weight(2 * width, width)).log_softmax(-1)
    F.nll_loss(scores.float(), inputs.integers(0, 2 * width - 1, tokens), reduction="sum").backward()


def feed_forward(inputs: Inputs) -> None:
    """With a norm, and an update by AdamW."""
    hidden, width = inputs.activations(), inputs.sizes.width
    gate, up, down = inputs.weight(2 * width, width), inputs.weight(2 * width, width), inputs.weight(width, 2 * width)
    normed = F.rms_norm(hidden, (width,), inputs.normal(width).requires_grad_(), eps=1e-5)
    _learn_to_predict(inputs, hidden + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down))
    _update(inputs, [gate, up, down])


@torch.no_grad()
def _update(inputs: Inputs, weights: list[Tensor]) -> None:
    # As one flat tensor, which a GPU spreads over more of itself.
    flat = torch.cat([one.flatten() for one in weights])
    gradient = torch.cat([one.grad.flatten() for one in weights if one.grad is not None])
    mean, square = inputs.normal(len(flat)), inputs.normal(len(flat)).square()
    adamw(
        [flat],
        [gradient],
        [mean],
        [square],
        [],
        [torch.tensor(100.0)],
        foreach=False,
        amsgrad=False,
        beta1=0.9,
        beta2=0.95,
        lr=0.01,
        weight_decay=0.1,
        eps=1e-3,
        maximize=False,
    )


def attention(inputs: Inputs) -> None:
    hidden, (rows, length, width, heads) = inputs.activations(), inputs.sizes
    normed = F.layer_norm(hidden, (width,), inputs.normal(width).requires_grad_(), inputs.weight(width))
    query, key, value = (
        F.linear(normed, inputs.weight(width, width)).view(rows, length, heads, -1).transpose(1, 2) for _ in range(3)
    )
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    _learn_to_predict(inputs, hidden + mixed.transpose(1, 2).reshape_as(hidden))


def bare_attention(inputs: Inputs) -> None:
    """A layer has only two attention operators among dozens, which would leave them the least tested."""
    rows, length, width, heads = inputs.sizes
    shape = (rows, heads, length, width // heads)
    for is_causal in (True, False) * 4:
        operands = [inputs.normal(*shape).requires_grad_() for _ in range(3)]
        output = F.scaled_dot_product_attention(operands[0], operands[1], operands[2], is_causal=is_causal)
        torch.autograd.grad(output, operands, inputs.normal(*shape))


def experts(inputs: Inputs) -> None:
    """Each expert chooses half of the tokens, so no shape depends on the data."""
    tokens, width = inputs.sizes.tokens, inputs.sizes.width
    hidden = F.embedding(inputs.integers(0, tokens - 1, tokens), inputs.activations())
    scores = F.linear(hidden, inputs.weight(_EXPERTS, width)).softmax(-1).T
    chosen = scores.detach().argsort(dim=-1, descending=True, stable=True)[:, : tokens // 2]
    routed = hidden.index_select(0, chosen.flatten()).view(_EXPERTS, -1, width)
    inner = F.gelu(routed @ inputs.weight(_EXPERTS, width, width))
    outputs = inner @ inputs.weight(_EXPERTS, width, width) * scores.gather(1, chosen).unsqueeze(-1)
    _learn_to_predict(inputs, hidden.index_add(0, chosen.flatten(), outputs.flatten(0, 1)))


def linear(inputs: Inputs) -> None:
    """The three products of a linear layer, for the formats that serve only those."""
    format, tokens, width = inputs.format, inputs.sizes.tokens, inputs.sizes.width

    def quantised(*shape: int) -> Tensor:
        return inputs.normal(*shape, deviation=32.0, dtype=torch.float32).clamp(-127, 127).to(format.dtype)

    hidden, weight, gradient = quantised(tokens, width), quantised(2 * width, width), quantised(tokens, 2 * width)
    format.product(hidden, weight)
    format.product(gradient, weight.T.contiguous())
    format.product(gradient.T.contiguous(), hidden.T.contiguous())
