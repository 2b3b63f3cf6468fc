"""Where the commands' output goes: each run into a new folder, so that none is overwritten, and warnings."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_llmft.arguments import file_errors
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.text import printable, say

# Lightning's advice about things that the commands do on purpose.
_NOISE = (
    "LightningCLI's args parameter",
    "Experiment logs directory .* exists and is not empty",
    "The dirpath has changed",
    "Total length of `DataLoader` across ranks is zero",
    ".* does not have many workers",
    ".*LeafSpec",
)


def run_numbers(out: Path) -> list[int]:
    return sorted(int(m[1]) for path in out.glob("version_*") if (m := re.fullmatch(r"version_(\d+)", path.name)))


def new_run_folder(out: Path) -> Path:
    """Makes the next ``version_N`` in ``out``."""
    with file_errors(f"`out`: cannot make a folder in {out}"):
        out.mkdir(parents=True, exist_ok=True)
        number = max(run_numbers(out), default=-1) + 1
        while True:
            with suppress(FileExistsError):  # another run started at the same moment
                (folder := out / f"version_{number}").mkdir()
                return folder
            number += 1


@contextmanager
def without_noise() -> Iterator[None]:
    with warnings.catch_warnings():
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Each as one line, without the place in the source."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", LLMFTWarning)
        warnings.showwarning = lambda text, *_, **__: say(f"warning: {printable(str(text))}")
        yield
