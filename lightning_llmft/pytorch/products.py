"""The layers that are one matrix product, and the point inside them at which hardware may go wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lightning_llmft.text import times

PRODUCTS = {"forward": "product", "input_grad": "input gradient", "weight_grad": "weight gradient"}
# Since PyTorch 2.9, whose older getters raise once the newer setters have been used.
_HAS_PRECISION_BY_BACKEND = hasattr(torch.backends.mkldnn, "matmul")

# By the id of a layer. A tap gets the name of a product and its fresh result, which it may change in place.
taps: dict[int, Callable[[str, Tensor], None]] = {}
# The layers that call their tap themselves. For the others, whoever sets a tap uses hooks.
call_their_taps: WeakSet[nn.Module] = WeakSet()


def is_transposed(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer that stores its weight as inputs by outputs."""
    return any(kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in type(module).mro())


def is_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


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
    return f"{subject} missed its checksum by {times(excess)} what round-off explains"
