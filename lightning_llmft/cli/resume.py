"""Finds what a restarted ``llmft fit`` goes on from."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from dataclasses import is_dataclass
from enum import EnumMeta
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_llmft.cli.output import run_numbers
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.documents import replace_file
from lightning_llmft.recovery.checkpoints import find_checkpoints, newest_good
from lightning_llmft.text import say

_NOTE, _NOTE_VERSION = "run.json", 1
_INDEX_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_INDEX_VALUES = {("torch", "Size"), ("torch.serialization", "_get_layout")}
_INDEX_VALUES |= {(module, "PosixPath") for module in ("pathlib", "pathlib._local")}


def note_run(run: Path, data: str, *, finished: bool) -> None:
    """What the config cannot tell: a data file may be rewritten, and the model moved away."""
    replace_file(run / _NOTE, json.dumps({"version": _NOTE_VERSION, "data": data, "finished": finished}).encode())


def _note_of(run: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run / _NOTE).read_bytes()))
    except (OSError, ValueError, TypeError):  # version 0.1 wrote none
        return {}


def newest_of_unfinished(run: Path) -> Path | None:
    """The newest good checkpoint of the earlier runs with this one's config and data, since the last that finished."""
    wanted, data = _recipe_of(run), _note_of(run).get("data")
    candidates: list[Path] = []
    for number in reversed(run_numbers(run.parent)):
        folder = run.parent / f"version_{number}"
        if folder != run and _recipe_of(folder) == wanted:
            note = _note_of(folder)
            if note.get("finished") or (folder / "model").exists():
                break
            if note.get("data", data) != data:
                say(f"{folder} is unfinished, but had other data. To go on from it, give --ckpt_path.")
                continue
            candidates += find_checkpoints(folder)
    return newest_good(candidates)


def _recipe_of(run: Path) -> Any:
    """Its config, without what a restart on other nodes may change."""
    try:
        config = yaml.safe_load((run / "config.yaml").read_bytes())
        trainer = config["trainer"] | {"devices": None, "num_nodes": None}
        if isinstance(trainer["strategy"], dict):
            trainer["strategy"] = trainer["strategy"]["class_path"]
        return config | {"trainer": trainer, "out": None, "resume": None}
    except (OSError, yaml.YAMLError, TypeError, KeyError):
        return None


class _IndexReader(pickle.Unpickler):
    """Builds only the records that the index of a sharded checkpoint is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _INDEX_VALUES or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module in _INDEX_MODULES and "." not in name:
            kind = super().find_class(module, name)
            if isinstance(kind, EnumMeta) or (isinstance(kind, type) and is_dataclass(kind)):
                return kind
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def check_index(path: Path) -> None:
    """PyTorch unpickles the index of a sharded checkpoint, whatever ``weights_only`` says."""
    if (index := path / ".metadata").is_file():
        try:
            with index.open("rb") as file:
                _IndexReader(file).load()
        except Exception as error:  # A damaged pickle raises nearly anything.
            raise ConfigurationError(f"{index} is not the plain index of a checkpoint: {error}.") from error


@contextlib.contextmanager
def plain_values_only() -> Iterator[None]:
    """It also unpickles whatever in the shards is not a tensor, unless this variable is set."""
    is_ours = (name := "TORCH_FORCE_WEIGHTS_ONLY_LOAD") not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


def check_checkpoint(path: Path, max_steps: int) -> None:
    """For one that the user has named."""
    if not path.exists():
        raise ConfigurationError(f"`ckpt_path`: there is no file {path}. Give an earlier run's .ckpt file.")
    if (path / "latest").is_file():  # DeepSpeed's own layout
        return
    check_index(path)
    try:
        checkpoint = torch.load(path / "meta.pt" if path.is_dir() else path, "cpu", weights_only=True, mmap=True)
    except Exception:  # What a damaged archive raises depends on where it is damaged.
        checkpoint = None
    needed = {"global_step", "loops" if path.is_dir() else "optimizer_states"}
    if not isinstance(checkpoint, dict) or not needed <= checkpoint.keys():
        raise ConfigurationError(f"`ckpt_path`: {path} is damaged, or is not a checkpoint of `llmft fit`.")
    if 0 <= max_steps < checkpoint["global_step"]:
        raise ConfigurationError(
            f"`ckpt_path`: {path} is at step {checkpoint['global_step']}, past the end of this run. "
            f"Raise `trainer.max_steps`, which is {max_steps}."
        )
