"""From a plan made in Python to plain values."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from os import PathLike
from typing import Any

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.yaml_files import DEEPEST, MOST_VALUES


def plain_values(plan: Any) -> Any:
    """Classes and functions become their import paths, because workers are processes of their own."""
    budget = iter(range(MOST_VALUES))

    def convert(value: Any, place: str, depth: int) -> Any:
        if next(budget, None) is None or depth > DEEPEST:
            raise ConfigurationError("The plan is too large or too deeply nested. Does an alias refer to itself?")
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
        if isinstance(value, PathLike):
            return str(value)
        if isinstance(value, Mapping):
            return {key: convert(inner, f"{place}.{key}".lstrip("."), depth + 1) for key, inner in value.items()}
        if isinstance(value, list | tuple | range):
            return [convert(inner, place, depth + 1) for inner in value]
        if callable(value) and "<" not in getattr(value, "__qualname__", "<"):
            return f"{value.__module__}.{value.__qualname__}"
        raise ConfigurationError(
            f"The plan's `{place}` is a {type(value).__name__}, which a worker process cannot be given. Use plain "
            "values, and classes or functions from the top level of a module."
        )

    return convert(plan, "", 0)
