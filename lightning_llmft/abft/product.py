"""A matrix product's checks: the forward one under either scheme, and the two backward ones."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_llmft.abft import backends, cpu
from lightning_llmft.abft.backends import Excess, Matrix, tabulated, triton_module
from lightning_llmft.abft.roofline import intensity
from lightning_llmft.abft.tables import Tables
from lightning_llmft.pytorch.multiplications import Multiplication

# Gets a backward product's name, its result and the output's gradient. ``None`` means that it is not checked.
BackwardCheck = Callable[[str, Tensor, Tensor], Excess | None]


class Schemes(Protocol):
    """One weight's forward products. ``size`` is what decides the scheme for the input ``x``.

    Attributes:
        shape: Products that have the same one take the same time.
    """

    dtype: torch.dtype
    shape: tuple[object, ...]

    def check(self, x: Any, y: Tensor, size: Any) -> Excess:
        """The global scheme's part, after the library's own product."""

    def can_fuse(self, size: Any) -> bool: ...

    def intensity(self, size: Any) -> float: ...

    def fused(self, x: Any, size: Any, flips: Tensor | None = None) -> tuple[Tensor, Excess]:
        """``flips`` is XORed into the result before the check."""


class Product:
    """A linear layer's ``Schemes``, whose sizes are numbers of rows. ``weight`` is outputs by inputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.count, self.depth = weight.shape
        self.shape: tuple[object, ...] = (weight.shape, weight.is_contiguous(), dtype, weight.device)
        # Under autocast the library multiplies rounded copies, which are not worth keeping.
        self._is_native = weight.dtype == dtype and (bias is None or bias.dtype == dtype)
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach().expand(self.count)
        self.tabulated = tabulated(weight, bias, dtype)
        self._kernels = None
        if isinstance(self.tabulated, Matrix):
            held = (self._weight, self._bias) if self._is_native else ()
            self._kernels = cpu.kernels_for(self.tabulated.tables, dtype, *held)
        self._narrow_tables: Tables | None = None

    def can_fuse(self, rows: int) -> bool:
        if self._kernels is not None:
            return self._kernels.can_fuse and rows <= cpu.MOST_FUSED_ROWS
        return self._is_native and backends.has_triton(self._weight.device)

    def intensity(self, rows: int) -> float:
        return intensity(rows, self.count, self.depth, self.dtype)

    def check(self, x: Tensor, y: Tensor, rows: int) -> Excess:
        if self._kernels is not None and x.dtype == y.dtype == self.dtype:
            x, y = x.contiguous(), y.contiguous()
            return self._kernels.check(
                x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads(), self.depth, 1, self.count, 1
            )
        return self.tabulated.check(x.reshape(rows, self.depth), y.reshape(rows, self.count))

    def fused(self, x: Tensor, rows: int, flips: Tensor | None = None) -> tuple[Tensor, Excess]:
        x = x.contiguous()
        y = x.new_empty((*x.shape[:-1], self.count))
        if self._kernels is not None:
            mask = None if flips is None else flips.data_ptr()
            return y, self._kernels.fused(x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads(), mask)
        kernel = triton_module("kernel")
        self._narrow_tables = self._narrow_tables or Tables.of(self._weight, self._bias, kernel.TILE)
        return y, kernel.fused(x, y, self._weight, self._bias, self._narrow_tables, flips)


class CalledProduct:
    """The global scheme for any ``Multiplication``."""

    def __init__(self, call: Multiplication, dtype: torch.dtype) -> None:
        self._tabulated = tabulated(call.weight, call.bias, dtype)

    def check(self, x: Multiplication, y: Tensor, size: object, *, may_overflow: bool = False) -> Excess:
        return self._tabulated.check(x.rows(), x.rows_of(y), x.ends, may_overflow=may_overflow)


def forward_check(call: Multiplication, y: Tensor, *, may_overflow: bool) -> Excess:
    return CalledProduct(call, y.dtype).check(call, y, None, may_overflow=may_overflow)


def backward_check(call: Multiplication, dtype: torch.dtype) -> BackwardCheck:
    """The tables of both operands are made now, so that nothing has to be saved, or unpacked a second time."""
    ends = call.ends
    of_weight = tabulated(call.weight.detach().mT, None, dtype) if call.left.requires_grad else None
    of_inputs = tabulated(call.rows().mT, None, dtype, ends) if call.weight.requires_grad else None

    def check(product: str, result: Tensor, gradient: Tensor) -> Excess | None:
        tables, left = (of_weight, gradient) if product == "input_grad" else (of_inputs, gradient.mT)
        return tables.check(left, result, ends) if tables else None

    return check
