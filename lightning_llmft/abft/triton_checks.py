"""The global scheme on a GPU: one launch makes a matrix's tables, and one checks a product against them.

Both read their operands where they lie, in any layout, and round them as autocast does. So nothing is copied.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_llmft.abft.tables import (
    SMALLEST_NORM,
    WIDE_TILE,
    allowance,
    input_rounding,
    possible_splits,
    signs,
)

ROWS, STEP = 32, 128
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_zeros: dict[torch.device, list[Tensor]] = {}


@triton.jit
def _row_sums(rows, inside, stride, vector, start, end, TYPE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each row's dot product with ``vector`` and with itself, between two columns."""
    dots, squares = tl.zeros((ROWS, STEP), tl.float32), tl.zeros((ROWS, STEP), tl.float32)
    for first in range(start, end, STEP):
        at = (first + tl.arange(0, STEP)).to(tl.int64)
        values = tl.load(rows[:, None] + at[None, :] * stride, inside[:, None] & (at < end)[None, :], 0.0)
        wide = values.to(TYPE).to(tl.float32)
        dots += wide * tl.load(vector + at, at < end, 0.0)[None, :]
        squares += wide * wide
    return tl.sum(dots, 1), tl.sum(squares, 1)


@triton.jit
def largest_excess(found, expected, size, bound, bias_norm, accumulation, output, floor, judged):  # type: ignore[no-untyped-def]
    """As ``tables.ratios``."""
    allowed = accumulation * bound + output * (tl.where(size < bound, size, bound) + bias_norm) + floor
    ratio = tl.abs(found - expected) / allowed
    ratio = tl.where(ratio == ratio, ratio, float("inf"))
    return tl.max(tl.where(judged & (tl.abs(expected + allowed) < float("inf")), ratio, 0.0), 0)


@triton.jit
def tabulate(  # type: ignore[no-untyped-def]
    weight, bias, signs, table, count, depth, group_stride, column_stride, depth_stride,
    HAS_BIAS: tl.constexpr, TYPE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tile's row holds Wᵀ·s; each program's sum of squares and its largest column's; then b·s and ‖b‖."""
    parts, tile = tl.cdiv(depth, ROWS), tl.program_id(1)
    group, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    k = (part * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    start, end = tile * WIDTH, tl.minimum(tile * WIDTH + WIDTH, count)
    columns = weight + group * group_stride + k * depth_stride
    sums, squares = _row_sums(columns, k < depth, column_stride, signs, start, end, TYPE, ROWS, STEP)
    row = table + (group * tl.num_programs(1) + tile) * (depth + 2 * parts + 2)
    tl.store(row + k, sums, k < depth)
    tl.store(row + depth + part, tl.sum(squares, 0))
    tl.store(row + depth + parts + part, tl.max(squares, 0))
    if part == 0:
        at = start + tl.arange(0, WIDTH)
        terms = tl.zeros((WIDTH,), tl.float32)
        if HAS_BIAS:
            terms = tl.load(bias + at, at < end, 0.0).to(TYPE).to(tl.float32) * tl.load(signs + at, at < end, 0.0)
        tl.store(row + depth + 2 * parts, tl.sum(terms, 0))
        tl.store(row + depth + 2 * parts + 1, tl.sqrt(tl.sum(terms * terms, 0)))


# Or each alignment of these would be compiled apart.
@triton.jit(do_not_specialize=["ends", "worst", "rows", "bands"])
def check(  # type: ignore[no-untyped-def]
    x, y, ends, signs, table, worst, rows, count, depth, bands,
    x_group_stride, x_row_stride, x_stride, y_group_stride, y_row_stride, y_stride,
    accumulation, output, floor, shortening, smallest_norm,
    RAGGED: tl.constexpr, MAY_OVERFLOW: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs share their rows of ``x``, which the cache then serves."""
    tiles, parts = tl.cdiv(count, WIDTH), tl.cdiv(depth, ROWS)
    tile, band = tl.program_id(0) % tiles, tl.program_id(0) // tiles % bands
    group = (tl.program_id(0) // tiles // bands).to(tl.int64)
    top, bottom, start, end, matrix = 0, rows, 0, depth, group
    if RAGGED != "":
        before, after = tl.maximum(tl.load(ends + group - 1, group > 0, 0), 0), tl.load(ends + group)
        if RAGGED == "rows":
            top, bottom = before, tl.minimum(after, rows)
        else:
            start, end, matrix = before, tl.minimum(after, depth), 0
    sums = table + (matrix * tiles + tile).to(tl.int64) * (depth + 2 * parts + 2)

    squares, peaks = tl.zeros((STEP,), tl.float32), tl.zeros((STEP,), tl.float32)
    for first in range(start // ROWS, tl.cdiv(end, ROWS), STEP):
        part = first + tl.arange(0, STEP)
        squares += tl.load(sums + depth + part, part * ROWS < end, 0.0)
        peaks = tl.maximum(peaks, tl.load(sums + depth + parts + part, part * ROWS < end, 0.0))
    norm, reach = tl.sqrt(tl.sum(squares, 0)) + smallest_norm, tl.sqrt(tl.max(peaks, 0))
    bias_sum, bias_norm = tl.load(sums + depth + 2 * parts), tl.load(sums + depth + 2 * parts + 1)

    TYPE: tl.constexpr = y.dtype.element_ty
    left, right = tile * WIDTH, tl.minimum(tile * WIDTH + WIDTH, count)
    for first in range(top + band * ROWS, bottom, bands * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        inputs, outputs = (
            x + group * x_group_stride + row * x_row_stride,
            y + group * y_group_stride + row * y_row_stride,
        )
        judged = row < bottom
        expected, lengths = _row_sums(inputs, judged, x_stride, sums, start, end, TYPE, ROWS, STEP)
        found, sizes = _row_sums(outputs, judged, y_stride, signs, left, right, TYPE, ROWS, STEP)
        if MAY_OVERFLOW:
            judged &= sizes != float("inf")
        length = tl.sqrt(lengths) + smallest_norm
        excess = largest_excess(
            found, expected + bias_sum, tl.sqrt(sizes), length * norm + bias_norm, bias_norm,
            accumulation, output, floor + shortening * length * reach, judged,
        )  # fmt: skip
        tl.atomic_max(worst, excess)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    with torch.cuda.device(arguments[0].device.index if arguments[0].is_cuda else -1):
        kernel[grid](*arguments)


def zero_on(device: torch.device) -> Tensor:
    """For a kernel to raise to its largest excess. They are made by the thousand, so that none costs a launch."""
    if not (unused := _zeros.get(device)):
        with torch.inference_mode(False):
            unused = _zeros[device] = list(torch.zeros(1024, dtype=torch.float32, device=device).split(1))
    return unused.pop()


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.dim() == 3 else (0, *tensor.stride())


class DeviceTables:
    """See ``backends.Tabulated``."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        *stack, self._count, self._depth = weight.shape
        self._is_stack, self._signs = bool(stack), signs(self._count, weight.device)
        parts, tiles, groups = math.ceil(self._depth / ROWS), math.ceil(self._count / WIDE_TILE), math.prod(stack)
        self._table = weight.new_empty((groups * tiles, self._depth + 2 * parts + 2), dtype=torch.float32)
        launch(
            tabulate, (groups * parts, tiles),
            weight, weight if bias is None else bias.contiguous(), self._signs, self._table,
            self._count, self._depth, *_strides(weight), bias is not None, _TYPES[dtype], WIDE_TILE, ROWS, STEP,
        )  # fmt: skip

    def check(self, left: Tensor, result: Tensor, ends: Tensor | None = None, *, may_overflow: bool = False) -> Tensor:
        ragged = "" if ends is None else "rows" if self._is_stack else "depth"
        groups = len(ends) if ends is not None else len(result) if self._is_stack else 1
        rows, device, dtype = result.shape[-2], result.device, result.dtype
        usual_rows = math.ceil(rows / groups) if ragged == "rows" else rows
        splits = possible_splits(device, dtype, usual_rows, self._count, self._depth)
        limits = allowance(dtype, self._depth, min(self._count, WIDE_TILE), splits)
        shortening = input_rounding(device) if dtype == torch.float32 else 0.0
        bands, worst = math.ceil(usual_rows / ROWS), zero_on(device)
        launch(
            check, (groups * bands * math.ceil(self._count / WIDE_TILE),),
            left, result, worst if ends is None else ends.contiguous(), self._signs, self._table, worst,
            rows, self._count, self._depth, bands, *_strides(left), *_strides(result),
            *limits, shortening, SMALLEST_NORM, ragged, may_overflow, WIDE_TILE, ROWS, STEP,
        )  # fmt: skip
        return worst
