"""From a YAML file, or a mapping made in Python, to plain values."""

import math
import re
from collections.abc import Hashable, Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from lightning_llmft.core.errors import ConfigurationError
from lightning_llmft.core.yaml_files import DEEPEST, MOST_VALUES, read_yaml_text, yaml_errors

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: 1e-4 is one, 010 is ten, and 1:30:00 or a date is text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$", re.ASCII), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$", re.ASCII), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def read_plan_file(path: Path) -> Any:
    text = read_yaml_text(path, "plan")
    with yaml_errors(path, "plan"):
        return yaml.load(text, _Loader)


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
