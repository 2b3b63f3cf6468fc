"""Ways for Python to alter a tensor or its gradient: an operator that survives compiling, and a layer's products."""

import itertools
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_llmft.pytorch.multiplications import Call, OnProducts, on_gradients
from lightning_llmft.pytorch.products import (
    call_their_taps,
    calls_products,
    is_transposed,
    matrix_size,
    matrix_sizes,
    taps,
)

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


def strike_product(
    module: nn.Module,
    product: str,
    strike: Callable[[Tensor], None],
    draw: random.Random,
    hooks: ExitStack,
    *,
    has_begun: bool = False,
) -> None:
    """Until ``hooks`` is closed, ``strike`` gets each such result. A weight gradient is outputs by inputs.

    Experts have several weights, and one is drawn. ``has_begun`` says that the call of ``module`` may be under way.
    """
    sizes = matrix_sizes(module) if calls_products(module) else []
    size = draw.choice(sizes) if len(sizes) > 1 else None

    def own_tap(name: str, result: Tensor, *_: Tensor) -> None:
        if name == product:
            strike(result)

    if module in call_their_taps:
        key = id(module) if size is None else (id(module), size)
        earlier = taps.get(key)

        def both(name: str, result: Tensor) -> None:
            if earlier:
                earlier(name, result)
            own_tap(name, result)

        hooks.callback(taps.update, {key: earlier}) if earlier else hooks.callback(taps.pop, key)
        taps[key] = both
    elif calls_products(module):
        _strike_calls(module, size, own_tap, hooks, has_begun)
    else:
        _strike_linear(module, product, strike, hooks)


def _strike_calls(
    module: nn.Module, size: int | None, own_tap: Callable[..., None], hooks: ExitStack, has_begun: bool
) -> None:
    def compute(call: Call, run: Callable[[], Tensor]) -> Tensor:
        result = run()
        if size in (None, matrix_size(call.weight.shape)):
            own_tap("forward", result)
            on_gradients(call, result, own_tap)
        return result

    within = ExitStack()

    def before(*_: Any) -> None:
        within.close()
        # A call that has begun still runs the hooks that were removed meanwhile, and nothing would end that mode.
        if handle.id in module._forward_pre_hooks:
            within.enter_context(OnProducts(compute))

    handle = module.register_forward_pre_hook(before)
    hooks.callback(handle.remove)
    # Modes must end in the reverse of the order in which they began.
    hooks.callback(module.register_forward_hook(lambda *_: within.close(), prepend=True, always_call=True).remove)
    hooks.callback(within.close)
    if has_begun:
        before()


def _strike_linear(module: nn.Module, product: str, strike: Callable[[Tensor], None], hooks: ExitStack) -> None:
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
