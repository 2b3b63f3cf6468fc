"""Turns a file's bytes into text with plain line ends."""

import codecs
from pathlib import Path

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
