"""One layer's products: the forward one under either scheme, and the checks of the two backward ones."""

import functools
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lightning_llmft.abft import cpu
from lightning_llmft.abft.tables import Tables, excess
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.pytorch.bits import words

Tap = Callable[[str, Tensor], None]
# The grid's second dimension has 65,535 places.
_MOST_TRITON_ROWS = 16 * 65_535
_AROUND_THE_PRODUCT = ("ViewBackward0", "UnsafeViewBackward0", "AddBackward0", "SqueezeBackward4", "SqueezeBackward1")


class Product:
    """``weight`` is outputs by inputs. Each scheme returns the result, and its excess or a tensor of them."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.count, self.depth = weight.shape
        # Under autocast the library multiplies rounded copies, which are not worth keeping.
        self._is_native = weight.dtype == dtype and (bias is None or bias.dtype == dtype)
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self.tables = Tables.of(self._weight.to(dtype), None if self._bias is None else self._bias.to(dtype))
        self._kernels = cpu.kernels_for(self.tables, dtype, *((self._weight, self._bias) if self._is_native else ()))
        self._narrow_tables: Tables | None = None

    def can_fuse(self, rows: int) -> bool:
        if self._weight.is_cpu:
            return self._kernels is not None and self._kernels.can_fuse and rows <= cpu.MOST_FUSED_ROWS
        return self._is_native and self._weight.is_cuda and rows <= _MOST_TRITON_ROWS and _triton() is not None

    def check(self, x: Tensor, y: Tensor, rows: int) -> Tensor | float:
        """The global scheme's part, after the library's own product."""
        if x.dtype != self.dtype:
            x = x.detach().to(self.dtype)
        if self._kernels is not None and y.dtype == self.dtype:
            x, y = x.contiguous(), y.contiguous()
            return self._kernels.check(x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads())
        return excess(x.detach().reshape(rows, self.depth), y.detach().reshape(rows, self.count), self.tables)

    def fused(self, x: Tensor, rows: int, tap: Tap | None = None) -> tuple[Tensor, Tensor | float]:
        if tap is None:
            return self._fused(x, rows, None)
        # Python cannot reach into the kernel, so what the tap does to a first result is repeated inside it.
        clean, _ = self._fused(x, rows, None)
        tap("forward", struck := clean.clone())
        return self._fused(x, rows, words(clean) ^ words(struck))

    def _fused(self, x: Tensor, rows: int, flips: Tensor | None) -> tuple[Tensor, Tensor | float]:
        x = x.contiguous()
        if self._kernels is None:
            return self.in_triton(x, rows, flips)
        y = x.new_empty((*x.shape[:-1], self.count))
        mask = None if flips is None else flips.data_ptr()
        return y, self._kernels.fused(x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads(), mask)

    def in_triton(self, x: Tensor, rows: int, flips: Tensor | None) -> tuple[Tensor, Tensor]:
        kernel = _triton()
        y, excesses = kernel.fused(x.view(rows, self.depth), self._weight, self._bias, self.narrow_tables(), flips)
        return y.view(*x.shape[:-1], self.count), excesses

    def narrow_tables(self) -> Tables:
        self._narrow_tables = self._narrow_tables or Tables.of(self._weight, self._bias, _triton().TILE)
        return self._narrow_tables


def check_product(left: Tensor, result: Tensor, tables: Tables) -> Tensor | float:
    """For matrices whose tables serve once."""
    kernels = cpu.kernels_for(tables, result.dtype)
    if kernels and left.dtype == result.dtype and left.is_contiguous() and result.is_contiguous():
        return kernels.check(left.data_ptr(), result.data_ptr(), len(left), torch.get_num_threads())
    return excess(left, result, tables)


@functools.cache
def _triton() -> Any:
    try:
        return import_module("lightning_llmft.abft.triton_kernel")
    except ImportError as error:
        message = f"Triton is not available ({error}), so every product on a GPU is checked by `global`."
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        return None


def watch_backward(
    x: Tensor, weight: Tensor, y: Tensor, report: Callable[[str, Tensor | float], None], tap: Callable[[], Tap | None]
) -> bool:
    """Returns whether ``y`` came from a plain product, as it nearly always does. ``weight`` is outputs by inputs.

    The tables of both operands are made now, so that nothing has to be saved, or unpacked a second time.
    """
    node: Any = y.grad_fn
    while node is not None and node.name() in _AROUND_THE_PRODUCT:
        node = node.next_functions[0][0]
    if node is None or node.name() not in ("AddmmBackward0", "MmBackward0"):
        return node is None or not (x.requires_grad or weight.requires_grad)
    with torch.no_grad():
        of_weight = Tables.of(weight.to(y.dtype).T, None) if x.requires_grad else None
        of_inputs = Tables.of(x.reshape(-1, x.shape[-1]).to(y.dtype).T, None) if weight.requires_grad else None

    def check(results: tuple[Tensor | None, ...], gradients: tuple[Tensor | None, ...]) -> None:
        *_, for_inputs, for_weight = results
        if (gradient := gradients[0]) is None:
            return
        for product, result, tables in (("input_grad", for_inputs, of_weight), ("weight_grad", for_weight, of_inputs)):
            if result is None or tables is None:
                continue
            left = gradient.detach()
            left, result = (left, result.detach()) if product == "input_grad" else (left.T, result.detach().T)
            if strike := tap():
                strike(product, result)
            report(product, check_product(left, result, tables))

    node.register_hook(check)
    return True
