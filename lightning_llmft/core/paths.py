"""Paths that users give."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. ``Path.expanduser`` would raise on a file named ``~notes.csv``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
