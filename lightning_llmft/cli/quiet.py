"""Keeps Lightning's advice about things that the commands do on purpose off the terminal."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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
