"""The layers that compute matrix products, and the point inside them at which hardware may go wrong."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lightning_llmft.text import times

PRODUCTS = {"forward": "product", "input_grad": "input gradient", "weight_grad": "weight gradient"}
# Since PyTorch 2.9, whose older getters raise once the newer setters have been used.
_HAS_PRECISION_BY_BACKEND = hasattr(torch.backends.mkldnn, "matmul")

_OF_A_MIXTURE = re.compile(r"Expert|(Router|Gate)$")

# Gets the name of a product and its fresh result, which it may change in place.
Tap = Callable[[str, Tensor], None]
# By the id of a layer; or by that and a `matrix_size`, for the products of one of its weights.
taps: dict[int | tuple[int, int], Tap] = {}
# The layers that call their tap themselves. For the others, whoever sets a tap uses hooks.
call_their_taps: WeakSet[nn.Module] = WeakSet()


def is_transposed(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer that stores its weight as inputs by outputs."""
    return any(kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in type(module).mro())


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def calls_products(module: nn.Module) -> bool:
    """A convolution, stacked experts or their router: each hands its own weights to PyTorch's functions."""
    return _is_calling_kind(module) and not any(map(has_products, itertools.islice(module.modules(), 1, None)))


def _is_calling_kind(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.conv._ConvNd):
        return not module.transposed
    if type(module).forward in (nn.Module.forward, nn.Linear.forward) or not (shapes := _matrix_shapes(module)):
        return False
    is_stack = not module._modules and any(len(shape) == 3 and min(shape) > 1 for shape in shapes)
    return is_stack or bool(_OF_A_MIXTURE.search(type(module).__name__))


def has_products(module: nn.Module) -> bool:
    return is_linear(module) or calls_products(module)


def _matrix_shapes(module: nn.Module) -> list[torch.Size]:
    """ZeRO 3 keeps a shape beside its parameter."""
    held = (one for name, one in module._parameters.items() if one is not None and "bias" not in name)
    shapes = (getattr(one, "ds_shape", one.shape) for one in held if not nn.parameter.is_lazy(one))
    return [shape for shape in shapes if len(shape) > 1]


def matrix_size(shape: torch.Size) -> int:
    """Tells a layer's weights apart, however they are indexed, gathered or transposed before a product."""
    return shape[-2] * shape[-1]


def matrix_sizes(module: nn.Module) -> list[int]:
    """Empty for a convolution, whose parameters may only be the parts of one weight."""
    return [] if isinstance(module, nn.modules.conv._ConvNd) else sorted(set(map(matrix_size, _matrix_shapes(module))))


def tap_of(module: nn.Module, size: int) -> Tap | None:
    return (taps.get((id(module), size)) or taps.get(id(module))) if taps else None


def convolution_precision(device: torch.device) -> str:
    """As ``fp32_precision``. Unlike products, convolutions on a GPU use TF32 by default."""
    backend: Any = torch.backends.cudnn if device.type == "cuda" else torch.backends.mkldnn
    if _HAS_PRECISION_BY_BACKEND:
        return backend.conv.fp32_precision
    return "tf32" if device.type == "cuda" and backend.allow_tf32 else "ieee"


def fp32_precision(device: torch.device) -> str:
    """``tf32`` or ``bf16`` where fp32 products may shorten their inputs to that. Any other word means full width."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if _HAS_PRECISION_BY_BACKEND:
        return backend.matmul.fp32_precision
    if device.type == "cuda":
        return "tf32" if backend.matmul.allow_tf32 else "ieee"
    return "bf16" if torch.get_float32_matmul_precision() == "medium" else "ieee"


@contextmanager
def shortening_fp32(device: torch.device, precision: str) -> Iterator[None]:
    """Sets what ``fp32_precision`` reads, where this kind of device has that precision."""
    is_shortened, before = precision == ("tf32" if device.type == "cuda" else "bf16"), fp32_precision(device)
    _set_fp32_precision(device, precision if is_shortened else "ieee")
    try:
        yield
    finally:
        _set_fp32_precision(device, before)


def _set_fp32_precision(device: torch.device, precision: str) -> None:
    if _HAS_PRECISION_BY_BACKEND:
        (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision = precision
    else:
        torch.set_float32_matmul_precision({"tf32": "high", "bf16": "medium"}.get(precision, "highest"))


def described(layer: str, product: str, excess: float) -> str:
    subject = f"the {PRODUCTS[product]} of {layer or 'the layer'}"
    size = f"{times(excess)} what" if math.isfinite(excess) else "far more than"
    return f"{subject} missed its checksum by {size} round-off explains"
