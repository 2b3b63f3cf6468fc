"""The recipes under real launchers."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from lightning_llmft import ConfigurationError
from lightning_llmft.cli.launch import fit_to_launcher
from tests.ranks import free_port

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
RECIPES = Path(__file__).parents[2] / "recipes"
SMALL = ["--data.max_length=32", "--data.batch_size=2", "--trainer.accelerator=cpu", "--trainer.val_check_interval=2"]


def run(*command, status=0):
    variables = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    done = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


def launcher(name):
    port = free_port()
    return {
        "torchrun": [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"],
        "fabric": [BIN / "fabric", "run", "--devices=2", "--accelerator=cpu", f"--main-port={port}"],
        # Without a GPU too, this is the flag that starts several processes.
        "accelerate": [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"],
    }[name]


def starts(out):
    logs = sorted(Path(out).rglob("llmft-events.jsonl"))
    events = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    return [(event["step"], event["ranks"]) for event in events if event["event"] == "start"]


@pytest.mark.parametrize("name", ["fabric", "accelerate"])
def test_a_launcher_makes_one_job_of_llmft_fit(name):
    options = [f"--config={RECIPES / 'gpt2.yaml'}", "--model.model=tiny", "--trainer.max_steps=3", *SMALL]
    run(*launcher(name), BIN / "llmft", "fit", *options)
    assert starts("runs/gpt2") == [(0, 2)]
    assert [path.name for path in Path("runs/gpt2").iterdir()] == ["version_0"]
    assert Path("runs/gpt2/version_0/model/model.safetensors").exists()


def test_the_8b_config_on_a_small_llama_under_torchrun():
    options = [
        f"--config={RECIPES / 'llama_8b_fsdp2.yaml'}",
        "--model.model=tiny-llama",
        "--data.max_held_out=4",
        *SMALL,
    ]
    output = run(*launcher("torchrun"), "-m", "lightning_llmft", "fit", *options, "--trainer.max_steps=5")
    assert "on each of 2 ranks (FSDP2)" in output
    saved = Path("runs/llama_8b/version_0")
    assert (saved / "model/model.safetensors").exists()
    assert len(list(saved.glob("checkpoints/*.ckpt/llmft-checksums.json"))) >= 2


def test_a_persistent_fault_exits_with_75_and_leaves_the_host_on_record():
    stuck = {"step": 3, "site": "weight_grad", "parameter": "*.ln_f.weight", "bits": 30, "kind": "permanent", "rank": 1}
    injector = {"class_path": "lightning_llmft.FaultInjector", "init_args": {"faults": [stuck]}}
    Path("stuck.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks+": [injector]}}))
    options = [f"--config={RECIPES / 'gpt2.yaml'}", "--config=stuck.yaml", "--model.model=tiny", *SMALL]
    output = run(BIN / "llmft", "fit", *options, "--trainer.devices=2", status=75)
    assert "Traceback" not in output
    record = json.loads(Path("runs/gpt2/llmft-strikes.jsonl").read_text())
    assert (record["rank"], record["exclude"]) == (1, True)


@pytest.mark.parametrize(
    ("example", "name"), [("accelerate_loop", "torchrun"), ("fabric_loop", "fabric"), ("hf_trainer", "torchrun")]
)
def test_an_example_goes_on_from_its_checkpoint(example, name):
    script = RECIPES / "loops" / f"{example}.py"
    assert "step 10 on 2 ranks" in run(*launcher(name), script, "--steps=10", "--out=out")
    assert "step 12 on 1 ranks" in run(sys.executable, script, "--steps=12", "--out=out")
    assert starts("out") == [(0, 2), (10, 1)]


def test_a_config_that_contradicts_the_launcher(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    trainer = SimpleNamespace(devices="auto", num_nodes=1, accelerator="auto", precision=None, strategy="auto")
    fit_to_launcher(trainer)
    assert (trainer.num_nodes, trainer.devices) == (2, 8)
    trainer.devices = 4
    with pytest.raises(ConfigurationError, match=r"`trainer\.devices` is 4, but the launcher has 8"):
        fit_to_launcher(trainer)
