"""A case on disk: `NAME.json` describes it, and `NAME.safetensors` holds that description and the tensors."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.evidence.record import FORMAT, MOST_BYTES, VERSION, Case, Record
from lightning_llmft.files.documents import of_kind, read_document, replace_file
from lightning_llmft.text import byte_size, listed

# transformers does not push what begins with an underscore to a model hub.
FOLDER_NAME = "_llmft-evidence"
TENSORS = ".safetensors"
_WITHOUT_IT = "Copy it again, or move it away and replay the .json alone."


def write(case: Case, folder: Path, label: str) -> Path:
    """Returns the description's path. That file comes first, so that a full disk costs only the tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    moment = re.sub(r"[-:.]", "", case.record.time.removesuffix("+00:00"))
    path, text = folder / f"{label}-{moment}Z.json", case.record.model_dump_json(indent=1)
    replace_file(path, f"{text}\n".encode())
    if case.tensors:
        replace_file(path.with_suffix(TENSORS), save(case.tensors, {FORMAT: text}))
    return path


def read(path: Path) -> Case:
    """A description brings the tensors that lie beside it."""
    if path.is_dir():
        names = sorted(
            str(one.relative_to(path)) for home in (path, path / FOLDER_NAME) for one in home.glob("*Z.json")
        )
        found = f"such as {listed(names)}" if names else f"from a run's {FOLDER_NAME}"
        raise ConfigurationError(f"{path} is a folder. Name one evidence file, {found}.")
    if path.suffix.lower() == TENSORS:
        return _read_tensors(path)
    record = _validated(path, read_document(path, FORMAT, VERSION))
    return _read_tensors(beside) if (beside := path.with_suffix(TENSORS)).is_file() else Case(record, {})


def _read_tensors(path: Path) -> Case:
    try:
        if path.stat().st_size > 2 * MOST_BYTES:
            raise ValueError(f"no evidence file is larger than {byte_size(2 * MOST_BYTES)}")
        with safe_open(path, "pt") as file:
            document = of_kind(path, json.loads((file.metadata() or {}).get(FORMAT, "null")), FORMAT, VERSION)
            return Case(_validated(path, document), {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except ConfigurationError:
        raise
    except SafetensorError as error:
        raise ConfigurationError(f"{path} is cut short, or no safetensors file: {error}. {_WITHOUT_IT}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"Cannot read {path}: {error}.") from error


def _validated(path: Path, document: dict[str, Any]) -> Record:
    try:
        return Record.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigurationError(f"{path} is damaged: `{'.'.join(map(str, first['loc']))}`: {first['msg']}.") from error
