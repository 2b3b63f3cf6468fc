"""Tensors that bitsandbytes keeps outside a module's parameters and an optimizer's state."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

CODE_BOOK = "the optimizer's code book"


def scales_of(module: nn.Module, key: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Of one parameter: the ending of each name, the table that holds it, and its key there."""
    if (weight := module._parameters[key]) is None or type(weight) is nn.Parameter:
        return
    # The scales of a 4-bit weight may be quantised in turn.
    holder, path = getattr(weight, "quant_state", None), "quant_state"
    while holder is not None:
        yield from (
            (f"{path}.{name}", vars(holder), name) for name, one in vars(holder).items() if isinstance(one, Tensor)
        )
        holder, path = getattr(holder, "state2", None), f"{path}.state2"
    # Those of an 8-bit weight move to its layer in the first pass. With 16-bit weights they are a mere cache.
    if not getattr(weight, "has_fp16_weights", True):
        holders = (one for one in (getattr(module, "state", None), weight) if getattr(one, "SCB", None) is not None)
        if (holder := next(holders, None)) is not None:
            yield "SCB", vars(holder), "SCB"


def is_scale(name: str) -> bool:
    return ".quant_state." in name or name.endswith(".SCB")


def code_books(optimizer: Optimizer) -> dict[str, Tensor]:
    """What the bytes of 8-bit moments mean. They outlast the state, which a rollback to the first step empties."""
    books = getattr(optimizer, "__dict__", {}).get("name2qmap")
    return books if isinstance(books, dict) else {}
