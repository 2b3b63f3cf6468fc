"""What every reader yields, and the field names that rows are recognised by."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_llmft.errors import ConfigurationError

# One name is a text or a chat. Of several, the last is the response and the others make up the prompt.
_LAYOUTS = [
    ("text",),
    ("messages",),
    ("conversations",),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("question", "response"),
    ("context", "question", "answer"),
    ("input", "output"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("instruction", "input", "output"),
    ("instruction", "input", "response"),
    ("instruction", "context", "response"),
]


@dataclass(frozen=True, slots=True)
class Row:
    source: str
    position: str  # "line 7" in a file, "row 7" in a data set
    values: dict[str, Any]  # by field_key

    @classmethod
    def of(cls, source: str, position: str, pairs: Iterable[tuple[str, Any]]) -> "Row":
        row = cls(source, position, {})
        for name, value in pairs:
            if field_key(name) in row.values:
                raise row.error(f"the field {name!r} appears twice")
            row.values[field_key(name)] = value
        return row

    def error(self, cause: str) -> ConfigurationError:
        return ConfigurationError(f"{self.source}, {self.position}: {cause}.")


def field_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def matching_layouts(keys: Collection[str], fields: Sequence[str] | None) -> list[tuple[str, ...]]:
    """The ways to read a row with these keys, leaving out any that is only part of another."""
    known = [tuple(map(field_key, fields))] if fields else _LAYOUTS
    found = [layout for layout in known if all(key in keys for key in layout)]
    return [layout for layout in found if not any(set(layout) < set(other) for other in found)]


def no_layout(keys: Collection[str], fields: Sequence[str] | None) -> str:
    """Why nothing matched, and what to do about it."""
    found = ", ".join(repr(key[:40]) for key in list(keys)[:12]) or "none"
    if fields:
        missing = next(name for name in fields if field_key(name) not in keys)
        near = difflib.get_close_matches(field_key(missing), keys, n=1)
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        return f"there is no field {missing!r}{hint}; the fields are {found}"
    return (
        f"the fields are {found}, but text, messages, prompt and response, question and answer, or "
        "instruction and output were expected. Name others with `fields`, as in [body] or [query, reply]"
    )
