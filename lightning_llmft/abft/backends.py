"""Which code makes a matrix's tables and checks its products: Triton on a GPU, C++ on a CPU, or else PyTorch."""

import functools
import itertools
import warnings
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_llmft.abft import cpu
from lightning_llmft.abft.tables import Tables, excess
from lightning_llmft.errors import LLMFTWarning

# The largest discrepancy over its allowance, or a tensor of them on the device. Above 1 is a mismatch.
Excess = Tensor | float


class Tabulated(Protocol):
    """The tables of a matrix of outputs by inputs, or of a stack of them."""

    def check(self, left: Tensor, result: Tensor, ends: Tensor | None = None, *, may_overflow: bool = False) -> Excess:
        """``ends`` are as in ``grouped_mm``: they divide the rows among a stack, or else the matrix's inputs.

        With ``may_overflow``, a tile of ``result`` that holds an infinity is not judged.
        """


def tabulated(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, ends: Tensor | None = None) -> Tabulated:
    """Of ``weight`` and ``bias`` as they are once rounded to ``dtype``. Nothing of them is kept."""
    if bias is not None and bias.shape != weight.shape[:1]:  # the kernels read one for each output
        bias = bias.detach().expand(len(weight))
    if has_triton(weight.device):
        return triton_module("checks").DeviceTables(weight, bias, dtype)
    if weight.dim() == 3:
        return _Stack([Matrix(matrix, None, dtype) for matrix in weight.detach()])
    if ends is not None:
        return _Stack([Matrix(part, None, dtype) for part in _divided(weight.detach(), 1, ends)])
    return Matrix(weight, bias, dtype)


class Matrix:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
        self.tables = cpu.tabulate(weight, bias) or Tables.of(weight, bias)
        self._kernels = cpu.kernels_for(self.tables, dtype)

    def check(self, left: Tensor, result: Tensor, ends: Tensor | None = None, *, may_overflow: bool = False) -> Excess:
        if left.dtype != result.dtype:
            left = left.detach().to(result.dtype)
        if self._kernels is not None:
            return self._kernels.check_strided(left, result)
        return excess(left, result, self.tables, may_overflow=may_overflow)


class _Stack:
    """One matrix after another. On a GPU, reading ``ends`` is a wait."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self._matrices = matrices

    def check(self, left: Tensor, result: Tensor, ends: Tensor | None = None, *, may_overflow: bool = False) -> Excess:
        divides_rows = result.dim() == 2
        lefts = left.unbind() if ends is None else _divided(left, 0 if divides_rows else 1, ends)
        results = _divided(result, 0, ends) if ends is not None and divides_rows else result.unbind()
        found = [
            matrix.check(rows, outputs, may_overflow=may_overflow)
            for matrix, rows, outputs in zip(self._matrices, lefts, results, strict=True)
            if len(outputs)
        ]
        tensors = [one.amax() for one in found if isinstance(one, Tensor)]
        return torch.stack(tensors) if tensors else max(map(float, found), default=0.0)


def _divided(matrix: Tensor, dim: int, ends: Tensor) -> tuple[Tensor, ...]:
    """What lies after the last end belongs to no matrix."""
    spans = (slice(*span) for span in itertools.pairwise([0, *ends.tolist()]))
    return tuple(matrix[:, span] if dim else matrix[span] for span in spans)


def triton_module(name: str) -> Any:
    return _imported(f"lightning_llmft.abft.triton_{name}")


_imported = functools.cache(import_module)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Found by trying, since Triton also needs a C compiler and a GPU that it knows."""
    if device.type != "cuda":
        return False
    matrix = torch.ones(2, 2, dtype=torch.float32, device=device)
    try:
        triton_module("checks").DeviceTables(matrix, None, matrix.dtype).check(matrix, 2 * matrix)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # what Triton raises depends on the stage that fails
        warnings.warn(
            f"Triton does not work on {device} ({error}), so every product there is checked by `global`, in PyTorch, "
            "which is slow and copies each operand in fp32.",
            LLMFTWarning,
            stacklevel=2,
        )
        return False
    return True
