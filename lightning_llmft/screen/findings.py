"""What a check found on a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_llmft.pytorch.operators import Operator


class WrongCall(NamedTuple):
    """One operator with its inputs, and one of its results as it was and as it should have been.

    Where the suspect device has computed ``right`` another way, either may be the wrong one, and ``exact`` decides.
    """

    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    wrong: Tensor
    right: Tensor
    result: int = 0
    has_majority: bool = True
    exact: Callable[[], np.ndarray] | None = None


class Finding(NamedTuple):
    """``check`` is ``repeat`` or ``identity``."""

    check: str
    text: str
    call: WrongCall | None = None


def shape_of(tensor: Tensor) -> str:
    """In ASCII, since schedulers cut a reason at any byte."""
    return "x".join(map(str, tensor.shape)) or "scalar"
