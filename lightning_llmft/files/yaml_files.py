"""YAML files as people save them and mean them."""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import decode

LARGEST_FILE = 1_000_000
# Aliases can blow a short file up to any size.
MOST_VALUES, DEEPEST = 100_000, 32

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


def read_yaml(path: Path, noun: str) -> Any:
    with _explained(path, noun):
        _require_small(text := _text_of(path))
        return yaml.load(text, _Loader)


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(LARGEST_FILE + 1)
    if len(raw) > LARGEST_FILE:
        raise ValueError("it is over the limit of 1 MB")
    return decode(raw, path)


@contextmanager
def naming_lines(files: Sequence[Path], overridden: Sequence[str] = ()) -> Iterator[None]:
    """Adds to a complaint where the keys that it names are set, in files that ``read_yaml`` has read."""
    try:
        yield
    except ConfigurationError as error:
        named = re.findall(r"[`'\"]([\w.+]+)[`'\"]", re.sub(r"(?i)did you mean \S+", "", str(error)))
        places = {
            f"\n{file}, line {line}, sets `{key}`.": None
            for file in files
            for key, line in _innermost(file, named)
            if key not in overridden
        }
        if not places:
            raise
        raise ConfigurationError(f"{error}{''.join(list(places)[:10])}") from error.__cause__


def _innermost(file: Path, names: list[str]) -> list[tuple[str, int]]:
    try:
        keys = list(_keys(yaml.compose(_text_of(file), _Loader), ""))
    except (OSError, ValueError, yaml.YAMLError):  # it has changed since
        return []
    found = [(key, line) for key, line in keys if any(f".{key}".endswith(f".{name}") for name in names)]
    return [(key, line) for key, line in found if not any(other.startswith(f"{key}.") for other, _ in found)]


def _keys(node: yaml.Node | None, above: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield f"{above}{key.value}", key.start_mark.line + 1
            yield from _keys(value, f"{above}{key.value}.")
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _keys(item, above)


def _require_small(text: str) -> None:
    """From the parser's events, so that nothing is built or followed."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MOST_VALUES  # until it is closed, an alias to it is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MOST_VALUES or len(opened) > DEEPEST:
            problem = (
                f"it is too large or too deeply nested: the limits are {MOST_VALUES:,} values and {DEEPEST} levels"
            )
            problem += ", and no alias may refer to itself"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


@contextmanager
def _explained(path: Path, noun: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"Cannot read the {noun} {path}: {error.strerror}.") from None
    except ConfigurationError:
        raise
    except yaml.reader.ReaderError as error:
        line = str(_text_of(path).count("\n", 0, error.position) + 1)
        raise ConfigurationError(f"The {noun} {path}, line {line}, holds a control character.") from None
    except KeyError as error:
        raise ConfigurationError(f"The {noun} {path}: {error} does not fit its !! tag.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ""
        if "alias" in f"{error.context} {error.problem}":
            hint = ' Put a pattern that starts with * in quotes, as in "*.mlp".'
        elif "\\t" in str(error.problem):
            hint = " Indent with spaces, not tabs."
        raise ConfigurationError(f"The {noun} {path}{line}: {error.problem}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"The {noun} {path} cannot be read: {error}.") from None
