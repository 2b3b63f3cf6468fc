"""The checksums of a product's right-hand matrix, and the round-off that a comparison with them must allow.

For Y = X·Wᵀ + b and a vector s of signs, Y·s = X·(Wᵀ·s) + b·s. The right side needs no pass over W once Wᵀ·s is kept.
Each row of Y is checked in tiles of columns, each with a sum of its own. The signs are random, so that rounding errors
add up like independent ones even where W's rows are alike, and the sums stay small even where Y's elements are not.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_llmft.pytorch.products import fp32_precision

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WIDE_TILE = 2048
# An error that is uniform within ±u has a deviation of u/√3, so this is seven deviations of the worst case.
_MARGIN = 4.0
_FP32 = 2.0**-24
# Below this, squares vanish in fp32.
SMALLEST_NORM = 1e-17
MOST_SPLITS = 32
_SHORTENED_INPUTS = {"tf32": 2.0**-10, "bf16": 2.0**-8}


class Allowance(NamedTuple):
    """A tile's sum may be off by ``accumulation`` × (‖x‖·‖W‖ + ‖b‖) + ``output`` × (‖y‖ + ‖b‖) + ``floor``."""

    accumulation: float
    output: float
    floor: float


@functools.lru_cache(maxsize=4096)
def allowance(dtype: torch.dtype, depth: int, width: int, splits: int = 1) -> Allowance:
    """Each of a dot product's ``splits`` accumulates in fp32 and rounds to ``dtype``. ``depth`` is its length."""
    info, depth = torch.finfo(dtype), max(depth, 1)
    # Each of the additions errs by at most u times a partial sum, and Cauchy-Schwarz bounds that.
    accumulation, rounding = _FP32 * math.sqrt(depth + width), info.eps / 2
    if splits > 1 and dtype != torch.float32:
        # Each part is rounded, and so is each running total. Where the parts cancel, they are about ‖x‖·‖W‖/√depth.
        rounding *= math.sqrt(splits / 2 + 1)
        accumulation += rounding / math.sqrt(depth)
    # Equal terms, or hardware that truncates, round the same way each time.
    drift = _FP32 * depth / 8
    underflow = splits * info.tiny * (info.eps if dtype == torch.float16 else depth)
    return Allowance(*(_MARGIN * term for term in (accumulation, rounding + drift, underflow * math.sqrt(width))))


def possible_splits(device: torch.device, dtype: torch.dtype, rows: int, count: int, depth: int) -> int:
    """cuBLAS splits the depth of a product whose result is too small to fill the GPU. It adds the parts up in the
    result's type, unless PyTorch forbids that."""
    if device.type != "cuda" or dtype == torch.float32:
        return 1
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    if not getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction"):
        return 1
    blocks = math.ceil(rows / 128) * math.ceil(count / 256)
    return max(1, min(MOST_SPLITS, depth // 64, 2 * _processors(device) // blocks))


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def input_rounding(device: torch.device) -> float:
    """Nonzero where fp32 products are allowed to shorten their inputs, as with TF32."""
    return rounding_of(fp32_precision(device))


def rounding_of(precision: str) -> float:
    return _MARGIN * 2 * _SHORTENED_INPUTS.get(precision, 0.0)


@functools.lru_cache(maxsize=256)
def signs(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        drawn = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
        return (2.0 * drawn - 1).float().to(device)


def tiles(matrix: Tensor, width: int) -> list[Tensor]:
    """Views of the first dimension as tiles by ``width``, and of the narrower last one."""
    whole = len(matrix) // width * width
    parts = [matrix[:whole].unflatten(0, (-1, width))] if whole else []
    return [*parts, matrix[None, whole:]] if whole < len(matrix) else parts


@dataclass(frozen=True)
class Tables:
    """One row or element for each tile, in fp32.

    Attributes:
        sums: Wᵀ·s.
        norms: The Frobenius norm of W's tile.
        reach: Where inputs are shortened, their round-off times the largest norm of one of its columns.
    """

    width: int
    signs: Tensor
    sums: Tensor
    norms: Tensor
    bias_sums: Tensor
    bias_norms: Tensor
    reach: Tensor | None
    allowance: Allowance

    @classmethod
    def of(
        cls, weight: Tensor, bias: Tensor | None, width: int = WIDE_TILE, shortening: float | None = None
    ) -> "Tables":
        """``weight`` is outputs by inputs, with any strides, in the type that the product uses."""
        count, depth = weight.shape
        shortening = input_rounding(weight.device) if shortening is None else shortening
        width, vector = min(width, count), signs(count, weight.device)
        sums, norms, reach = [], [], []
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            # In pieces, so that a half-precision matrix is never widened whole.
            step = width * max(1, WIDE_TILE // width)
            for piece, part in zip(weight.split(step), vector.split(step), strict=True):
                for tile, tile_signs in zip(tiles(piece.float(), width), tiles(part, width), strict=True):
                    sums.append(_signed_sums(tile, tile_signs))
                    norms.append(_frobenius(tile))
                    if shortening:
                        columns = torch.linalg.vector_norm(tile, dim=1)
                        reach.append(shortening * (columns.amax(1) if depth else columns.sum(1)))
            all_norms = torch.cat(norms).clamp_(min=SMALLEST_NORM)
            if bias is None:
                bias_sums = bias_norms = torch.zeros_like(all_norms)
            else:
                parts = tiles(bias.float() * vector, width)
                bias_sums = torch.cat([part.sum(1) for part in parts])
                bias_norms = torch.cat([torch.linalg.vector_norm(part, dim=1) for part in parts])
        all_reach, limits = torch.cat(reach) if reach else None, allowance(weight.dtype, depth, width)
        return cls(width, vector, torch.cat(sums), all_norms, bias_sums, bias_norms, all_reach, limits)


def _signed_sums(tile: Tensor, tile_signs: Tensor) -> Tensor:
    if input_rounding(tile.device):  # a product would shorten the weights, which the fused kernels do not
        return (tile * tile_signs[:, :, None]).sum(1)
    return (tile_signs[0] @ tile[0])[None] if len(tile) == 1 else (tile_signs[:, None] @ tile)[:, 0]


def _frobenius(tile: Tensor) -> Tensor:
    # Along the dimension that lies in order first, which is several times as quick.
    inner = 2 if tile.stride(2) == 1 else 1
    return torch.linalg.vector_norm(torch.linalg.vector_norm(tile, dim=inner), dim=1)


def excess(inputs: Tensor, outputs: Tensor, tables: Tables, *, may_overflow: bool = False) -> Tensor:
    """For each row and tile, its discrepancy over its allowance. Nothing waits for the device."""
    depth, (height, count), dtype = inputs.shape[1], outputs.shape, outputs.dtype
    limits = allowance(dtype, depth, tables.width, possible_splits(inputs.device, dtype, height, count, depth))
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        rows = inputs.float()
        expected = torch.addmm(tables.bias_sums, rows, tables.sums.T)
        parts = [part.permute(2, 0, 1) for part in tiles((outputs * tables.signs).T, tables.width)]
        found = torch.cat([part.sum(2) for part in parts], dim=1)
        sizes = torch.cat([torch.linalg.vector_norm(part, dim=2) for part in parts], dim=1)
        return ratios(found, expected, sizes, _row_norms(rows).clamp_(min=SMALLEST_NORM), tables, limits, may_overflow)


def ratios(
    found: Tensor,
    expected: Tensor,
    sizes: Tensor,
    lengths: Tensor,
    tables: Tables,
    limits: Allowance,
    may_overflow: bool,
) -> Tensor:
    """Above 1 is a mismatch. ``sizes`` and ``lengths`` are the norms of outputs and inputs, and tiles come last.

    A row whose inputs are not finite cannot be judged, and gets 0.
    """
    bound = torch.addcmul(tables.bias_norms, lengths, tables.norms)
    # A huge wrong value must not widen its own allowance.
    allowed = limits.accumulation * bound + limits.output * (sizes.fmin(bound) + tables.bias_norms) + limits.floor
    if tables.reach is not None:
        allowed += lengths * tables.reach
    excesses = ((found - expected).abs_() / allowed).nan_to_num_(nan=math.inf, posinf=math.inf)
    unjudged = ~(expected + allowed).isfinite()
    return excesses.masked_fill_(unjudged | sizes.isinf() if may_overflow else unjudged, 0)


def _row_norms(rows: Tensor) -> Tensor:
    if rows.is_cpu and rows.stride(1) != 1:  # the norm is very slow across the order of memory there
        return rows.square().sum(1, keepdim=True).sqrt_()
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)
