"""Calls of PyTorch's products and convolutions, each in one form, and the gradients that autograd makes of them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

_DATA = torch._C.TensorBase.data
_AROUND_THE_PRODUCT = ("ViewBackward0", "UnsafeViewBackward0", "AddBackward0", "SqueezeBackward4", "SqueezeBackward1")


class Multiplication(NamedTuple):
    """``left``·``weight``ᵀ + ``bias``, where ``weight`` is outputs by inputs, or a stack of such matrices.

    Attributes:
        ends: Where each matrix's rows of ``left`` end. Without them, a stack has a stack on its left.
        is_flipped: Whether the caller put the weights on the left, and so gets the transpose.
    """

    left: Tensor
    weight: Tensor
    bias: Tensor | None = None
    ends: Tensor | None = None
    is_flipped: bool = False

    @property
    def depth(self) -> int:
        return self.weight.shape[-1]

    def rows(self) -> Tensor:
        left = self.left.detach()
        return left if self.weight.dim() == 3 else left.reshape(-1, self.depth)

    def rows_of(self, result: Tensor) -> Tensor:
        result = result.detach().mT if self.is_flipped else result.detach()
        return result if self.weight.dim() == 3 else result.reshape(-1, len(self.weight))


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Convolution(NamedTuple):
    """``left`` is the input, which may lack the batch's dimension."""

    left: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry

    @property
    def depth(self) -> int:
        return math.prod(self.weight.shape[1:])

    def batch_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if tensor.dim() == self.weight.dim() else tensor.detach()[None]


Call = Multiplication | Convolution


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    return Multiplication(input, weight, bias) if weight.dim() == 2 and (bias is None or bias.dim() == 1) else None


def _addmm(bias: Tensor, left: Tensor, right: Tensor, /) -> Call | None:
    return _linear(left, right.mT, bias) if bias.shape == right.shape[1:] else None


def _matmul(left: Tensor, right: Tensor, /) -> Call | None:
    if right.dim() == 2:
        return Multiplication(left, right.mT)
    if not (left.dim() == right.dim() == 3 and len(left) == len(right)):
        return None
    is_flipped = right.shape[2] == 1 < left.shape[1]
    return Multiplication(right.mT, left, is_flipped=True) if is_flipped else Multiplication(left, right.mT)


def _grouped(
    left: Tensor, right: Tensor, /, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    is_plain = (left.dim(), right.dim()) == (2, 3) and bias is None and out_dtype in (None, left.dtype)
    return Multiplication(left, right.mT, None, offs) if is_plain and offs is not None else None


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call | None:
    def for_each_axis(given: Any) -> tuple[int, ...]:
        values = (given,) if isinstance(given, int) else tuple(given)
        return values * (weight.dim() - 2) if len(values) == 1 else values

    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(for_each_axis(dilation), weight.shape[2:], strict=True)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):  # as PyTorch does it
            input = pad(input, [extra for span in reversed(spans) for extra in (0, span % 2)])
    axes = map(for_each_axis, (stride, 0 if padding == "valid" else padding, dilation))
    return Convolution(input, weight, bias, Geometry(next(axes), next(axes), next(axes), groups))


# By the function's name. Each takes that function's arguments.
_FORMS: dict[str, Callable[..., Call | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),  # type: ignore[arg-type]
    **dict.fromkeys(("grouped_mm", "_grouped_mm", "grouped_mm_fallback"), _grouped),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
}


class OnProducts(TorchFunctionMode):
    """Hands each product to ``compute``, with a function that runs the call, on changed tensors if asked.

    Attributes:
        saw_data: Whether the code has reached for a tensor's ``.data``, through which a write leaves no mark.
    """

    saw_data = False

    def __init__(self, compute: Callable[[Call, Callable[..., Tensor]], Tensor]) -> None:
        super().__init__()
        self._compute = compute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (form := _FORMS.get(getattr(func, "__name__", ""))) is None:
            self.saw_data |= getattr(func, "__self__", None) is _DATA
            return func(*args, **kwargs)

        def run(change: Callable[[Any], Any] = lambda value: value) -> Tensor:
            return func(*map(change, args), **{key: change(value) for key, value in kwargs.items()})

        try:
            call = form(*args, **kwargs)
        except (TypeError, ValueError, AttributeError, RuntimeError):  # another form, or the library's own error
            call = None
        return self._compute(call, run) if call and call.left.numel() and call.weight.numel() else run()


def on_gradients(call: Call, output: Tensor, listen: Callable[[str, Tensor, Tensor], None]) -> bool:
    """``listen`` gets each backward product's name, its fresh result, and the output's gradient.

    They are laid out as ``call.left``, ``call.weight`` and their product are. Returns whether ``output`` came from
    the plain operator, as it nearly always does. Nothing of ``call`` is kept.
    """
    node: Any = output.grad_fn
    while node is not None and node.name() in _AROUND_THE_PRODUCT:
        node = node.next_functions[0][0]
    if node is None or not (call.left.requires_grad or call.weight.requires_grad):
        return True
    name, is_convolution = node.name(), isinstance(call, Convolution)
    is_flipped = isinstance(call, Multiplication) and call.is_flipped
    if isinstance(call, Convolution):
        is_plain = name == "ConvolutionBackward0"
    elif call.ends is not None:
        is_plain = "groupedmm" in name.lower().replace("_", "")
    else:
        is_plain = name in (("BmmBackward0",) if call.weight.dim() == 3 else ("AddmmBackward0", "MmBackward0"))

    def hook(results: tuple[Tensor | None, ...], gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[0]) is None:
            return
        first, second = results[1:] if name == "AddmmBackward0" else results[:2]
        if second is not None and not is_convolution:
            second = second.mT
        if is_flipped:
            first, second, gradient = second, first, gradient.mT
        for product, result in (("input_grad", first), ("weight_grad", second)):
            if result is not None:
                listen(product, result, gradient)

    if is_plain:
        node.register_hook(hook)
    return is_plain
