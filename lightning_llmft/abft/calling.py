"""The forward method of a convolution, of stacked experts or of their router, with each product in it checked.

Their own code runs as it is, whichever way it multiplies: expert by expert, in a batch, or grouped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_llmft.abft.backends import Excess
from lightning_llmft.abft.convolution import ConvolutionProduct, size_of
from lightning_llmft.abft.layer import CheckedLayer, is_plain, marks_of
from lightning_llmft.abft.product import CalledProduct
from lightning_llmft.abft.tables import DTYPES
from lightning_llmft.pytorch.modules import main_output
from lightning_llmft.pytorch.multiplications import Call, Convolution, OnProducts
from lightning_llmft.pytorch.products import convolution_precision, fp32_precision, matrix_size, tap_of


class CheckedCalls(CheckedLayer):
    # The library's convolutions are too good to be replaced unseen.
    _TRUSTS_INTENSITY = False
    _is_verified = _has_hidden_gradients = _uses_data = False
    _mode: OnProducts | None = None

    def prepare(self) -> None:
        if held := self._held():
            self._renew(self._marks_of(held))

    def _held(self) -> list[Tensor]:
        """The parameters, if tables of them may be kept."""
        if self._uses_data or (self._mode and self._mode.saw_data):  # as a masked convolution does
            return []
        held = list(self._stored().values())
        return [] if self.is_offloaded or not all(is_plain(one) and not one.is_meta for one in held) else held

    def _marks_of(self, held: list[Tensor]) -> tuple[object, ...]:
        if held[0].is_cpu:
            return marks_of(held)
        return *marks_of(held), fp32_precision(held[0].device), convolution_precision(held[0].device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # compiled after it was protected
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        self._is_verified = self._has_hidden_gradients = False
        with OnProducts(self._compute) as self._mode:
            output = self.__wrapped__(*args, **kwargs)
        self._uses_data |= self._mode.saw_data
        if self._has_hidden_gradients and (main := main_output(output)) is not None and main.requires_grad:
            self._warn(f"{self.name} computes its backward products in its own way, so they are not checked.")
        return output

    def _compute(self, call: Call, run: Callable[..., Tensor]) -> Tensor:
        operands = [one for one in (call.left, call.weight, call.bias) if one is not None]
        for operand in operands:
            if not is_plain(operand) or operand.dtype not in DTYPES:
                self._warn_of(operand)
                return run()
        if (census := self._shared.census) is not None and not census.in_checked_layer:
            with census.checking(0):
                y = self._compute(call, run)
                census.checked += y.numel() * call.depth
                return y
        self.products += 1
        if (training := self._shared.training) is not None:
            self._has_hidden_gradients |= not torch.is_grad_enabled()
            return self._train(call, run(), training)
        tap, scheme = tap_of(self.module, matrix_size(call.weight.shape)), "global"
        size = size_of(call) if isinstance(call, Convolution) else None
        if size and self._shared.scheme != "global" and self._may_fuse(call, operands):
            product = self._product(call, call.left.dtype)
            scheme = self.schemes.get(size) or self._choose(product, call, size, call.left.device, run)

        def attempt() -> tuple[Tensor, Excess]:
            if scheme == "fused":
                return self._run(self._product(call, call.left.dtype), scheme, call, size, lambda _: run(), tap)
            y = run()  # only its result tells which type autocast has chosen
            return self._run(self._product(call, y.dtype), scheme, call, size, lambda _: y, tap)

        y, excess = attempt()
        if mismatch := self._mismatch(scheme, excess):
            return self._repair(scheme, mismatch, attempt, lambda: run(_widened))
        return y

    def _may_fuse(self, call: Call, operands: list[Tensor]) -> bool:
        needs_gradient = torch.is_grad_enabled() and any(one.requires_grad for one in operands)
        is_alike = all((one.dtype, one.device) == (call.left.dtype, call.left.device) for one in operands)
        return is_alike and not (needs_gradient or torch.is_autocast_enabled(call.left.device.type))

    def _product(self, call: Call, dtype: torch.dtype) -> Any:
        """Kept for a view of a parameter, and made afresh for a weight that the layer has computed."""
        kind: Any = ConvolutionProduct if isinstance(call, Convolution) else CalledProduct
        if not (held := self._held()):
            self.forget()
            return self._afresh(kind(call, dtype))
        if (marks := self._marks_of(held)) != self._marks or dtype not in self._by_dtype:
            self._renew(marks)
            self._by_dtype[dtype], self._is_verified = {}, True
        storages = {one.untyped_storage().data_ptr() for one in held}
        given = [one for one in (call.weight, call.bias) if one is not None]
        if not all(one.untyped_storage().data_ptr() in storages for one in given):
            return self._afresh(kind(call, dtype))
        key = *((one.data_ptr(), one.shape, one.stride()) for one in given), getattr(call, "geometry", None)
        if key not in (known := self._by_dtype[dtype]):
            if not (self._is_verified or self._shared.expects_edits):  # an expert may get its first token late
                self._require_unchanged()
            known[key], self._is_verified = kind(call, dtype), True
        return known[key]

    def _afresh(self, product: Any) -> Any:
        if not self.is_offloaded and (say := self._shared.say_of_copies):
            self._shared.say_of_copies = None
            say(
                f"{self.name or 'the layer'} gathers, casts or edits its weights before it multiplies them. In such "
                "layers the products are checked, but a flip in the stored weights goes unseen."
            )
        return product


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
