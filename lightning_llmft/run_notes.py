"""What the processes under `llmft run` tell it: a small file for each kind of news, in a folder that it names."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

FOLDER_VARIABLE = "LLMFT_RUN_NOTES"
Kind = Literal["started", "protected", "unprotected", "bad_device"]

left: set[Kind] = set()


def leave(kind: Kind, text: str = "") -> None:
    left.add(kind)
    if folder := os.environ.get(FOLDER_VARIABLE):
        with suppress(OSError):  # this host does not share the folder, which `llmft run` will say
            Path(folder, kind).write_text(text, encoding="utf-8")


def read(folder: Path, kind: Kind) -> str | None:
    try:
        return (folder / kind).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
