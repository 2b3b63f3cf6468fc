"""What the processes under `llmft run` tell it: a small file for each kind of news, in a folder that it names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

FOLDER_VARIABLE = "LLMFT_RUN_NOTES"
Kind = Literal["started", "protected", "unprotected", "other_loop", "bad_device"]

# The loops that this process is protecting now.
loops = 0


def leave(kind: Kind, text: str, mode: str = "w") -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        # This host may not share the folder, which `llmft run` will say.
        with suppress(OSError), Path(folder, kind).open(mode, encoding="utf-8", errors="replace") as file:
            file.write(text)


@contextmanager
def protecting(rank: int) -> Iterator[None]:
    """Rank 0 leaves a line for each training run."""
    global loops
    leave("protected", "" if rank else "\n", "a")
    loops += 1
    try:
        yield
    finally:
        loops -= 1


def read(folder: Path, kind: Kind) -> str | None:
    try:
        return (folder / kind).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
