"""The fused scheme on a GPU: each program checks the tile that it has just computed, from its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_llmft.abft.tables import SMALLEST_NORM, Tables

ROWS, TILE, DEPTH = 16, 64, 64


@triton.jit
def checked_product(  # type: ignore[no-untyped-def]
    x, weight, bias, y, flips, signs, sums, norms, bias_sums, bias_norms, excesses,
    rows, count, depth, column_stride, depth_stride, accumulation, output, floor, smallest_norm,
    HAS_BIAS: tl.constexpr, HAS_FLIPS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, band = tl.program_id(0), tl.program_id(1)
    row = (band * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = (tile * TILE + tl.arange(0, TILE)).to(tl.int64)
    product = tl.zeros((ROWS, TILE), tl.float32)
    expected = tl.zeros((ROWS,), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        inputs = tl.load(x + row[:, None] * depth + k[None, :], (row[:, None] < rows) & (k[None, :] < depth), 0.0)
        at = weight + column[None, :] * column_stride + k[:, None] * depth_stride
        weights = tl.load(at, (column[None, :] < count) & (k[:, None] < depth), 0.0)
        product = tl.dot(inputs, weights, product, input_precision="ieee")
        # On other units than the product, from the inputs that it has loaded anyway.
        wide = inputs.to(tl.float32)
        expected += tl.sum(wide * tl.load(sums + tile.to(tl.int64) * depth + k, k < depth, 0.0)[None, :], 1)
        squares += tl.sum(wide * wide, 1)
    if HAS_BIAS:
        product += tl.load(bias + column, column < count, 0.0).to(tl.float32)[None, :]
    place = row[:, None] * count + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < count)
    result = product.to(y.dtype.element_ty)
    if HAS_FLIPS:
        words = result.to(flips.dtype.element_ty, bitcast=True) ^ tl.load(flips + place, inside, 0)
        result = words.to(y.dtype.element_ty, bitcast=True)
    tl.store(y + place, result, inside)

    stored = tl.where(inside, result.to(tl.float32), 0.0)
    found = tl.sum(stored * tl.load(signs + column, column < count, 0.0)[None, :], 1)
    expected += tl.load(bias_sums + tile)
    bias_norm = tl.load(bias_norms + tile)
    bound = tl.maximum(tl.sqrt(squares), smallest_norm) * tl.load(norms + tile) + bias_norm
    size = tl.sqrt(tl.sum(stored * stored, 1))
    allowed = accumulation * bound + output * (tl.where(size < bound, size, bound) + bias_norm) + floor
    ratio = tl.abs(found - expected) / allowed
    ratio = tl.where(ratio == ratio, ratio, float("inf"))
    can_judge = (row < rows) & (tl.abs(expected + allowed) < float("inf"))
    tl.store(excesses + band * tl.num_programs(0) + tile, tl.max(tl.where(can_judge, ratio, 0.0), 0))


def fused(
    x: Tensor, weight: Tensor, bias: Tensor | None, tables: Tables, flips: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The product of contiguous rows, and each program's largest excess. ``flips`` is XORed in before the check."""
    (rows, depth), count = x.shape, len(weight)
    grid = triton.cdiv(count, TILE), triton.cdiv(rows, ROWS)
    y, excesses = x.new_empty(rows, count), x.new_empty(grid[0] * grid[1], dtype=torch.float32)
    with torch.cuda.device(x.device.index if x.is_cuda else -1):
        checked_product[grid](
            x, weight, x if bias is None else bias.contiguous(), y, x if flips is None else flips,
            tables.signs, tables.sums, tables.norms, tables.bias_sums, tables.bias_norms, excesses,
            rows, count, depth, *weight.stride(), *tables.allowance, SMALLEST_NORM,
            bias is not None, flips is not None, ROWS, TILE, DEPTH,
        )  # fmt: skip
    return y, excesses
