"""The text of a YAML file as people save it, with its syntax and its size checked."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from lightning_llmft.core.errors import ConfigurationError

LARGEST_FILE = 1_000_000
# Aliases can blow a short file up to any size.
MOST_VALUES, DEEPEST = 100_000, 32


def read_yaml_text(path: Path, noun: str) -> str:
    with yaml_errors(path, noun):
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
        if len(raw) > LARGEST_FILE:
            raise ValueError("it is over the limit of 1 MB")
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        _require_small(text)
    return text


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
def yaml_errors(path: Path, noun: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"Cannot read the {noun} {path}: {error.strerror}.") from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise ConfigurationError(f"The {noun} {path} is not UTF-8 text. Save it as UTF-8.") from None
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
