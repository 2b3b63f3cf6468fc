"""Checksummed matrix products for any PyTorch model."""

from importlib import import_module
from typing import Any

from lightning_llmft.abft.findings import Detection
from lightning_llmft.abft.protection import Protection, protect

__all__ = ["Detection", "MatmulChecker", "Protection", "protect"]


def __getattr__(name: str) -> Any:
    """The callback needs Lightning, which inference need not import."""
    if name != "MatmulChecker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("lightning_llmft").MatmulChecker
