"""Small versioned JSON files."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.text import byte_size

LARGEST_DOCUMENT = 100_000_000


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            raw = file.read(LARGEST_DOCUMENT + 1)
        if len(raw) > LARGEST_DOCUMENT:
            raise ValueError(f"it is larger than {byte_size(LARGEST_DOCUMENT)}")
        document = json.loads(raw)
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise ConfigurationError(f"Cannot read {path}: {error}.") from error
    if not isinstance(document, dict) or document.get("format") != kind or type(document.get("version")) is not int:
        raise ConfigurationError(f"{path} is no {kind}.")
    if document["version"] > version:
        raise ConfigurationError(f"{path} has version {document['version']}. Upgrade lightning-llmft.")
    return document
