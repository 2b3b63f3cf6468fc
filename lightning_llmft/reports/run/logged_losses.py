"""The loss of a run whose event log has none, from what its trainer wrote beside that log."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import lines_of, read_text
from lightning_llmft.reports.run.records import Record, is_count, number

_COLUMNS = "train_loss_step", "train_loss", "train/loss_step", "train/loss", "loss_step", "loss"
_LARGEST_STATE_MIB = 200


def logged_losses(folder: Path) -> tuple[Path, dict[int, float]] | None:
    """The file, and its losses by step. One that cannot be read is passed over: the page then says that it has none."""
    checkpoints = [one for one in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", one.name)]
    checkpoints.sort(key=lambda one: -int(one.name.removeprefix("checkpoint-")))
    for file in (folder / "metrics.csv", *(one / "trainer_state.json" for one in (folder, *checkpoints))):
        with suppress(ConfigurationError, ValueError, RecursionError, csv.Error):
            if file.is_file() and (losses := dict(_of_table(file) if file.suffix == ".csv" else _of_state(file))):
                return file, losses
    return None


def _of_table(file: Path) -> Iterator[tuple[int, float]]:
    rows = csv.DictReader(lines_of(file))
    column = next((name for name in _COLUMNS if name in (rows.fieldnames or ())), None)
    for row in rows if column else ():
        step, loss = row.get("step") or "", number(row[column or ""])
        if step.isdecimal() and is_count(int(step)) and loss is not None:
            yield int(step), loss


def _of_state(file: Path) -> Iterator[tuple[int, float]]:
    for entry in map(Record, Record(json.loads(read_text(file, _LARGEST_STATE_MIB))).items("log_history")):
        if (step := entry.count("step")) and (loss := number(entry.fields.get("loss"))) is not None:
            yield step - 1, loss  # transformers counts a step once it is done
