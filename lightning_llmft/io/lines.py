"""The lines of a trace, compressed or not, up to where it was cut off."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_llmft.errors import ConfigurationError

LONGEST_LINE = 1_000_000
_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def lines_of(path: Path, on_cut: Callable[[str], None] | None = None) -> Iterator[str]:
    """Without their ends. A last line that has none is yielded too, since it may be whole."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(6)[:6]
            wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            stream = next((unpack(raw) for magic, unpack in _PACKED.items() if start.startswith(magic)), raw)
            with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace") as text:
                while line := text.readline(LONGEST_LINE):
                    if len(line) == LONGEST_LINE:
                        raise ConfigurationError(
                            f"{path} is no trace: a line is over {LONGEST_LINE:,} characters long."
                        )
                    if line := line.strip():
                        yield line
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError):
        if on_cut:
            on_cut(f"{path} is cut off or damaged, and was read up to there.")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror or error}.") from error
