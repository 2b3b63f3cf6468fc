"""Chooses the reader for a source."""

import re
from collections.abc import Iterable, Sequence

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import read_text
from lightning_llmft.finetune.hub import could_be_hub_name
from lightning_llmft.finetune.json_rows import json_rows
from lightning_llmft.finetune.rows import Row
from lightning_llmft.finetune.table_rows import is_tab_separated_header, table_rows

DEFAULT_SOURCE = "pydoc_data"

_JSON = {".json", ".jsonl", ".ndjson"}
_TABLE = {".csv", ".tsv"}
_FILE = _JSON | _TABLE | {".txt", ".md", ".parquet"}


def read_rows(
    source: str,
    *,
    fields: Sequence[str] | None,
    encoding: str | None,
    subset: str | None,
    split: str,
    notes: list[str],
) -> Iterable[Row]:
    path = user_path(source)
    suffix = path.suffix.lower()
    try:
        exists = bool(source) and path.exists()
    except OSError as error:
        raise ConfigurationError(f"{source}: {error.strerror}.") from error
    if not exists and (suffix in _FILE or not could_be_hub_name(source)):
        raise ConfigurationError(f"There is no file or folder {source!r} (looked for {path.absolute()}).")
    if source != DEFAULT_SOURCE and (not exists or path.is_dir() or suffix == ".parquet"):
        from lightning_llmft.finetune.dataset_rows import dataset_rows  # datasets is slow to import.

        return dataset_rows(str(path) if exists else source, subset, split)
    if subset is not None or split != "train":
        raise ConfigurationError(f"{source}: `subset` and `split` apply to Hugging Face data sets only.")
    if source == DEFAULT_SOURCE:
        from pydoc_data.topics import topics

        return [Row(source, f"topic {name}", {"text": text}) for name, text in topics.items()]

    text = read_text(path, encoding)
    if suffix in _JSON | _TABLE and (fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)):
        text = fenced[1]  # Data pasted from a chat keeps its Markdown fence.
    if suffix in _JSON or (suffix not in _TABLE and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return json_rows(source, text)
    # A spreadsheet saved as text is a tab-separated table named .txt.
    if suffix in _TABLE or is_tab_separated_header(text.lstrip().partition("\n")[0], fields):
        return table_rows(source, text, fields, notes)
    return [Row(source, "line 1", {"text": text.lstrip("\n")})]
