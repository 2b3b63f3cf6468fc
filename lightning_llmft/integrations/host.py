"""What the callbacks need from a framework, beside the engine's ``Loop``."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.pytorch.collectives import Collectives


class Host(Protocol):
    """Attributes:
    folder: Of this run's logs.
    root: Of what outlasts a restart.
    """

    collectives: Collectives
    folder: Path
    root: Path

    @property
    def step(self) -> int: ...

    @property
    def is_logging_step(self) -> bool: ...

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Straight to the framework's loggers, leaving what the run itself logs as it is."""


def local_folder(folder: object) -> Path:
    if "://" in str(folder):
        message = f"{folder} is not a local folder, so lightning_llmft writes its files to {Path.cwd()}."
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        return Path.cwd()
    return user_path(str(folder))


def warn_of_refused_checkpoint(path: object) -> None:
    warnings.warn(f"{path} was not written, because the state is not known to be good.", LLMFTWarning, stacklevel=3)
