"""Work whose right answer is known another way. It shows a fault that repeats exactly, which no repeat can."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_llmft.pytorch.operators import Operator, intercept
from lightning_llmft.screen.findings import Finding, WrongCall, shape_of
from lightning_llmft.screen.formats import Format
from lightning_llmft.screen.work import Inputs
from lightning_llmft.text import counted

# That many products of integers up to 10 and 3 add up to at most 240, in any order. Even bf16 holds that exactly.
_TERMS, _LARGEST, _LARGEST_FACTOR = 8, 10, 3
# The round-off of a sum grows with its length, so short ones show smaller errors.
_LONGEST = 64
# The allowance, in units in the last place, and at least as a share: fp32 attention may use TF32 inside.
_PLACES, _SMALLEST_SHARE = 16, 1e-2

Call = tuple[Operator, Sequence[Any], Mapping[str, Any]]


class Claim(NamedTuple):
    """That ``found`` is within ``allowed`` of ``expected``.

    If one operator gave ``found``, ``call`` is that, and ``exact`` works its result out on the host.
    """

    name: str
    found: Tensor
    expected: Tensor
    allowed: Tensor | float = 0.0
    call: Call | None = None
    exact: Callable[[], np.ndarray] | None = None


def first_broken(claims: Sequence[Claim], format: Format) -> Finding | None:
    if not claims:
        return None
    # A NaN is within nothing.
    within = [(one.found.float() - one.expected.float()).abs() <= one.allowed for one in claims]
    for claim, count in zip(claims, torch.stack([(~one).sum() for one in within]).tolist(), strict=True):
        if count:
            text = f"{claim.name} ({format.name}, {shape_of(claim.found)}) was wrong in {counted(count, 'element')}"
            call = claim.call and WrongCall(*claim.call, claim.found, claim.expected, exact=claim.exact)
            return Finding("identity", text, call)
    return None


@contextmanager
def _calls() -> Iterator[list[Call]]:
    calls: list[Call] = []

    def layer(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], execute: Any) -> Any:
        calls.append((operator, args, kwargs))
        return execute()

    stop = intercept(layer)
    try:
        yield calls
    finally:
        stop()


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().float().numpy()


def exact_product(inputs: Inputs) -> list[Claim]:
    """Each row of the weight has a few small integers, so integer arithmetic gives the answer without a product."""
    format, tokens, width = inputs.format, inputs.sizes.tokens, inputs.sizes.width
    hidden = inputs.integers(-_LARGEST, _LARGEST, tokens, width, dtype=torch.int16)
    factors = inputs.integers(-_LARGEST_FACTOR, _LARGEST_FACTOR, width, _TERMS, dtype=torch.int16)
    places = _TERMS * inputs.integers(0, width // _TERMS - 1, width, _TERMS) + torch.arange(
        _TERMS, device=inputs.device
    )
    weight = hidden.new_zeros(width, width).scatter_(1, places, factors)
    left, right = hidden.float().to(format.dtype), weight.float().to(format.dtype)
    with _calls() as calls:
        found = format.product(left, right)
    expected = (hidden[:, places] * factors).sum(-1, dtype=torch.int16)
    claim = Claim("a product of small integers", found, expected, call=calls[-1])
    return [claim._replace(exact=lambda: _array(left) @ _array(right).T)]


def exact_sums(inputs: Inputs) -> list[Claim]:
    dtype, tokens, width = inputs.format.dtype, inputs.sizes.tokens, inputs.sizes.width
    terms = inputs.integers(-_LARGEST, _LARGEST, _TERMS, tokens // 2, width, dtype=torch.int16)
    values, expected = terms.to(dtype), terms.sum(0, dtype=torch.int16)
    places = torch.arange(tokens // 2, device=inputs.device).repeat(_TERMS)
    with _calls() as calls:
        reduced = values.sum(0)
        scattered = torch.zeros_like(reduced).index_add(0, places, values.flatten(0, 1))
    return [
        Claim("a sum of small integers", reduced, expected, call=calls[0], exact=lambda: _array(values).sum(0)),
        Claim("a scatter of small integers", scattered, expected, call=calls[-1], exact=lambda: _array(values).sum(0)),
    ]


def _equal_sums(name: str, left: Tensor, right: Tensor | None, over: tuple[int, ...], dtype: torch.dtype) -> Claim:
    """The terms have random signs, so their round-offs add up as a root of squares does."""
    left, share = left.detach().float(), max(_PLACES * torch.finfo(dtype).eps, _SMALLEST_SHARE)
    found, squares = left.sum(over), left.square().sum(over)
    expected = torch.zeros_like(found) if right is None else right.detach().float().sum(over)
    return Claim(name, found, expected, share * torch.maximum(squares, squares.mean()).sqrt())


def attention_sums(inputs: Inputs) -> list[Claim]:
    """All follow from the weights of each query adding up to one, and from attention being linear in its values."""
    sizes, dtype = inputs.sizes, inputs.format.dtype
    length = min(sizes.length, _LONGEST)
    shape = (sizes.tokens // length, sizes.heads, length, sizes.width // sizes.heads)
    query, key, value = (inputs.normal(*shape).requires_grad_() for _ in range(3))
    output, by_output = F.scaled_dot_product_attention(query, key, value), inputs.normal(*shape)
    by_query, by_key, by_value = torch.autograd.grad(output, (query, key, value), by_output)
    with torch.no_grad():
        return [
            _equal_sums("attention's identity sum(dO) = sum(dV)", by_output, by_value, (2,), dtype),
            _equal_sums("attention's identity sum(dK) = 0", by_key, None, (2,), dtype),
            _equal_sums("attention's identity <Q,dQ> = <K,dK>", query * by_query, key * by_key, (2, 3), dtype),
            _equal_sums("attention's identity <O,dO> = <V,dV>", output * by_output, value * by_value, (2,), dtype),
        ]


def norm_sums(inputs: Inputs) -> list[Claim]:
    """A norm takes the mean out of a row, and so out of its gradient."""
    dtype, length = inputs.format.dtype, min(inputs.sizes.width, _LONGEST)
    hidden = inputs.activations().view(-1, length)
    normed = F.layer_norm(hidden, (length,))
    (gradient,) = torch.autograd.grad(normed, hidden, inputs.normal(*hidden.shape))
    return [
        _equal_sums("a norm's identity sum(y) = 0", normed, None, (1,), dtype),
        _equal_sums("a norm's identity sum(dx) = 0", gradient, None, (1,), dtype),
    ]
