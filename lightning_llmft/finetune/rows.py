"""The rows of JSON Lines and CSV files, and the field names that they are recognised by."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_llmft.arguments import suggestion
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
# The worse answer of a preference pair, and the better one: in TRL, ms-swift, LlamaFactory and OpenAI's format.
REJECTED = ("rejected", "rejected_response", "rejected_messages", "response_rejected", "non_preferred_output")
_CHOSEN = ("chosen", "chosen_response", "chosen_messages", "response_chosen")
_PROMPTS = ("system", "conversations", "messages", "prompt", "question", "instruction", "input")
MOST_MIB, MAX_DEPTH = 256, 32

_GAP = re.compile(r"[\s,]*")
_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 20  # lines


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

    def json(self, what: str, text: str) -> Any:
        """The value of a string in this row that holds JSON."""
        try:
            value, end = decode_json(text := text.strip())
        except ValueError as error:
            raise self.error(f"in {what}, {error}") from error
        if end < len(text):
            raise self.error(f"in {what}, text follows the JSON")
        return value


def is_blank(value: Any) -> bool:
    """pandas writes a blank as NaN."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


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
        return f"there is no field {missing!r}{suggestion(field_key(missing), keys)}; the fields are {found}"
    if any(key in keys for key in REJECTED):
        return preference_pair(keys)
    return (
        f"the fields are {found}, but text, messages, prompt and response, question and answer, or "
        "instruction and output were expected. Name others with `fields`, as in [body] or [query, reply]"
    )


def preference_pair(keys: Collection[str]) -> str:
    cause = "this is a preference pair, and `llmft fit` does not train on preferences as DPO does"
    if chosen := [key for key in _CHOSEN if key in keys]:
        prompts = [key for key in _PROMPTS if key in keys]
        layout = [*(key for key in prompts if key != "messages" or "prompt" not in keys), chosen[0]]
    else:  # ms-swift keeps the better answer where any other row does
        layout = [*next(iter(matching_layouts(keys, None)), ())]
    return cause + f". To learn the chosen answers alone, set `fields` to [{', '.join(layout)}]" * bool(layout)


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


class _Number(str):
    """Numbers stay as written: an answer of 1.50 is the text "1.50"."""


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_float=_Number, parse_int=_Number)


def with_numbers(value: Any) -> Any:
    """For what is written as JSON again, such as a tool call's arguments."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    # Python refuses to read an integer of thousands of digits.
    return json.loads(value) if isinstance(value, _Number) and len(value) < 1000 else value


def table_rows(source: str, text: str, fields: Sequence[str] | None, notes: list[str]) -> Iterator[Row]:
    """Yields the rows, and says in ``notes`` which lines with content were not rows."""
    if not text.strip():
        return
    lines = text.split("\n", _HEADER_WITHIN)
    at, delimiter = _find_header(source, lines[:_HEADER_WITHIN], fields)
    header = _keys(lines[at], delimiter)
    width = max(index + 1 for index, key in enumerate(header) if key)
    if len(header) == 1:
        # A spreadsheet that separates with semicolons leaves the commas of a single column unquoted.
        delimiter = _NO_DELIMITER
        notes.append(f"The header on line {at + 1} has one column, so rows are not split.")
    if any(line.strip(_DELIMITERS + " ") and not line.startswith("sep=") for line in lines[:at]):
        notes.append(f"Skipped what is above the header on line {at + 1}.")

    repeated = 0
    for line, cells in _records(source, "\n".join(lines[at + 1 :]), delimiter, at + 2):
        if not any(cell.strip() for cell in cells):
            continue
        if [field_key(cell) for cell in cells] == header:
            repeated += 1
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ConfigurationError(
                f"{source}, line {line}: the header has {width} columns and this row has {len(cells)}. "
                f"Put a value in double quotes if it holds {delimiter!r} or a line break."
            )
        yield Row.of(source, f"line {line}", (pair for pair in zip(header, cells, strict=False) if pair[0]))
    if repeated:
        notes.append(f"Skipped repeats of the header: {repeated}.")


def is_tab_separated_header(line: str, fields: Sequence[str] | None) -> bool:
    return "\t" in line and bool(matching_layouts(_keys(line, "\t"), fields))


def _find_header(source: str, lines: list[str], fields: Sequence[str] | None) -> tuple[int, str]:
    for at, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if matching_layouts(_keys(line, delimiter), fields):
                return at, delimiter
    at = next((at for at, line in enumerate(lines) if line.strip() and not line.startswith("sep=")), 0)
    keys = max((_keys(lines[at], delimiter) for delimiter in _DELIMITERS), key=len)
    raise ConfigurationError(f"{source}, line {at + 1}: {no_layout(keys, fields)}.")


def _keys(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [field_key(cell) for cell in cells]


def _records(source: str, text: str, delimiter: str, first_line: int) -> list[tuple[int, list[str]]]:
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = [], first_line
    usual_limit = csv.field_size_limit(MOST_MIB << 20)
    try:
        for cells in reader:
            records.append((line, cells))
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ConfigurationError(
            f"{source}, line {line}: a quoted value does not end at the end of its cell ({error}). "
            'Inside double quotes, write a double quote as "".'
        ) from error
    finally:
        csv.field_size_limit(usual_limit)
    return records
