"""Runs the shell commands of the README and the task pages, as they are written, on a tiny job."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from recipes.trainers.check import write_inputs

ROOT = Path(__file__).parents[1]
TASKS = ("trainers", "checking", "screening", "report", "provider", "campaigns")
PAGES = ["README.md", *(f"docs/{name}.md" for name in TASKS)]
# How each of these starts, and what runs it in place of this test.
ELSEWHERE = {
    "pip install": ".ci/run",
    "make test": ".ci/run",
    "make demo": "make wheel, with a tiny model",
    "llmft run -- axolotl": "make trainers",
    "llmft run -- swift": "make trainers",
    "llmft run -- llamafactory-cli": "make trainers",
    "llmft run -- srun": "recipes/cluster/check_slurm.py",
    "node-problem-detector": "nothing, as its page says",
}
# What a command that starts so must print.
SAYS = {
    "llmft run --fault": "so the fault was transient",
    "llmft run": "llmft: protected 1 training run",
    "llmft check": "Protection works on this job.",
    "llmft screen --drill": "bad (DRILL",
    "llmft screen": "good: ",
    "llmft report": "Can this model be trusted? Yes.",
    "llmft replay": "This device did not err",
}
TRAIN = """
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

arguments = SFTConfig("out", max_steps=3, use_cpu=True, bf16=False, report_to="none")
SFTTrainer("tiny", arguments, train_dataset=load_dataset("chats")["train"]).train()
"""


def commands_of(page):
    lines = []
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text()):
        lines += block.splitlines() if language == "sh" else re.findall(r"(?m)^\$ (.*)", block)
    return [line.partition(" #")[0].strip() for line in lines]


def shell(command):
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_DATASETS_CACHE": str(Path("cache").absolute()),
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run(
        command.replace("--nproc-per-node 8", "--standalone --nproc-per-node 2"),
        shell=True,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@functools.cache
def run_on_a_bad_device():
    """The output folder that `llmft report` and `llmft replay` take for granted."""
    done = shell("llmft run --fault site=operator,step=0 -- trl sft --config sft.yaml --output_dir bad")
    assert done.returncode == 0, done.stdout
    return Path("bad").absolute()


def prepare(command):
    if command.startswith("llmft run"):
        shutil.rmtree("out", ignore_errors=True)
    elif command.startswith(("llmft report", "llmft replay")) and not (path := Path(command.split()[2])).exists():
        if path.suffix:
            [recorded] = run_on_a_bad_device().glob("_llmft-evidence/*.json")
            path.parent.mkdir(parents=True)
            shutil.copy(recorded, path)
        else:
            shutil.copytree(run_on_a_bad_device(), path)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_commands_of_a_page_work_in_their_order(page, monkeypatch):
    write_inputs(Path("job"))
    monkeypatch.chdir("job")
    Path("train.py").write_text(TRAIN)
    shutil.copytree(ROOT / "recipes/campaigns", "recipes/campaigns")
    commands = [one for one in commands_of(page) if not one.startswith(tuple(ELSEWHERE))]
    assert commands
    for command in commands:
        prepare(command)
        done = shell(command)
        assert done.returncode == int(command.startswith("llmft screen --drill")), (command, done.stdout)
        assert next((SAYS[start] for start in SAYS if command.startswith(start)), "") in done.stdout, command
