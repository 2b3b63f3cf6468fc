"""The project's one exception tree."""

from pathlib import Path


class LLMFTError(Exception):
    """Base of every error that this package raises."""


class ConfigurationError(LLMFTError, ValueError):
    """An argument, a config or a data file is wrong."""


class UnsupportedSetup(ConfigurationError):
    """The training set-up cannot be protected exactly. The message names the change that would work."""


class DamagedCheckpoint(ConfigurationError):
    """A checkpoint is cut short, or does not match its checksums."""


class UnrecoverableFault(LLMFTError):
    """The run was stopped.

    Attributes:
        checkpoint: The last good state, where one could be saved.
        exit_code: 75 (``EX_TEMPFAIL``) after a ``persistent`` verdict, which other hardware may cure; else 1.
    """

    def __init__(self, message: str, checkpoint: Path | None = None, *, persistent: bool = False) -> None:
        super().__init__(message)
        self.checkpoint = checkpoint
        self.exit_code = 75 if persistent else 1


class UnrepeatableStep(UnsupportedSetup, UnrecoverableFault):
    """A refusal in mid-run, which leaves a checkpoint as any other stop does."""

    def __init__(self, message: str, checkpoint: Path | None = None) -> None:
        UnrecoverableFault.__init__(self, message, checkpoint)


class LLMFTWarning(UserWarning):
    """Something that the user should know, which does not stop the run."""
