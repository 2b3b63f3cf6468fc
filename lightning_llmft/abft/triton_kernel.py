"""The fused scheme on a GPU: each program checks the tile that it has just computed, from its registers."""

import math

import triton
import triton.language as tl
from torch import Tensor

from lightning_llmft.abft.tables import SMALLEST_NORM, Tables
from lightning_llmft.abft.triton_checks import largest_excess, launch, zero_on

ROWS, TILE, DEPTH = 16, 64, 64
# A convolution has a row for each position of its output, and so many more.
POSITIONS = 64


@triton.jit(do_not_specialize=["worst", "rows", "height", "width", "out_height", "out_width"])
def checked_product(  # type: ignore[no-untyped-def]
    x, weight, bias, y, flips, signs, sums, norms, bias_sums, bias_norms, worst,
    rows, count, depth, column_stride, depth_stride, accumulation, output, floor, smallest_norm,
    HAS_BIAS: tl.constexpr, HAS_FLIPS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    HAS_WINDOW: tl.constexpr, height, width, out_height, out_width,
    TALL: tl.constexpr, WIDE: tl.constexpr, STRIDE_DOWN: tl.constexpr, STRIDE_ACROSS: tl.constexpr,
    PAD_TOP: tl.constexpr, PAD_LEFT: tl.constexpr, DILATION_DOWN: tl.constexpr, DILATION_ACROSS: tl.constexpr,
):  # fmt: skip
    """A convolution as a product whose rows are its patches. A linear layer is one over images of a single pixel."""
    tiles = tl.cdiv(count, TILE)
    tile, band = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    row = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tile * TILE + tl.arange(0, TILE)).to(tl.int64)
    plane = out_height * out_width if HAS_WINDOW else 1
    sample, position = row // plane, row % plane
    product = tl.zeros((ROWS, TILE), tl.float32)
    expected = tl.zeros((ROWS,), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        source = sample[:, None] * (depth // (TALL * WIDE)) + (k // (TALL * WIDE))[None, :]
        exists = (row[:, None] < rows) & (k[None, :] < depth)
        if HAS_WINDOW:
            down = (position // out_width * STRIDE_DOWN - PAD_TOP)[:, None] + (k // WIDE % TALL * DILATION_DOWN)[
                None, :
            ]
            across = (position % out_width * STRIDE_ACROSS - PAD_LEFT)[:, None] + (k % WIDE * DILATION_ACROSS)[None, :]
            source = (source * height + down) * width + across
            exists &= (down >= 0) & (down < height) & (across >= 0) & (across < width)
        inputs = tl.load(x + source, exists, 0.0)
        at = weight + column[None, :] * column_stride + k[:, None] * depth_stride
        weights = tl.load(at, (column[None, :] < count) & (k[:, None] < depth), 0.0)
        product = tl.dot(inputs, weights, product, input_precision="ieee")
        # On other units than the product, from the inputs that it has loaded anyway.
        wide = inputs.to(tl.float32)
        expected += tl.sum(wide * tl.load(sums + tile.to(tl.int64) * depth + k, k < depth, 0.0)[None, :], 1)
        squares += tl.sum(wide * wide, 1)
    if HAS_BIAS:
        product += tl.load(bias + column, column < count, 0.0).to(tl.float32)[None, :]
    place = (sample[:, None] * count + column[None, :]) * plane + position[:, None]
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
    tl.atomic_max(
        worst, largest_excess(found, expected, size, bound, bias_norm, accumulation, output, floor, row < rows)
    )


# The kernel's last arguments, as ``convolution.window_of`` orders them.
ONE_PIXEL = (1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1)


def fused(
    x: Tensor,
    y: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tables: Tables,
    flips: Tensor | None,
    window: tuple[int, ...] = ONE_PIXEL,
) -> Tensor:
    """Fills ``y`` from ``x``, both contiguous, and returns the largest excess."""
    (count, depth), worst = weight.shape, zero_on(x.device)
    rows, height = y.numel() // count, ROWS if window == ONE_PIXEL else POSITIONS
    launch(
        checked_product, (math.ceil(count / TILE) * math.ceil(rows / height),),
        x, weight, x if bias is None else bias.contiguous(), y, x if flips is None else flips,
        tables.signs, tables.sums, tables.norms, tables.bias_sums, tables.bias_norms, worst,
        rows, count, depth, *weight.stride(), *tables.allowance, SMALLEST_NORM,
        bias is not None, flips is not None, height, TILE, DEPTH, window != ONE_PIXEL, *window,
    )  # fmt: skip
    return worst
