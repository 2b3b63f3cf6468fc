"""Builds kernels.cpp on first use, and calls it. A check in PyTorch's operations costs more than a small product."""

import ctypes
import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

from lightning_llmft.abft.tables import SMALLEST_NORM, WIDE_TILE, Tables, allowance, input_rounding, signs
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.measure import cpp

DTYPES = (torch.float32, torch.bfloat16)
# Beyond this the library's own product, which blocks for the caches, is the quicker one.
MOST_FUSED_ROWS = 16
_SOURCE = Path(__file__).with_name("kernels.cpp")


class _Plan(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "signs", "sums", "norms", "bias_sums", "bias_norms")),
        *((name, ctypes.c_int64) for name in ("count", "depth", "width", "is_transposed", "is_bf16")),
        *((name, ctypes.c_float) for name in ("accumulation", "output", "floor", "smallest_norm")),
    ]


_Window = ctypes.c_int64 * 12


def _plan_of(
    tables: Tables, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None, is_transposed: bool = False
) -> _Plan:
    tensors = weight, bias, tables.signs, tables.sums, tables.norms, tables.bias_sums, tables.bias_norms
    return _Plan(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(len(tables.signs), tables.sums.shape[1], tables.width, is_transposed, dtype == torch.bfloat16),
        *(*tables.allowance, SMALLEST_NORM),
    )


class Kernels:
    """The kernels for one set of tables. Their callers vouch for the types, sizes and contiguity of x and y."""

    def __init__(
        self, library: ctypes.CDLL, tables: Tables, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None
    ) -> None:
        """``weight`` is outputs by inputs. Only a contiguous one, or the transpose of one, can be multiplied here."""
        is_transposed = weight is not None and not weight.is_contiguous()
        usable = weight is not None and (weight.T if is_transposed else weight).is_contiguous()
        self.can_fuse = usable and (bias is None or bias.is_contiguous())
        self._held, self._plan = (tables, weight, bias), _plan_of(tables, dtype, weight, bias, is_transposed)
        self.check = functools.partial(library.llmft_check, ctypes.addressof(self._plan))
        self.fused = functools.partial(library.llmft_fused, ctypes.addressof(self._plan))
        self._library = library

    def check_strided(self, x: Tensor, y: Tensor) -> float:
        (x, *x_strides), (y, *y_strides) = _in_lines(x), _in_lines(y)
        return self.check(x.data_ptr(), y.data_ptr(), len(y), torch.get_num_threads(), *x_strides, *y_strides)

    def convolve(
        self, x: Tensor, y: Tensor, window: tuple[int, ...], flips: Tensor | None = None, *, multiplies: bool
    ) -> float:
        """Checks ``y``, which it first computes if it ``multiplies``."""
        return self._library.llmft_convolve(
            *(ctypes.addressof(self._plan), x.data_ptr(), y.data_ptr(), len(y), torch.get_num_threads()),
            *(None if flips is None else flips.data_ptr(), _Window(*window), multiplies),
        )


def _in_lines(matrix: Tensor) -> tuple[Tensor, int, int]:
    """With its strides, one of which is 1. Few matrices need a copy for that."""
    down, across = matrix.stride()
    return (matrix, down, across) if 1 in (down, across) else (matrix.contiguous(), matrix.shape[1], 1)


def tabulate(weight: Tensor, bias: Tensor | None) -> Tables | None:
    """``Tables.of`` in one pass over ``weight``, where the kernels can do that."""
    if not weight.is_cpu or weight.dtype not in DTYPES or input_rounding(weight.device) or (found := library()) is None:
        return None
    (count, depth), (weight, *strides) = weight.shape, _in_lines(weight)
    width, bias = min(count, WIDE_TILE), None if bias is None else bias.contiguous()
    sums = weight.new_empty((-(-count // width), depth), dtype=torch.float32)
    norms, bias_sums, bias_norms = sums.new_empty((3, len(sums)))
    limits = allowance(weight.dtype, depth, width)
    tables = Tables(width, signs(count, weight.device), sums, norms, bias_sums, bias_norms, None, limits)
    found.llmft_tabulate(ctypes.byref(_plan_of(tables, weight.dtype, weight, bias)), *strides, torch.get_num_threads())
    return tables


def kernels_for(
    tables: Tables, dtype: torch.dtype, weight: Tensor | None = None, bias: Tensor | None = None
) -> Kernels | None:
    if not tables.sums.is_cpu or dtype not in DTYPES or tables.reach is not None or (found := library()) is None:
        return None
    return Kernels(found, tables, dtype, weight, bias)


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        loaded = cpp.load(_SOURCE)
    except cpp.BUILD_ERRORS as error:
        warnings.warn(
            f"The CPU kernels could not be built ({error}), so every product is checked by `global`, in PyTorch, "
            "which is slow for small ones. Install a C++ compiler, or name one in CXX.",
            LLMFTWarning,
            stacklevel=2,
        )
        return None
    common = [ctypes.c_void_p] * 3 + [ctypes.c_int64, ctypes.c_int]
    loaded.llmft_check.argtypes = [*common, *[ctypes.c_int64] * 4]
    loaded.llmft_fused.argtypes = [*common, ctypes.c_void_p]
    loaded.llmft_convolve.argtypes = [*common, ctypes.c_void_p, _Window, ctypes.c_bool]
    loaded.llmft_check.restype = loaded.llmft_fused.restype = loaded.llmft_convolve.restype = ctypes.c_float
    loaded.llmft_tabulate.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    loaded.llmft_tabulate.restype = None
    return loaded
