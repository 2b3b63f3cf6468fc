"""Which warnings the commands show, and how."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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
