"""The part of a distributed tensor that this rank holds."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

_PLAIN = frozenset({Tensor, nn.Parameter})


def are_plain(tensors: Iterable[Tensor]) -> bool:
    return _PLAIN.issuperset(map(type, tensors))


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. By its attributes, since importing the class takes a second."""
    return type(tensor) not in _PLAIN and hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """The same memory as a plain tensor. Nothing is gathered."""
    if type(tensor) in _PLAIN:
        return tensor
    inner = getattr(tensor, "_local_tensor", tensor)
    return inner.trigger_wait() if hasattr(inner, "trigger_wait") else inner


def wrapper_of(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Makes a tensor that is distributed as this one is, from a local part."""
    if not is_distributed(tensor):
        return lambda part: part
    whole: Any = tensor
    build, mesh, placements = type(whole).from_local, whole.device_mesh, whole.placements
    shape, stride = whole.shape, whole.stride()
    return lambda part: build(part, mesh, placements, shape=shape, stride=stride)


def map_local(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """``change`` applied to the local part, within the autograd graph."""
    if not is_distributed(tensor):
        return change(tensor)
    return wrapper_of(tensor)(change(tensor.to_local()))  # type: ignore[attr-defined]
