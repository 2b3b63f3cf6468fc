"""An operator that lets Python alter a tensor, or its gradient, even inside a compiled graph."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Receives a private copy to alter in place, and whether it is a gradient.
Listener = Callable[[Tensor, bool], None]

_listeners: dict[int, Listener] = {}
_keys = itertools.count()


def open_tap(listener: Listener) -> int:
    key = next(_keys)
    _listeners[key] = listener
    return key


def close_tap(key: int) -> None:
    del _listeners[key]


@torch.library.custom_op("lightning_llmft::tap", mutates_args=())
def tap(tensor: Tensor, key: int, is_gradient: bool) -> Tensor:
    copy = tensor.clone()
    if listener := _listeners.get(key):
        listener(copy, is_gradient)
    return copy


@tap.register_fake
def _shape_of_result(tensor: Tensor, key: int, is_gradient: bool) -> Tensor:
    return torch.empty_like(tensor)


def _remember_key(ctx: Any, inputs: tuple[Tensor, int, bool], output: Tensor) -> None:
    ctx.key = inputs[1]


def _tap_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return tap(gradient, ctx.key, True), None, None


tap.register_autograd(_tap_gradient, setup_context=_remember_key)
