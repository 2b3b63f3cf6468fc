"""Users' files as text: whole, or line by line."""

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

MAX_BYTES = 256 * 2**20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
LONGEST_LINE = 1_000_000
_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def read_text(path: Path, encoding: str | None) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"{path}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise ConfigurationError(
            f"{path}: the file is over the limit of {MAX_BYTES >> 20} MiB, as all data is held in memory."
        )
    advice = "Save the file as UTF-8, or set `encoding` (cp1252 for a Western European Windows file)."
    return decode(raw, path, encoding, advice)


def decode(raw: bytes, path: Path, encoding: str | None = None, advice: str = "Save the file as UTF-8.") -> str:
    if raw.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF-")):
        raise ConfigurationError(f"{path}: not a text file. Unpack an archive; export a spreadsheet as CSV.")
    marked = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
    encoding = marked or encoding or _unmarked_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigurationError(
            f"{path}, line {line}: byte 0x{raw[error.start]:02x} is not valid {encoding}. {advice}"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigurationError(f"{path}, line {line}: a NUL byte, so the file is damaged or is not text.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` keep a byte-order mark at each seam; DOS tools end a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _unmarked_encoding(raw: bytes) -> str:
    """Text holds no NULs, so NULs in every other byte are the high halves of UTF-16."""
    even, odd = raw[:4096:2].count(0), raw[1:4096:2].count(0)
    if max(even, odd) > min(len(raw), 4096) / 8 and abs(even - odd) > max(even, odd) / 2:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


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
