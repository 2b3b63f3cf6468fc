"""Small files that are written whole or not at all, and the versioned JSON in them."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.text import byte_size

LARGEST_DOCUMENT = 100_000_000


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """A kill leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            raw = file.read(LARGEST_DOCUMENT + 1)
        if len(raw) > LARGEST_DOCUMENT:
            raise ValueError(f"it is larger than {byte_size(LARGEST_DOCUMENT)}")
        document = json.loads(raw)
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise ConfigurationError(f"Cannot read {path}: {error}.") from error
    return of_kind(path, document, kind, version)


def of_kind(path: Path, document: object, kind: str, version: int) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != kind or type(document.get("version")) is not int:
        raise ConfigurationError(f"{path} is no {kind}.")
    if document["version"] > version:
        raise ConfigurationError(f"{path} has version {document['version']}. Upgrade lightning-llmft.")
    return document
