"""Reaching a linear layer's products: through its tap where it is checked, and through hooks where it is not."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_llmft.pytorch.products import call_their_taps, is_transposed, taps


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
