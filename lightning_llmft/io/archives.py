"""Unpacks the traces in a tar or zip archive, and names the kinds of archive that cannot be read."""

import gzip
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from lightning_llmft.arguments import file_errors
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import COMPRESSED
from lightning_llmft.io.tally import warn_of_gap
from lightning_llmft.text import byte_size, listed

ARCHIVE_NAME = re.compile(r"\.(tar(\.\w+)?|t[gx]z|tbz2?|zip|zst|tzst|7z|rar|lz4)$", re.IGNORECASE)
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_ZIP = b"PK\x03\x04"
_FOREIGN = {b"\x28\xb5\x2f\xfd": "Zstandard", b"7z\xbc\xaf": "7-Zip", b"Rar!": "RAR", b"\x04\x22\x4d\x18": "LZ4"}
# Enough to know a member by, since it holds a whole block of bzip2.
_HEAD = 2**20
_CHUNK = 2**16


@contextmanager
def decompressed(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:
        yield next((unpack(raw) for magic, unpack in COMPRESSED.items() if raw.peek().startswith(magic)), raw)


def head_of(path: Path, size: int = tarfile.BLOCKSIZE) -> bytes:
    """Its first bytes, decompressed."""
    head = b""
    # bzip2 has no error of its own.
    with file_errors(f"Cannot read {path}"), decompressed(path) as file, suppress(*DAMAGE, OSError):
        while chunk := file.read1(size - len(head)):
            head += chunk
    return head


def is_archive(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "replace")
    except tarfile.HeaderError:
        return head[257:262] == b"ustar" or head.startswith((_ZIP, *_FOREIGN))
    return True


def unpack(archive: Path, folder: Path, is_wanted: Callable[[Path], object], gaps: list[str]) -> list[Path]:
    """Only plain files are written, and only below ``folder``. ``is_wanted`` sees the beginning of each."""
    head = head_of(archive)
    if form := _FOREIGN.get(head[:4]):
        raise ConfigurationError(f"{archive} is packed by {form}. Unpack it, and name what comes out.")
    files: dict[Path, None] = {}
    links: list[str] = []
    room = left = shutil.disk_usage(folder).free // 2
    advice = "Unpack it yourself, or name a roomier folder in TMPDIR."
    with file_errors(f"Cannot unpack {archive}", advice):
        try:
            for name, member in (_zipped if head.startswith(_ZIP) else _tarred)(archive, links):
                steps = [step for step in PurePosixPath(name.replace("\\", "/")).parts if step.strip("/.")]
                if not steps or steps[-1].startswith("."):
                    continue
                (path := folder.joinpath(*steps)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb", buffering=0) as file:
                    files[path] = None
                    while chunk := member.read1(_CHUNK):
                        if (left := left - file.write(chunk)) < 0:
                            raise ConfigurationError(f"{archive} unpacks to over {byte_size(room)}. {advice}")
                        if file.tell() - len(chunk) < _HEAD <= file.tell() and not is_wanted(path):
                            break
                if not is_wanted(path):
                    left += path.stat().st_size
                    path.unlink()
                    del files[path]
        except DAMAGE as error:
            if not files:
                raise ConfigurationError(f"The archive {archive} is cut off or damaged ({error}).") from error
            warn_of_gap(gaps, f"The archive {archive} is cut off or damaged, and was read up to there.")
    if links:
        gaps.append(f"Links in {archive} were not followed: {listed(links)}.")
    return sorted(files)


def _zipped(archive: Path, links: list[str]) -> Iterator[tuple[str, Any]]:
    with decompressed(archive) as stream, zipfile.ZipFile(stream) as members:
        for entry in members.infolist():
            if stat.S_ISLNK(entry.external_attr >> 16):
                links.append(entry.filename)
            elif not entry.is_dir():
                try:
                    member = members.open(entry)
                except RuntimeError as error:
                    cause = "a password" if entry.flag_bits & 1 else "a rare compression method"
                    raise ConfigurationError(f"{archive} has {cause}. Unpack it, and name what comes out.") from error
                with member:
                    yield entry.filename, member


def _tarred(archive: Path, links: list[str]) -> Iterator[tuple[str, Any]]:
    with decompressed(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as members:
        for entry in members:
            if entry.isfile():
                yield entry.name, members.extractfile(entry)
            elif entry.issym() or entry.islnk():
                links.append(entry.name)
        # tarfile takes a cut or damaged header for the end. A true end is padded with zeros, and has a checksum.
        if not (padding := stream.read(_HEAD)) or any(padding):
            raise tarfile.ReadError("its end is missing")
