"""Where the callbacks write: the terminal, the run's folder and the event log."""

import sys
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from lightning.pytorch import Trainer
from tqdm import tqdm

from lightning_llmft.core.errors import LLMFTWarning
from lightning_llmft.core.jsonl import JsonLinesWriter

EVENT_LOG_VERSION = 1


def say(message: str) -> None:
    """One line that does not garble a progress bar. A closed terminal is no reason to stop training."""
    try:
        tqdm.write(f"llmft: {message}", file=sys.stderr)
    except (OSError, ValueError):
        return


def run_folder(trainer: Trainer) -> Path:
    folder = trainer.log_dir or trainer.default_root_dir
    if "://" in folder:
        message = f"{folder} is not a local folder, so lightning_llmft writes its files to {Path.cwd()}."
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        return Path.cwd()
    return Path(folder)


class EventLog:
    def __init__(self, trainer: Trainer, path: Path | None) -> None:
        self._trainer = trainer
        self.path = path or run_folder(trainer) / "llmft-events.jsonl"
        self._writer = JsonLinesWriter(self.path, EVENT_LOG_VERSION)

    def write(self, event: str, /, **fields: object) -> None:
        self.write_all(event, [fields])

    def write_all(self, event: str, records: Iterable[dict[str, object]]) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        common: dict[str, object] = {"event": event, "time": time, "step": self._trainer.global_step}
        self._writer.write(*(common | fields for fields in records))
