"""Versioned JSON Lines output."""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path

from lightning_llmft.errors import LLMFTWarning


class JsonLinesWriter:
    """Appends one record a line. A failure to write warns and never stops the run.

    The file is closed between records, so a kill loses nothing and the writer holds no handle.
    """

    def __init__(self, path: Path, version: int) -> None:
        self.path = path
        self._version = version
        self._failing = False
        self._line_checked = False

    def write(self, *records: Mapping[str, object]) -> None:
        rows = ({"version": self._version} | {key: _portable(row[key]) for key in row} for row in records)
        try:
            self._append(b"".join(json.dumps(row, allow_nan=False).encode() + b"\n" for row in rows))
        except OSError as error:
            self._line_checked = False
            if not self._failing:
                message = f"Cannot write {self.path} ({error}). Training goes on; records are lost until it works."
                warnings.warn(message, LLMFTWarning, stacklevel=2)
            self._failing = True
        else:
            self._failing = False

    def _append(self, line: bytes) -> None:
        if not self._line_checked:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self._ends_mid_line():
                line = b"\n" + line
            self._line_checked = True
        with self.path.open("ab") as file:
            file.write(line)

    def _ends_mid_line(self) -> bool:
        """A kill or a full disk can leave half a record, which must not swallow the next one."""
        if not self.path.is_file() or self.path.stat().st_size == 0:
            return False
        with self.path.open("rb") as file:
            file.seek(-1, 2)
            return file.read(1) != b"\n"


def _portable(value: object) -> object:
    # JSON has no NaN or infinity; float() reads these strings back.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
