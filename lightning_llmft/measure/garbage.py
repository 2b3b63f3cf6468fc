"""Keeps short-lived objects from setting off Python's full collections, which take longer than a step's checks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """For code that makes several objects for each tensor and no cycles. A collection would count them as lasting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
