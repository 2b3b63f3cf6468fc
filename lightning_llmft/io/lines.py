"""The lines of a trace, compressed or not, up to where it was cut off."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_llmft.core.errors import ConfigurationError

LONGEST_LINE = 1_000_000


def lines_of(path: Path, on_cut: Callable[[str], None] | None = None) -> Iterator[str]:
    """Without their ends. A last line that has none is yielded too, since it may be whole."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(2)[:2]
            wide = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            stream = gzip.GzipFile(fileobj=raw) if start == b"\x1f\x8b" else raw
            with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace") as text:
                while line := text.readline(LONGEST_LINE):
                    if len(line) == LONGEST_LINE:
                        raise ConfigurationError(
                            f"{path} is no trace: a line is over {LONGEST_LINE:,} characters long."
                        )
                    if line := line.strip():
                        yield line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        if on_cut:
            on_cut(f"{path} is cut off or damaged, and was read up to there.")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from error
