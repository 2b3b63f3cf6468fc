"""Bounds on an Adam update in plain PyTorch: their definition, and the back end where no other can run.

Each element's new weight and moments are computed again, each with the most that round-off can move it. A value's
rank is its place among all bfloat16 numbers: doubling a value adds 128, whatever its size, so a wrong element shows
among far larger ones. Ranks keep their order, so the ranks in a chunk add up to a sum between those of their bounds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Ranks have 16 bits, so a chunk's sum fits into 32.
CHUNK = 1 << 15
# Beside the bounds: units in the last place for each element, and ranks for each chunk.
MARGIN, ALLOWANCE = 3, 2
ROUND_OFF = 2.0**-24
# Below the first, products lose bits. The second is about its root. Beyond the third, something may have overflowed.
TINY, TINY_ROOT, HUGE = 2.0**-125, 2.0**-62, 2.0**100
ANY_RANK = 1 << 15
# The weight, both moments, and AMSGrad's largest second moment.
PARTS = 4
# Bounds the scratch memory.
_PIECE = 4 * CHUNK


class Settings(NamedTuple):
    """Of one parameter group.

    Attributes:
        decay, penalty: Weight decay as AdamW applies it, and as Adam adds it to the gradient.
        sign: -1 to maximise.
        scale, overflow: What a loss scaler leaves to a fused update: a divisor, and whether to skip.
        single: 1 if the optimizer may round its betas to single precision, and so their complements by much more.
        flushed: What a result loses if the processor flushes subnormal numbers to zero, or else 0.
    """

    lr: float | Tensor
    beta1: float | Tensor
    beta2: float | Tensor
    eps: float
    decay: float
    penalty: float
    sign: float
    scale: float | Tensor
    overflow: float | Tensor
    single: float
    flushed: float


def predict(parts: Sequence[Tensor], gradient: Tensor, step: Tensor, settings: Settings) -> Tensor:
    """The least and the greatest sum of ranks, by chunk and part. State that does not exist yet has no elements."""
    device = gradient.device
    numbers = (step if step.numel() else 0, *settings)
    done, lr, beta1, beta2, eps, decay, penalty, sign, scale, overflow, single, flushed = (
        torch.as_tensor(number, dtype=torch.float64).detach().to(device).reshape(()) for number in numbers
    )
    count = done + 1
    power1, power2 = beta1**count, beta2**count
    rate, correction = lr / (1 - power1), (1 - power2).rsqrt()
    share = 12 + single * ((count * power1 + 4) / (1 - power1) + (count * power2 + 4) / (2 - 2 * power2))
    share = torch.where(overflow == 0, share * ROUND_OFF, torch.nan)
    flat = [tensor.detach().reshape(-1) for tensor in (*parts, gradient)]
    found = []
    for start in range(0, gradient.numel(), _PIECE):
        pieces = [tensor[start : start + _PIECE].float() for tensor in flat]
        weight, first, second, largest, grad = (one if len(one) else torch.zeros_like(pieces[0]) for one in pieces)
        grad = grad * (sign / scale)
        size, grad = grad.abs() + penalty * weight.abs(), grad + penalty * weight
        first_error = ROUND_OFF * (6 * first.abs() + (10 * (1 - beta1) + single) * size) + flushed
        second_error = ROUND_OFF * (6 * second.abs() + (16 * (1 - beta2) + single) * (size * size)) + flushed
        underflow = (first.abs() + size).clamp(max=TINY) + flushed
        first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * (grad * grad)
        largest = largest.maximum(second)
        root = largest.sqrt()
        inverse = 1 / (root * correction + eps)
        change = rate * first * inverse
        root_error = second_error / (root + TINY_ROOT) + TINY_ROOT
        weight_error = 6 * ROUND_OFF * (1 + (lr * decay).abs()) * weight.abs() + flushed
        weight_error += change.abs() * (share + 2 * correction * root_error * inverse)
        weight_error += (rate.abs() * first_error + (1 + rate.abs()) * underflow) * inverse
        values = torch.stack([(1 - lr * decay) * weight - change, first, second, largest])
        errors = torch.stack([weight_error, first_error, second_error, second_error])
        is_known = weight_error + first_error + second_error < HUGE
        low = torch.where(is_known, _ranks(values - errors, -MARGIN), -ANY_RANK)
        high = torch.where(is_known, _ranks(values + errors, MARGIN), ANY_RANK)
        found.append(torch.stack([_chunk_sums(low).T, _chunk_sums(high).T], 2))
    return torch.cat(found)


def compare(parts: Sequence[Tensor], bounds: Tensor) -> Tensor:
    """Whether each part is out of its bounds."""
    wrong = torch.zeros(PARTS, dtype=torch.int32, device=bounds.device)
    for number, part in enumerate(parts):
        if part.numel():
            pieces = part.detach().reshape(1, -1).split(_PIECE, 1)
            sums = torch.cat([_chunk_sums(_ranks(piece.float(), 0))[0] for piece in pieces])
            low, high = bounds[:, number].T
            wrong[number] = ((sums < low - ALLOWANCE) | (sums > high + ALLOWANCE)).any()
    return wrong


def _ranks(values: Tensor, margin: int) -> Tensor:
    bits = values.view(torch.int32)
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)) + (0x8000 + margin)) >> 16


def _chunk_sums(ranks: Tensor) -> Tensor:
    return torch.stack([chunk.sum(1, dtype=torch.int32) for chunk in ranks.split(CHUNK, 1)], 1)
