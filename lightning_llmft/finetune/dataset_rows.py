"""Reads a Hugging Face data set from the hub, a folder or a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import MAX_BYTES
from lightning_llmft.finetune.hub import first_line
from lightning_llmft.finetune.rows import Row


def dataset_rows(source: str, subset: str | None, split: str) -> Iterator[Row]:
    try:
        dataset = _load(source, subset, split)
    except Exception as error:  # The hub, Arrow and the builders share no narrower base class.
        what = "the data set" if Path(source).exists() else "a file, folder or Hugging Face data set"
        cause = first_line(error.__cause__ or error)
        raise ConfigurationError(f"Cannot load {what} {source!r}: {cause}.") from error
    # The Arrow table holds the plain values: no image or audio column is decoded.
    table = dataset.with_format("arrow")[:]
    if table.nbytes > MAX_BYTES:
        raise ConfigurationError(
            f"{source}: the data set is over the limit of {MAX_BYTES >> 20} MiB, as all data is held in "
            "memory. Take a part of it, as in `split: train[:10000]`."
        )
    for number, values in enumerate(table.to_pylist(), 1):
        yield Row.of(source, f"row {number}", values.items())


def _load(source: str, subset: str | None, split: str) -> Any:
    path = Path(source)
    if path.is_file():
        return datasets.Dataset.from_parquet(source, split=split)
    if not ((path / "state.json").is_file() or (path / "dataset_dict.json").is_file()):
        return datasets.load_dataset(source, subset, split=split)
    saved = datasets.load_from_disk(source)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    parts = datasets.ReadInstruction.from_spec(split).to_absolute({k: len(v) for k, v in splits.items()})
    return datasets.concatenate_datasets([splits[p.splitname].select(range(p.from_, p.to)) for p in parts])
