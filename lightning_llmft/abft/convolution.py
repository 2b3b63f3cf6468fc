"""A convolution's checks. Each of its three products is summed over the channels of a group, at every position.

The signed sum of the filters is itself a filter, and what it gives must be the signed sum of the outputs.
"""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_llmft.abft import backends, cpu
from lightning_llmft.abft.backends import Excess, triton_module
from lightning_llmft.abft.product import BackwardCheck
from lightning_llmft.abft.tables import MOST_SPLITS, SMALLEST_NORM, Tables, allowance, ratios, rounding_of
from lightning_llmft.pytorch.multiplications import Convolution, Geometry
from lightning_llmft.pytorch.products import convolution_precision

# An input's shape; or ``None`` where the kernels cannot read it.
Size = torch.Size | None
# A weight gradient has millions of terms, which kernels add up in blocks. An allowance for one chain would be blind.
_LONGEST_SUM = 16_384


def size_of(call: Convolution) -> Size:
    return call.left.shape if call.left.dim() == call.weight.dim() and call.left.is_contiguous() else None


@functools.lru_cache(maxsize=1024)
def _output_shape(size: torch.Size, filters: torch.Size, geometry: Geometry) -> tuple[int, ...]:
    axes = zip(size[2:], filters[2:], geometry.stride, geometry.padding, geometry.dilation, strict=True)
    sizes = ((old + 2 * pad - step * (reach - 1) - 1) // stride + 1 for old, reach, stride, pad, step in axes)
    return size[0], filters[0], *sizes


@functools.lru_cache(maxsize=1024)
def window_of(size: torch.Size, filters: torch.Size, geometry: Geometry) -> tuple[int, ...]:
    """Down and across: the input, the output, the filter, the stride, the padding and the dilation."""
    pairs = size[2:], _output_shape(size, filters, geometry)[2:], filters[2:], *geometry[:3]
    # One dimension is a single row.
    return tuple(value for down, pair in zip((1, 1, 1, 1, 0, 1), pairs, strict=True) for value in (down, *pair)[-2:])


def _tables(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, groups: int, splits: int = 1) -> Tables:
    """A tile for each group. Whatever ``dtype`` is, the sums' own convolution may shorten its inputs."""
    bias, width = None if bias is None else bias.detach().to(dtype), len(matrix) // groups
    shortening = rounding_of(convolution_precision(matrix.device))
    tables = Tables.of(matrix.detach().to(dtype), bias, width, shortening)
    return replace(tables, allowance=allowance(dtype, matrix.shape[1], width, splits))


class ConvolutionProduct:
    """A convolution's ``Schemes``. The kernels take one of one or two dimensions, without groups."""

    def __init__(self, call: Convolution, dtype: torch.dtype) -> None:
        weight, bias, self._geometry = call.weight.detach(), call.bias, call.geometry
        self.dtype, self._filters = dtype, weight.shape
        self.shape: tuple[object, ...] = (weight.shape, call.geometry, dtype, weight.device)
        self._weight, self._bias = weight.flatten(1), None if bias is None else bias.detach()
        self.tables = _tables(self._weight, bias, dtype, call.geometry.groups)
        self._is_simple = call.geometry.groups == 1 and weight.dim() <= 4
        self._is_native = weight.is_contiguous() and weight.dtype == dtype and (bias is None or bias.dtype == dtype)
        held = (self._weight, self._bias) if self._is_native else ()
        self._kernels = cpu.kernels_for(self.tables, dtype, *held) if self._is_simple else None
        self._narrow_tables: Tables | None = None

    def can_fuse(self, size: Size) -> bool:
        if not (size and self._is_simple and self._is_native):
            return False
        if (
            size[1] != self._filters[1] or min(_output_shape(size, self._filters, self._geometry)) < 1
        ):  # the library names the error
            return False
        return self._kernels.can_fuse if self._kernels else backends.has_triton(self._weight.device)

    def intensity(self, size: torch.Size) -> float:
        outputs = math.prod(_output_shape(size, self._filters, self._geometry))
        return (
            2
            * outputs
            * self._weight.shape[1]
            / (self.dtype.itemsize * (size.numel() + self._weight.numel() + outputs))
        )

    def check(self, call: Convolution, y: Tensor, size: Size, *, may_overflow: bool = False) -> Excess:
        x = call.left if call.left.dtype == self.dtype else call.left.detach().to(self.dtype)
        if self._kernels is not None and size and y.is_contiguous():
            return self._kernels.convolve(x, y, window_of(size, self._filters, self._geometry), multiplies=False)
        x, y = call.batch_of(x), call.batch_of(y)
        stride, padding, dilation, groups = self._geometry
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            x, filters = x.float(), self.tables.sums.reshape(groups, *self._filters[1:])
            expected = torch.convolution(
                x, filters, self.tables.bias_sums, stride, padding, dilation, False, [0], groups
            )
            return _excess(y, expected, _patch_norms(x, groups, self._filters), self.tables, may_overflow)

    def fused(self, call: Convolution, size: torch.Size, flips: Tensor | None = None) -> tuple[Tensor, Excess]:
        x, window = call.left, window_of(size, self._filters, self._geometry)
        y = x.new_empty(_output_shape(size, self._filters, self._geometry))
        if self._kernels is not None:
            return y, self._kernels.convolve(x, y, window, flips, multiplies=True)
        kernel = triton_module("kernel")
        self._narrow_tables = self._narrow_tables or Tables.of(self._weight, self._bias, kernel.TILE)
        return y, kernel.fused(x, y, self._weight, self._bias, self._narrow_tables, flips, window)


def _patch_norms(x: Tensor, groups: int, filters: torch.Size) -> Tensor:
    """A bound for all patches of a sample's group: Winograd's method and the FFT spread round-off among them."""
    squares = x.unflatten(1, (groups, -1)).square().sum(2).flatten(2).amax(2)
    return (squares * filters[2:].numel()).sqrt_()[:, None]


def _excess(result: Tensor, expected: Tensor, lengths: Tensor, tables: Tables, may_overflow: bool = False) -> Tensor:
    """``result`` is samples by channels by positions, and ``expected`` has one channel for each group."""
    signed = result.flatten(2).unflatten(1, (-1, tables.width)) * tables.signs.view(-1, tables.width, 1)
    found, sizes = signed.sum(2).mT, signed.square_().sum(2).sqrt_().mT
    lengths = lengths.clamp_(min=SMALLEST_NORM)
    return ratios(found, expected.flatten(2).mT, sizes, lengths, tables, tables.allowance, may_overflow).amax()


def forward_check(call: Convolution, y: Tensor, *, may_overflow: bool) -> Excess:
    return ConvolutionProduct(call, y.dtype).check(call, y, size_of(call), may_overflow=may_overflow)


@torch.no_grad()
def _tables_of_inputs(x: Tensor, filters: torch.Size, geometry: Geometry, dtype: torch.dtype) -> Tables:
    """For the weight gradient. Each position of a filter meets only some of the input, and has their norm."""
    groups, positions = geometry.groups, _output_shape(x.shape, filters, geometry)[2:]
    tables = _tables(x.transpose(0, 1).flatten(1), None, dtype, groups)
    with torch.autocast(x.device.type, enabled=False):
        squares = x.unflatten(1, (groups, -1)).float().square().sum((0, 2))[None]
        ones, narrow = squares.new_ones(1, groups, *positions), squares.new_empty(groups, 1, *filters[2:])
        norms = _gradient(1, ones, squares, narrow, geometry).flatten(1).T.clamp(min=SMALLEST_NORM**2).sqrt_()
    # A CPU's plain kernel adds up the samples in the output's type.
    splits, depth = len(x) if x.is_cpu else MOST_SPLITS, min(len(x) * math.prod(positions), _LONGEST_SUM)
    return replace(tables, norms=norms, allowance=allowance(dtype, depth, tables.width, splits))


def checks_weight_gradient(channels_in_a_group: int) -> bool:
    """With one channel in a group, the sums would be a copy of the input, kept until the backward pass."""
    return channels_in_a_group > 1


def backward_check(call: Convolution, dtype: torch.dtype) -> BackwardCheck:
    """Both gradients are checked against those of a convolution with one input channel in each group."""
    x, geometry, filters, groups = call.batch_of(call.left), call.geometry, call.weight.shape, call.geometry.groups
    of_weight = of_inputs = None
    if call.left.requires_grad:
        by_channel = call.weight.detach().unflatten(0, (groups, -1)).transpose(1, 2).reshape(x.shape[1], -1)
        # Some kernels add up the patches that overlap in the output's type.
        axes = zip(filters[2:], geometry.stride, geometry.dilation, strict=True)
        overlaps = math.prod(math.ceil(size / stride) if step == 1 else size for size, stride, step in axes)
        of_weight = _tables(by_channel, None, dtype, groups, overlaps)
    if call.weight.requires_grad and checks_weight_gradient(filters[1]):
        of_inputs = _tables_of_inputs(x, filters, geometry, dtype)
    narrow_inputs, narrow_filters = (len(x), groups, *x.shape[2:]), (filters[0], 1, *filters[2:])

    def check(product: str, result: Tensor, gradient: Tensor) -> Excess | None:
        if (tables := of_weight if product == "input_grad" else of_inputs) is None:
            return None
        with torch.no_grad(), torch.autocast(result.device.type, enabled=False):
            wide = gradient.float()
            if product == "input_grad":
                expected = _gradient(0, wide, wide.new_empty(narrow_inputs), tables.sums.view(narrow_filters), geometry)
                return _excess(result, expected, _patch_norms(wide, groups, filters), tables)
            sums = tables.sums.view(groups, narrow_inputs[0], *narrow_inputs[2:]).transpose(0, 1).contiguous()
            expected = _gradient(1, wide, sums, wide.new_empty(narrow_filters), geometry)
            # A group's filters take the place of the samples.
            result, expected = (
                one.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2) for one in (result, expected)
            )
            lengths = wide.square().sum([0, *range(2, wide.dim())]).sqrt_().view(groups, -1).T[:, None]
            return _excess(result, expected, lengths, tables)

    return check


def _gradient(which: int, gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    stride, padding, dilation, groups = geometry
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(
        gradient, x, weight, None, stride, padding, dilation, False, [0], groups, wanted
    )[which]
