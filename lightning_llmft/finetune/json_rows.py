"""Reads JSON Lines, and the JSON arrays and indented objects that get saved under that name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.finetune.rows import Row

MAX_DEPTH = 32

_GAP = re.compile(r"[\s,]*")
_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"


def json_rows(source: str, text: str) -> Iterator[Row]:
    end = len(text.rstrip())
    start = len(text) - len(text.lstrip())
    if text.startswith("[", start) and text.endswith("]", 0, end):
        # Decoding an array's items one by one gives each its line number.
        start, end = start + 1, end - 1
    line, counted = 1, 0
    while (gap := _GAP.match(text, start)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            if text[start] != "{":
                found = text[start : start + 30].partition("\n")[0]
                raise ValueError(f'expected an object such as {{"text": "..."}}, found {found!r}')
            value, start = decode_json(text, start)
        except ValueError as error:
            raise ConfigurationError(f"{source}, line {line}: {error}.") from error
        yield Row.of(source, f"line {line}", value.items())


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at ``start`` and where it ends. Raises ValueError with a cause that is fit to show."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ValueError(f"invalid JSON: {cause} (at line {error.lineno}, column {error.colno})") from error
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return value, end
    raise ValueError(_TOO_DEEP)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the field {key!r} appears twice")
        result[key] = value
    return result


# Numbers stay as written: an answer of 1.50 is the text "1.50".
_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_float=str, parse_int=str)
