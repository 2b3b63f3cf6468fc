"""Checks of a layer's two backward products. Autograd computes them as it always does, so they keep their bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_llmft.abft.product import Tap, check_product
from lightning_llmft.abft.tables import Tables

_AROUND_THE_PRODUCT = ("ViewBackward0", "UnsafeViewBackward0", "AddBackward0", "SqueezeBackward4", "SqueezeBackward1")


def watch_backward(
    x: Tensor, weight: Tensor, y: Tensor, report: Callable[[str, Tensor | float], None], tap: Callable[[], Tap | None]
) -> bool:
    """Returns whether ``y`` came from a plain product, as it nearly always does. ``weight`` is outputs by inputs.

    The tables of both operands are made now, so that nothing has to be saved, or unpacked a second time.
    """
    node: Any = y.grad_fn
    while node is not None and node.name() in _AROUND_THE_PRODUCT:
        node = node.next_functions[0][0]
    if node is None or node.name() not in ("AddmmBackward0", "MmBackward0"):
        return node is None or not (x.requires_grad or weight.requires_grad)
    with torch.no_grad():
        of_weight = Tables.of(weight.to(y.dtype).T, None) if x.requires_grad else None
        of_inputs = Tables.of(x.reshape(-1, x.shape[-1]).to(y.dtype).T, None) if weight.requires_grad else None

    def check(results: tuple[Tensor | None, ...], gradients: tuple[Tensor | None, ...]) -> None:
        *_, for_inputs, for_weight = results
        if (gradient := gradients[0]) is None:
            return
        for product, result, tables in (("input_grad", for_inputs, of_weight), ("weight_grad", for_weight, of_inputs)):
            if result is None or tables is None:
                continue
            left = gradient.detach()
            left, result = (left, result.detach()) if product == "input_grad" else (left.T, result.detach().T)
            if strike := tap():
                strike(product, result)
            report(product, check_product(left, result, tables))

    node.register_hook(check)
    return True
