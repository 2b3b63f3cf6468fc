"""What a check found on a device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_llmft.pytorch.operators import Operator


class WrongCall(NamedTuple):
    """One operator with its inputs, and its results as they were and as they should have been."""

    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    wrong: list[Tensor]
    right: list[Tensor]


class Finding(NamedTuple):
    """``check`` is ``repeat`` or ``identity``."""

    check: str
    text: str
    call: WrongCall | None = None


def shape_of(tensor: Tensor) -> str:
    """In ASCII, since schedulers cut a reason at any byte."""
    return "x".join(map(str, tensor.shape)) or "scalar"
