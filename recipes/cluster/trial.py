"""What the two checks in this folder share: a small recipe, and the weights that it must end with."""

import hashlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import yaml

BIN = Path(sys.executable).parent
RECIPES = Path(__file__).resolve().parents[1]
STEPS = 400


def environment() -> dict[str, str]:
    fixed = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    return {
        **os.environ,
        **fixed,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(RECIPES / "cluster"),
    }


def recipe(folder: Path, *more_callbacks: dict) -> list[str]:
    """The options of `llmft fit`."""
    saver = {"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 20}
    callbacks = [
        {"class_path": "lightning_llmft.DualRecovery"},
        {"class_path": "lightning.pytorch.callbacks.ModelCheckpoint", "init_args": saver},
        *more_callbacks,
    ]
    trainer = {"max_steps": STEPS, "accelerator": "cpu", "enable_progress_bar": False, "callbacks": callbacks}
    config = {"model": {"model": "tiny"}, "data": {"max_length": 32, "held_out": 0}, "trainer": trainer}
    path = folder / f"recipe-{len(callbacks)}.yaml"
    path.write_text(yaml.safe_dump(config))
    return ["--config", str(path)]


def undisturbed_weights(folder: Path) -> str:
    command = [BIN / "llmft", "fit", *recipe(folder), "--trainer.devices=2", f"--out={folder / 'undisturbed'}"]
    subprocess.run(command, env=environment(), check=True, capture_output=True)
    return final_weights(folder / "undisturbed")


def final_weights(out: Path) -> str:
    (path,) = out.glob("version_*/model/model.safetensors")
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(what: str, condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited {seconds:.0f} s for {what}.")
        time.sleep(0.2)


def check(claim: str, holds: object) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)
