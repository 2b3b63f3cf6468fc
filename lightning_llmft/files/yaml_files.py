"""YAML files as people save them and mean them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import read_text

# Aliases can blow a short file up to any size.
MOST_VALUES, DEEPEST = 100_000, 32
TOO_LARGE = (
    f"it is too large or too deeply nested: the limits are {MOST_VALUES:,} values and {DEEPEST} levels, "
    "and no alias may refer to itself"
)
_MOST_MIB = 1
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: 1e-4 is one, 010 is ten, and 1:30:00 or a date is text."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"(?a)[-+]?\d+(_\d+)*$"), None)
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"(?a)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), None)
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def read_yaml(path: Path, noun: str) -> Any:
    text = read_text(path, _MOST_MIB)
    try:
        _keys(text)  # checks the size before anything is built
        return yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f", line {line}, holds a control character"
    except yaml.MarkedYAMLError as error:
        problem = f", line {error.problem_mark.line + 1}: {error.problem}" if error.problem_mark else f": {error}"
        if "alias" in f"{error.context} {error.problem}":
            problem += '. Put a pattern that starts with * in quotes, as in "*.mlp"'
        elif "\\t" in str(error.problem):
            problem += ". Indent with spaces, not tabs"
    except KeyError as error:
        problem = f": {error} does not fit its !! tag"
    except (ValueError, RecursionError) as error:
        problem = f" cannot be read: {TOO_LARGE if isinstance(error, RecursionError) else error}"
    raise ConfigurationError(f"The {noun} {path}{problem}.")


def _keys(text: str) -> list[tuple[str, int]]:
    """Every key, after those above it, with its line. Refuses a repeated key, and a document beyond the limits."""
    keys, budget = [], iter(range(MOST_VALUES))

    def visit(node: yaml.Node | None, above: str, depth: int) -> None:
        if next(budget, None) is None or depth > DEEPEST:
            raise ValueError(TOO_LARGE)
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            visit(item, above, depth + 1)
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a list or a mapping cannot be a key", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
            keys.append((above + key.value, key.start_mark.line + 1))
            visit(value, f"{above}{key.value}.", depth + 1)

    visit(yaml.compose(text, _Loader), "", 0)
    return keys


@contextmanager
def naming_lines(files: Sequence[Path], overridden: Sequence[str] = ()) -> Iterator[None]:
    """Adds to a complaint where the keys that it names are set, in files that ``read_yaml`` has read."""
    try:
        yield
    except ConfigurationError as error:
        named = re.findall(r"[`'\"]([\w.+]+)[`'\"]", re.sub(r"(?i)did you mean \S+", "", str(error)))
        endings, places = tuple(f".{name}" for name in named), []
        for file in dict.fromkeys(files):
            with suppress(ValueError, yaml.YAMLError):  # it has changed since
                found = [one for one in _keys(read_text(file, _MOST_MIB)) if f".{one[0]}".endswith(endings)]
                for key, line in dict.fromkeys(found):
                    if key not in overridden and not any(inner.startswith(f"{key}.") for inner, _ in found):
                        places.append(f"\n{file}, line {line}, sets `{key}`.")
        if not places:
            raise
        raise ConfigurationError(f"{error}{''.join(places[:10])}") from error.__cause__
