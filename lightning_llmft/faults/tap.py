"""Ways for Python to alter a tensor or its gradient: an operator that survives compiling, and a layer's products."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_llmft.pytorch.products import call_their_taps, is_transposed, taps

# Receives a private copy to alter in place, and whether it is a gradient.
Listener = Callable[[Tensor, bool], None]

_listeners: dict[int, Listener] = {}
_keys = itertools.count()


def open_tap(listener: Listener, hooks: ExitStack) -> int:
    """Returns the key for ``tap``, which reaches ``listener`` until ``hooks`` is closed."""
    _listeners[key := next(_keys)] = listener
    hooks.callback(_listeners.pop, key)
    return key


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


def strike_product(module: nn.Module, product: str, strike: Callable[[Tensor], None], hooks: ExitStack) -> None:
    """Until ``hooks`` is closed, ``strike`` gets each such result. A weight gradient is outputs by inputs."""
    if module in call_their_taps:
        earlier = taps.get(id(module))

        def tap(name: str, result: Tensor) -> None:
            if earlier:
                earlier(name, result)
            if name == product:
                strike(result)

        hooks.callback(taps.update, {id(module): earlier}) if earlier else hooks.callback(taps.pop, id(module))
        taps[id(module)] = tap
        return

    def struck(result: Tensor) -> Tensor:
        copy = result.clone()
        strike(copy.T if product == "weight_grad" and is_transposed(module) else copy)
        return copy

    def before_forward(_: nn.Module, args: Any) -> Any:
        source: Any = args[0].view_as(args[0]) if product == "input_grad" else module.weight
        if source.requires_grad:
            hooks.callback(source.register_hook(struck).remove)
        return (source,) if product == "input_grad" else args

    if product == "forward":
        hooks.callback(module.register_forward_hook(lambda *call: struck(call[-1]), prepend=True).remove)
    else:
        hooks.callback(module.register_forward_pre_hook(before_forward).remove)
