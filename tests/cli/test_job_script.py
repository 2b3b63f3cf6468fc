"""fit.sbatch around a real `llmft fit`. Shell scripts play SLURM here; check_slurm.py starts the real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from lightning_llmft import UnrecoverableFault
from lightning_llmft.cli.launch import ERROR_FILE_VARIABLE, noting_own_errors

SCRIPT = Path(__file__).parents[2] / "recipes/cluster/fit.sbatch"


@pytest.mark.slow
@pytest.mark.parametrize("has_own_error", [True, False])
def test_ranks_that_were_killed_are_requeued_unless_one_had_an_error(has_own_error):
    Path("out").mkdir()
    for name, code in {
        "srun": 'shift; "$@"; ' * has_own_error + "exit 137",
        "scontrol": 'echo "$1" >> calls; echo "JobId=7 JobState=RUNNING "',
        "llmft": f'exec "{sys.executable}" -m lightning_llmft "$@"',
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{code}\n")
        Path(name).chmod(0o755)
    variables = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", SCRIPT, "out", "--config", "missing.yaml"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if has_own_error:
        assert done.returncode == 1
        assert "missing.yaml" in done.stderr.partition("Not requeueing")[2]
        assert not Path("calls").exists()
    else:
        assert Path("calls").read_text().split() == ["show", "requeuehold", "release"]


@pytest.mark.parametrize(
    ("error", "is_noted"),
    [
        (KeyError("labels"), True),
        (UnrecoverableFault("it has diverged", None), True),
        (UnrecoverableFault("the device is bad", None, persistent=True), False),
        (dist.DistBackendError("a peer has gone"), False),
    ],
)
def test_only_an_error_that_a_restart_would_meet_again_is_noted(error, is_noted, monkeypatch):
    monkeypatch.setenv(ERROR_FILE_VARIABLE, "out/error.txt")
    with pytest.raises(type(error)), noting_own_errors():
        raise error
    assert Path("out/error.txt").exists() == is_noted
