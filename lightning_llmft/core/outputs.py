"""The main tensor in whatever a module returns."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def _main_key(output: Any) -> Any:
    entries = output.items() if isinstance(output, Mapping) else enumerate(output)
    return next((key for key, value in entries if isinstance(value, Tensor) and value.is_floating_point()), None)


def main_output(output: Any) -> Tensor | None:
    """The output itself, or the first floating-point tensor of a tuple, list or mapping."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, tuple | list | Mapping) and (key := _main_key(output)) is not None:
        return output[key]
    return None


def with_main_output(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """``output`` with ``change`` applied to its main tensor."""
    if main_output(output) is None:
        return output
    if isinstance(output, Tensor):
        return change(output)
    key = _main_key(output)
    changed = list(output) if isinstance(output, tuple) else copy.copy(output)
    changed[key] = change(output[key])
    if not isinstance(output, tuple):
        return changed
    kind: Any = type(output)
    return kind(*changed) if hasattr(output, "_fields") else kind(changed)
