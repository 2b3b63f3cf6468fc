"""A linear layer's forward method, with its product checked. Decoding calls it so often that each line counts."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_llmft.abft.layer import CheckedLayer, Shared, is_plain, marks_of
from lightning_llmft.abft.product import Product
from lightning_llmft.abft.tables import DTYPES, input_rounding
from lightning_llmft.pytorch.multiplications import Multiplication
from lightning_llmft.pytorch.products import is_transposed, taps
from lightning_llmft.pytorch.shards import is_distributed


class CheckedLinear(CheckedLayer):
    def __init__(self, name: str, module: nn.Module, shared: Shared) -> None:
        super().__init__(name, module, shared)
        self._is_transposed = is_transposed(module)

    def prepare(self) -> None:
        weight: Any = self.module.weight
        if weight.dtype in DTYPES and not (weight.is_meta or is_distributed(weight)) and weight.dim() == 2:
            self.product(weight.dtype, weight, self.module.bias)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():  # compiled after it was protected
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        (x,) = args or kwargs.values()
        # Not as attributes, which a module looks up slowly.
        weight: Any = self.module._parameters.get("weight")
        bias = self.module._parameters.get("bias")
        kind = "cpu" if x.is_cpu else x.device.type
        is_autocast = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_autocast and x.dtype in DTYPES else x.dtype
        if not (is_plain(x) and is_plain(weight) and dtype in DTYPES and (bias is None or bias.dim() < 2)):
            self._warn_of(x)
            return self.__wrapped__(x)
        depth = weight.shape[0 if self._is_transposed else 1]
        if not x.numel() or x.shape[-1:] != (depth,) or x.is_cpu != weight.is_cpu:
            return self.__wrapped__(x)  # nothing to check, or the library's own error
        rows = x.numel() // depth
        if (census := self._shared.census) is not None and not census.in_checked_layer:
            with census.checking(rows * weight.numel()):
                return self(x)
        self.products += 1
        if (training := self._shared.training) is not None:
            return self._train(Multiplication(x, self._matrix(weight), bias), self.__wrapped__(x), training)
        product, tap = self.product(dtype, weight, bias), taps.get(id(self.module))
        needs_library = is_autocast or (
            torch.is_grad_enabled()
            and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
        )
        try:
            scheme = "global" if needs_library else self.schemes.get(rows)
            scheme = scheme or self._choose(product, x, rows, x.device, lambda: self.__wrapped__(x))
            y, excess = self._run(product, scheme, x, rows, self.__wrapped__, tap)
            if (type(excess) is float and excess <= self.slack) or not (mismatch := self._mismatch(scheme, excess)):
                return y
            return self._repair(
                scheme,
                mismatch,
                lambda: self._run(self.product(dtype, weight, bias), scheme, x, rows, self.__wrapped__, tap),
                lambda: nn.functional.linear(
                    x.float(), self._matrix(weight).float(), bias if bias is None else bias.float()
                ),
            )
        finally:
            if self.is_offloaded:
                self.forget()

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.T if self._is_transposed else weight

    def product(self, dtype: torch.dtype, weight: Any, bias: Any) -> Product:
        """Kept until PyTorch knows of a change to the weight or the bias."""
        marks = marks_of((weight, bias))
        if not weight.is_cpu:
            marks += (input_rounding(weight.device),)
        if marks != self._marks or dtype not in self._by_dtype:
            self._renew(marks)
            self._by_dtype[dtype] = Product(self._matrix(weight), bias, dtype)
        return self._by_dtype[dtype]
