"""Builds kernels.cpp on first use, and calls it. A check in PyTorch's operations costs more than a small product."""

import ctypes
import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

from lightning_llmft.abft.tables import SMALLEST_NORM, Tables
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


class Kernels:
    """The kernels for one set of tables. Their callers vouch for the types, sizes and contiguity of x and y."""

    def __init__(
        self, library: ctypes.CDLL, tables: Tables, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None
    ) -> None:
        """``weight`` is outputs by inputs. Only a contiguous one, or the transpose of one, can be multiplied here."""
        is_transposed = weight is not None and not weight.is_contiguous()
        usable = weight is not None and (weight.T if is_transposed else weight).is_contiguous()
        self.can_fuse = usable and (bias is None or bias.is_contiguous())
        self._held = weight, bias, tables.signs, tables.sums, tables.norms, tables.bias_sums, tables.bias_norms
        self._plan = _Plan(
            *(None if tensor is None else tensor.data_ptr() for tensor in self._held),
            *(len(tables.signs), tables.sums.shape[1], tables.width, is_transposed, dtype == torch.bfloat16),
            *(*tables.allowance, SMALLEST_NORM),
        )
        self.check = functools.partial(library.llmft_check, ctypes.addressof(self._plan))
        self.fused = functools.partial(library.llmft_fused, ctypes.addressof(self._plan))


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
    loaded.llmft_check.argtypes, loaded.llmft_fused.argtypes = common, [*common, ctypes.c_void_p]
    loaded.llmft_check.restype = loaded.llmft_fused.restype = ctypes.c_float
    return loaded
