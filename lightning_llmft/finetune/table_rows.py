"""Reads CSV and its relatives. The header decides the delimiter, as prose defeats a sniffer."""

import csv
import io
from collections.abc import Iterator, Sequence

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import MAX_BYTES
from lightning_llmft.finetune.rows import Row, field_key, matching_layouts, no_layout

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 20  # lines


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
    usual_limit = csv.field_size_limit(MAX_BYTES)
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
