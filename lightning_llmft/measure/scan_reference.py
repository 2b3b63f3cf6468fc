"""The scan in plain PyTorch: the definition of its results, and the back end where no other can run.

A tensor's bytes, in logical order, are cut into blocks of 1,024 words of 32 bits. The checksum is the sum, modulo
2⁶⁴, of each word times an odd key of its place in the block, times an odd key of the block, plus a multiple of the
length. A change to one word always shows, and so does a swap within a block. Other damage escapes about once in 2³².
"""

import enum
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lightning_llmft.pytorch.bits import raw_bytes

Number = TypeVar("Number", int, Tensor)

BLOCK_BYTES = 4096
BLOCK_WORDS = BLOCK_BYTES // 4
MULTIPLIERS = (0x1E3779B97F4A7C15, 0x2545F4914F6CDD1D, 0x3F58476D1CE4E5B9)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
MEASURABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8S)
# Bounds the scratch memory, to about 32 bytes for each.
_PIECE_ELEMENTS = 1 << 18


class Wanted(enum.IntFlag):
    CHECKSUMS = 1
    PEAKS = 2
    MOMENTS = 4


def key(number: Number) -> Number:
    """Pseudo-random in its low 64 bits."""
    mixed = (number + 1) * MULTIPLIERS[0]
    for multiplier in MULTIPLIERS[1:]:
        mixed = ((mixed >> 32 & 0xFFFFFFFF) ^ mixed) * multiplier
    return mixed


def signed(number: int) -> int:
    """The low 64 bits, as int64 holds them."""
    return (number + 2**63) % 2**64 - 2**63


LENGTH_KEY = signed(key(0) | 1)


def scan(tensor: Tensor, partner: Tensor | None, wanted: Wanted) -> Tensor:
    """The checksum, then the bits of the sum, the sum of squares, the peak and the dot product.

    The tensor is strided and has its memory. So does the partner, which has its shape and device.
    """
    # Apple's GPUs have no double precision.
    device = torch.device("cpu") if tensor.is_mps else tensor.device
    length = signed(tensor.nbytes * LENGTH_KEY) if Wanted.CHECKSUMS in wanted else 0
    checksum = torch.full((1,), length, dtype=torch.int64, device=device)
    total, squares, peak, dot = numbers = torch.zeros(4, dtype=torch.float64, device=device)
    start = 0
    for piece, *others in _pieces([_as_stored(one) for one in (tensor, partner) if one is not None]):
        piece = piece.to(device)
        if Wanted.CHECKSUMS in wanted:
            checksum += _keyed_sum(raw_bytes(piece), start)
            start += piece.nbytes
        if tensor.dtype not in MEASURABLE or wanted == Wanted.CHECKSUMS:
            continue
        values = piece.double().contiguous()
        if Wanted.PEAKS in wanted:
            peak.copy_(peak.maximum(values.abs().max()))
        if Wanted.MOMENTS in wanted:
            total += _sum(values)
            squares += _sum(values * values)
            for other in others:
                dot += _sum(values * other.to(device).double())
    return torch.cat([checksum, numbers.view(torch.int64)])


def _as_stored(tensor: Tensor) -> Tensor:
    """The imaginary part of a conjugate is negated only when it is read. No back end does that."""
    return torch._neg_view(tensor.detach()) if tensor.is_neg() else tensor.detach()


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Small views of tensors of one shape, in logical order."""
    if (count := tensors[0].numel()) > _PIECE_ELEMENTS:
        rows = _PIECE_ELEMENTS * len(tensors[0]) // count
        for parts in zip(*(tensor.split(rows) if rows else tensor.unbind() for tensor in tensors), strict=True):
            yield from _pieces(parts)
    elif count:
        yield tensors


def _keyed_sum(data: Tensor, start: int) -> Tensor:
    """What these bytes, from position ``start`` on, add to the checksum."""
    first, before = divmod(start, BLOCK_BYTES)
    padded = torch.cat([data.new_zeros(before), data, data.new_zeros(-(start + len(data)) % BLOCK_BYTES)])
    words = padded.view(torch.uint32).view(-1, BLOCK_WORDS).long()
    words *= key(torch.arange(BLOCK_WORDS, device=data.device)) >> 32 & 0xFFFFFFFF | 1
    blocks = torch.arange(first, first + len(words), device=data.device)
    return (words.sum(1) * (key(BLOCK_WORDS + blocks) | 1)).sum()


def _sum(values: Tensor) -> Tensor:
    """By short rows, since PyTorch splits a long one among its threads, and the order would depend on those."""
    flat = values.reshape(-1)
    whole = len(flat) - len(flat) % BLOCK_WORDS
    return flat[:whole].view(-1, BLOCK_WORDS).sum(1).sum() + flat[whole:].sum()
