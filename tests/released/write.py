"""Stores what a release writes, in every format, in a folder beside this file. It needs strace.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/write.py
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import stored_recipe as recipe
import yaml
from lightning.pytorch.callbacks import Checkpoint

import lightning_llmft
from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    FeatureExtractor,
    IOProfiler,
    MatmulChecker,
    UnrecoverableFault,
)
from lightning_llmft.cli.main import main

HERE = Path(__file__).resolve().parent
RELEASE = Path(lightning_llmft.__file__).resolve().parents[1]


class SaveAt(Checkpoint):
    """ModelCheckpoint would store its absolute folder in the checkpoint."""

    def __init__(self, *steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.steps:
            trainer.save_checkpoint(f"disowned/step={trainer.global_step}.ckpt")


def llmft(command):
    if status := main(command.split()):
        sys.exit(status)


def lightning_runs():
    """A run with three repairs, its resumption, and a run that is stopped. They append to the same logs."""

    def protection(*faults):
        features = FeatureExtractor(path="lightning/features.jsonl")
        return [FaultInjector(faults), features, MatmulChecker(), FaultDetector(), DualRecovery(snapshot_every=10)]

    faults, saved = (recipe.REPLAYED, recipe.ROLLED_BACK, recipe.WRONG_PRODUCT), "lightning/saved.ckpt"
    recipe.in_lightning([IOProfiler("profile"), *protection(*faults)], recipe.SAVED_AT, save=saved, folder="lightning")
    recipe.in_lightning(protection(*faults), recipe.LAST_STEP, resume=saved, folder="lightning")
    stuck = Fault(step=5, site="weight", parameter="head.weight", element=0, bits="sign", kind="permanent")
    with contextlib.suppress(UnrecoverableFault):
        recipe.in_lightning([FaultInjector([stuck]), DualRecovery()], recipe.LAST_STEP, folder="lightning")


def disowned_checkpoint():
    """Only the loss shows these flips, and not before the second checkpoint is saved."""
    fault = Fault(step=44, site="update", parameter="head.weight", bits="sign", count=64)
    callbacks = [FaultInjector([fault]), DualRecovery(snapshot_every=15), SaveAt(30, 45)]
    recipe.in_lightning(callbacks, 60, folder="disowned")


def own_loops():
    for name, train in recipe.OWN_LOOPS.items():
        train([FaultInjector([recipe.REPLAYED, recipe.ROLLED_BACK]), DualRecovery()], recipe.SAVED_AT, save=name)
    for log in Path().glob("llmft-*.jsonl"):
        log.unlink()


def campaigns():
    Path("plan.yaml").write_text(yaml.safe_dump(recipe.PLAN))
    llmft("campaign run plan.yaml --out campaign --workers 1")
    llmft("detector train campaign --out detector.txt")
    with Path("evaluation.txt").open("w") as file, contextlib.redirect_stdout(file):
        llmft("detector evaluate campaign --model detector.txt")
    for name in ("report.html", "workers.log"):
        Path("campaign", name).unlink()
    # As a kill leaves it, with trials of both kinds still to run.
    rows = Path(shutil.copytree("campaign", "unfinished-campaign"), "trials.jsonl")
    lines = rows.read_text().splitlines(keepends=True)
    rows.write_text("".join(lines[-8:5:-1] + lines[:3]) + lines[3][:100])


def io_files():
    Path("data.bin").write_bytes(bytes(100_000))
    # With pipes for its output, or the trace would name this script's terminal or log.
    command = "io trace --out trace --repeat 2 --tools strace -- dd if=data.bin of=copy.bin bs=10000 status=none"
    options = {"env": os.environ | {"LC_ALL": "C"}, "input": b"", "capture_output": True, "check": True}
    subprocess.run([sys.executable, "-m", "lightning_llmft", *command.split()], **options)
    llmft("io report trace/version_0 --json trace-report.json --html page.html")
    llmft("io report profile --json profile-report.json --html page.html")
    for name in ("data.bin", "copy.bin", "page.html"):
        Path(name).unlink()


def fit_config():
    small = "--model.model=tiny --data.max_length=16 --trainer.accelerator=cpu --trainer.limit_val_batches=0"
    llmft(f"fit --config {RELEASE}/recipes/gpt2.yaml {small} --trainer.max_steps=2")
    next(Path("runs").rglob("config.yaml")).rename("fit-config.yaml")
    shutil.rmtree("runs")


def without_own_paths(folder):
    """Text is rewritten. A binary file has checksums, so it must be clean as it is."""
    neutral = {folder: "/released/run", HERE: "/released/recipe", sys.prefix: "/released/venv", RELEASE: "/released"}
    for path in filter(Path.is_file, folder.rglob("*")):
        content = cleaned = path.read_bytes()
        for own, other in neutral.items():
            cleaned = cleaned.replace(str(own).encode(), other.encode())
        if cleaned != content and zipfile.is_zipfile(path):
            sys.exit(f"{path} holds a path of this machine.")
        path.write_bytes(cleaned)


if __name__ == "__main__":
    version = tomllib.loads((RELEASE / "pyproject.toml").read_text())["project"]["version"]
    if (HERE / version).exists():
        sys.exit(f"{HERE / version} exists. A release's files are written once.")
    warnings.simplefilter("error", lightning_llmft.LLMFTWarning)
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch), mock.patch.object(socket, "gethostname", return_value="node-1"):
            for write in (lightning_runs, disowned_checkpoint, own_loops, campaigns, io_files, fit_config):
                write()
        without_own_paths(Path(scratch).resolve())
        shutil.copytree(scratch, HERE / version, ignore=shutil.ignore_patterns(".lock"))
