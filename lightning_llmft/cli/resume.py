"""Finds what a restarted ``llmft fit`` goes on from."""

import json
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


def check_checkpoint(path: Path, max_steps: int) -> None:
    """For one that the user has named."""
    if not path.exists():
        raise ConfigurationError(f"`ckpt_path`: there is no file {path}. Give an earlier run's .ckpt file.")
    if (path / "latest").is_file():  # DeepSpeed's own layout
        return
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
