"""The project's one exception tree."""

from pathlib import Path


class LLMFTError(Exception):
    """Base of every error that this package raises."""


class ConfigurationError(LLMFTError, ValueError):
    """An argument, a config or a data file is wrong."""


class UnsupportedSetup(ConfigurationError):
    """The training set-up cannot be protected exactly. The message names the change that would work."""


class UnrecoverableFault(LLMFTError):
    """The run was stopped. ``checkpoint`` is the last good state, where one could be saved."""

    def __init__(self, message: str, checkpoint: Path | None = None) -> None:
        super().__init__(message)
        self.checkpoint = checkpoint


class LLMFTWarning(UserWarning):
    """Something that the user should know, which does not stop the run."""
