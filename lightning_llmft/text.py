"""Numbers, lists and lines for the user."""

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tqdm import tqdm


def times(ratio: float) -> str:
    if ratio >= 1e6:
        return f"{ratio:.1e}×"
    return f"{float(f'{ratio:.2g}'):,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    items = list(names)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def first_line(error: BaseException, most: int = 200) -> str:
    return str(error).strip().partition("\n")[0][:most]


def printable(text: str) -> str:
    """With control characters spelt out, so that a terminal does not obey them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table whose lines are never wrapped, so that other tools can read it."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class _TerminalHandler(logging.Handler):
    """Lines that do not garble a progress bar. A closed terminal is no reason to stop training."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):
            tqdm.write(f"llmft: {self.format(record)}", file=sys.stderr)


_log = logging.getLogger("lightning_llmft")
_log.addHandler(_TerminalHandler())
_log.setLevel(_log.level or logging.INFO)
_log.propagate = False


def say(message: str, level: int = logging.INFO) -> None:
    """Only our logger's own level silences it: scripts call ``logging.disable`` to quieten other libraries."""
    if level >= _log.getEffectiveLevel():
        _log.callHandlers(_log.makeRecord(_log.name, level, __file__, 0, message, (), None))
