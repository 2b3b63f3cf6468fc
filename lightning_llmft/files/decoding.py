"""Users' files as text: whole, or line by line."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import file_errors
from lightning_llmft.errors import ConfigurationError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
LONGEST_LINE = 1_000_000
COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def read_text(path: Path, most_mib: int, encoding: str | None = None, advice: str = "Save the file as UTF-8.") -> str:
    """With plain line ends. ``encoding`` is for a file that has no byte-order mark."""
    with file_errors(f"Cannot read {path}"), path.open("rb") as file:
        raw = file.read((most_mib << 20) + 1)
    if len(raw) > most_mib << 20:
        raise ConfigurationError(f"{path}: the file is over the limit of {most_mib} MiB, as it is held in memory.")
    if raw.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF-")):
        raise ConfigurationError(f"{path}: not a text file. Unpack an archive; export a spreadsheet as CSV.")
    found = json.detect_encoding(raw)
    form = found if found in _MARKED else encoding or found
    try:
        text = raw.decode(form)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(form, "replace").count("\n") + 1
        byte = error.object[error.start]
        raise ConfigurationError(f"{path}, line {line}: byte 0x{byte:02x} is not valid {form}. {advice}") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigurationError(f"{path}, line {line}: a NUL byte, so the file is damaged or is not UTF-8. {advice}")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` keep a byte-order mark at each seam; DOS tools end a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def lines_of(path: Path, on_cut: Callable[[str], None] | None = None) -> Iterator[str]:
    """Of a trace, compressed or not, up to where it was cut off. A last line without an end may be whole."""
    with file_errors(f"Cannot read {path}"), path.open("rb") as raw:
        try:
            stream = next((unpack(raw) for magic, unpack in COMPRESSED.items() if raw.peek().startswith(magic)), raw)
            with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace") as text:
                while line := text.readline(LONGEST_LINE):
                    if len(line) == LONGEST_LINE:
                        raise ConfigurationError(f"{path} is no trace: a line has over {LONGEST_LINE:,} characters.")
                    if line := line.strip():
                        yield line
        except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError):
            if on_cut:
                on_cut(f"{path} is cut off or damaged, and was read up to there.")
