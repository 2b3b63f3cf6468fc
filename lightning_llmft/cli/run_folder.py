"""Gives each run a folder of its own, so that no result is ever overwritten."""

import re
from pathlib import Path

from lightning_llmft.errors import ConfigurationError


def run_numbers(out: Path) -> list[int]:
    return sorted(int(m[1]) for path in out.glob("version_*") if (m := re.fullmatch(r"version_(\d+)", path.name)))


def new_run_folder(out: Path) -> Path:
    """Makes the next ``version_N`` in ``out``."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        number = max(run_numbers(out), default=-1) + 1
        while True:
            folder = out / f"version_{number}"
            try:
                folder.mkdir()
                return folder
            except FileExistsError:  # Another run started at the same moment.
                number += 1
    except OSError as error:
        raise ConfigurationError(f"`out`: cannot make a folder in {out}: {error.strerror}.") from error
