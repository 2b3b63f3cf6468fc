"""The rows of a source: a file, or a Hugging Face data set from the hub, a folder or a Parquet file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import file_errors, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import read_text
from lightning_llmft.finetune.pretrained import could_be_hub_name, first_line
from lightning_llmft.finetune.rows import MOST_MIB, Row, is_tab_separated_header, json_rows, table_rows

DEFAULT_SOURCE = "pydoc_data"

_JSON = {".json", ".jsonl", ".ndjson"}
_TABLE = {".csv", ".tsv"}
_FILE = _JSON | _TABLE | {".txt", ".md", ".parquet"}


def read_rows(
    source: str, fields: Sequence[str] | None, encoding: str | None, subset: str | None, split: str, notes: list[str]
) -> Iterable[Row]:
    path = user_path(source)
    suffix = path.suffix.lower()
    with file_errors(source):
        exists = bool(source) and path.exists()
    if not exists and (suffix in _FILE or not could_be_hub_name(source)):
        raise ConfigurationError(f"There is no file or folder {source!r} (looked for {path.absolute()}).")
    if source != DEFAULT_SOURCE and (not exists or path.is_dir() or suffix == ".parquet"):
        return _dataset_rows(str(path) if exists else source, subset, split)
    if subset is not None or split != "train":
        raise ConfigurationError(f"{source}: `subset` and `split` apply to Hugging Face data sets only.")
    if source == DEFAULT_SOURCE:
        from pydoc_data.topics import topics

        return [Row(source, f"topic {name}", {"text": text}) for name, text in topics.items()]

    advice = "Save the file as UTF-8, or set `encoding` (cp1252 for a Western European Windows file)."
    text = read_text(path, MOST_MIB, encoding, advice)
    if suffix in _JSON | _TABLE and (fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)):
        text = fenced[1]  # Data pasted from a chat keeps its Markdown fence.
    if suffix in _JSON or (suffix not in _TABLE and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return json_rows(source, text)
    # A spreadsheet saved as text is a tab-separated table named .txt.
    if suffix in _TABLE or is_tab_separated_header(text.lstrip().partition("\n")[0], fields):
        return table_rows(source, text, fields, notes)
    return [Row(source, "line 1", {"text": text.lstrip("\n")})]


def _dataset_rows(source: str, subset: str | None, split: str) -> Iterator[Row]:
    try:
        dataset = _load(source, subset, split)
    except Exception as error:  # The hub, Arrow and the builders share no narrower base class.
        what = "the data set" if Path(source).exists() else "a file, folder or Hugging Face data set"
        cause = first_line(error.__cause__ or error)
        raise ConfigurationError(f"Cannot load {what} {source!r}: {cause}.") from error
    # The Arrow table holds the plain values: no image or audio column is decoded.
    table = dataset.with_format("arrow")[:]
    if table.nbytes > MOST_MIB << 20:
        raise ConfigurationError(
            f"{source}: the data set is over the limit of {MOST_MIB} MiB, as all data is held in "
            "memory. Take a part of it, as in `split: train[:10000]`."
        )
    for number, values in enumerate(table.to_pylist(), 1):
        yield Row.of(source, f"row {number}", _without_padding(values).items())


def _without_padding(value: Any, depth: int = 0) -> Any:
    """Arrow gives each object the keys of all the others, as nulls. Within a message, they would be learnt."""
    if isinstance(value, dict):
        return {key: _without_padding(one, depth + 1) for key, one in value.items() if one is not None or depth < 2}
    return [_without_padding(one, depth) for one in value] if isinstance(value, list) else value


def _load(source: str, subset: str | None, split: str) -> Any:
    import datasets  # slow to import

    path = Path(source)
    if path.is_file():
        return datasets.Dataset.from_parquet(source, split=split)
    if not ((path / "state.json").is_file() or (path / "dataset_dict.json").is_file()):
        return datasets.load_dataset(source, subset, split=split)
    saved = datasets.load_from_disk(source)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    parts = datasets.ReadInstruction.from_spec(split).to_absolute({k: len(v) for k, v in splits.items()})
    return datasets.concatenate_datasets([splits[p.splitname].select(range(p.from_, p.to)) for p in parts])
