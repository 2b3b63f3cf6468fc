"""The command with its real processes, the prolog, and the configuration for Kubernetes."""

import functools
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from benchmarks import screen as benchmark
from lightning_llmft.cli.main import main
from lightning_llmft.screen import node
from lightning_llmft.screen.node import Request, screen

CLUSTER = Path(__file__).parents[2] / "recipes/cluster"
COMMAND = [sys.executable, "-m", "lightning_llmft", "screen"]


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Runs code as each device's process starts."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)

    return install


def workers():
    return [one for one in psutil.Process().children() if "lightning_llmft.screen.worker" in one.cmdline()]


@pytest.mark.slow
def test_a_healthy_cpu_is_good_and_the_command_itself_needs_no_torch():
    code = (
        "import sys; from lightning_llmft.cli.main import main; s = main(); assert 'torch' not in sys.modules; exit(s)"
    )
    done = subprocess.run([sys.executable, "-c", code, "screen", "--device=cpu"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("good: the CPU passed")
    assert all(part in done.stdout for part in ("bf16", "1 in 2,", "could have missed", "links"))


def test_a_drill_is_bad_and_says_that_it_is_one(capsys, tmp_path):
    assert main(["screen", "--device=cpu", "--drill=0.05", "--json", f"--evidence={tmp_path}"]) == 1
    record = json.loads(capsys.readouterr().out)
    assert (record["version"], record["verdict"], record["drill"]) == (1, "bad", 0.05)
    assert record["summary"].startswith("bad (DRILL")
    assert "two results" in record["devices"][0]["reason"]
    assert json.loads(Path(record["devices"][0]["evidence"]).read_text())["drill"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import sys; sys.modules['torch'] = None", "ended with status 1: ModuleNotFoundError"),
        ("import os; os.kill(os.getpid(), 9)", "was killed"),
        ("import time; time.sleep(600)", "hangs"),
    ],
)
def test_a_process_that_cannot_start_is_unknown(in_workers, monkeypatch, capsys, code, reason):
    in_workers(code)
    if reason == "hangs":
        monkeypatch.setattr(node, "USUAL_SECONDS", 0.0)
        monkeypatch.setattr(node, "_GRACE_SECONDS", 0.2)
    assert main(["screen"]) == 2
    first_line = capsys.readouterr().out.splitlines()[0]
    assert first_line.startswith("unknown: ") and reason in first_line
    assert not workers()


def test_our_own_failure_is_unknown(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning_llmft.screen.output", None)
    monkeypatch.delitem(sys.modules, "lightning_llmft.cli.screen", raising=False)  # an earlier test may have loaded it
    assert main(["screen"]) == 2


@pytest.mark.parametrize("option", ["--minutes=0", "--minutes=nan", "--drill=2", "--expect=-1", "--device=gpu0"])
def test_a_wrong_option_is_named(option, capsys):
    assert main(["screen", option]) == 2
    assert option.partition("=")[0] in capsys.readouterr().err


# The last of three CPUs has `fault` beneath its operators.
ONE_OF_THREE = """
    import os, time
    from lightning_llmft.pytorch.bits import words
    from lightning_llmft.pytorch.operators import intercept
    from lightning_llmft.screen import messages

    def layer(operator, args, kwargs, execute):
        output = execute()
        if operator.name == "gelu":
            {fault}
        return output

    class Order(messages.Order):
        def __init__(self, **fields):
            super().__init__(**fields)
            if self.device == "cpu:2":
                intercept(layer, as_hardware=True)

    messages.Order = Order
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict", "reason"),
    [
        ("words(output)[0, 0, 0] ^= 1", "bad", "experts in bf16 differ from those on which 2 like devices agree"),
        ("os.abort()", "unknown", "its process was killed"),
    ],
)
def test_one_device_of_three_is_named(in_workers, monkeypatch, fault, verdict, reason):
    monkeypatch.setattr(node, "USUAL_SECONDS", 500.0)
    in_workers(ONE_OF_THREE.format(fault=fault))
    outcome = screen(Request(devices=["cpu:0", "cpu:1", "cpu:2"]))
    assert [one.verdict for one in outcome.devices] == ["good", "good", verdict]
    assert outcome.summary.startswith(f"{verdict}: cpu:2") and reason in outcome.summary
    assert outcome.devices[0].compared_rounds > 100


@pytest.mark.slow
def test_a_device_that_hangs_in_its_work_is_named_and_ended(in_workers):
    in_workers(ONE_OF_THREE.format(fault="time.sleep(600)"))
    outcome = screen(Request(devices=["cpu:2"], minutes=0.4))
    assert outcome.summary.startswith("unknown: cpu:2") and "hangs" in outcome.summary
    assert not workers()


@pytest.mark.slow
def test_a_burn_in_goes_on_until_it_is_interrupted():
    options = ["--device=cpu", "--minutes=9", "--json"]
    hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job does not
    with subprocess.Popen([*COMMAND, *options], stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as command:
        # Twice the processor time of a usual screen.
        while sum(one.cpu_times().user for one in psutil.Process(command.pid).children()) < 20:
            with pytest.raises(subprocess.TimeoutExpired):
                command.wait(0.5)
        command.send_signal(signal.SIGINT)
        (device,) = json.loads(command.communicate()[0])["devices"]
    assert (command.returncode, device["reason"]) == (2, "its process was interrupted")
    assert device["formats"]["fp32"]["catches_one_in"] > 0


@pytest.mark.parametrize(
    ("output", "status", "settings", "reason"),
    [
        ("good: 2 devices passed", 0, {"LLMFT_DRAIN_UNKNOWN": "yes"}, None),
        ("A warning\nbad: cuda:0: $(false) * wrong\nmore", 1, {}, "bad: cuda:0: $(false) * wrong"),
        ("ModuleNotFoundError: no module", 1, {}, None),
        ("unknown: it is busy", 2, {}, None),
        ("unknown: it is busy", 2, {"LLMFT_DRAIN_UNKNOWN": "yes"}, "unknown: it is busy"),
        ("", 127, {"LLMFT_DRAIN_UNKNOWN": "yes"}, "unknown: status 127"),
        ("bad: not this job's", 1, {"SLURM_JOB_GPUS": ""}, None),
    ],
)
def test_the_prolog_drains_only_on_a_verdict(tmp_path, output, status, settings, reason):
    """recipes/cluster/check_slurm.py runs it under a real SLURM."""
    (llmft := tmp_path / "llmft").write_text(
        f'#!/bin/sh\necho "on $CUDA_VISIBLE_DEVICES"\necho "$SAYS"\nexit {status}\n'
    )
    llmft.chmod(0o700)
    variables = {"LLMFT": str(llmft), "LLMFT_SCREEN_FOLDER": str(tmp_path), "SAYS": output}
    variables |= {"SLURMD_NODENAME": "node1", "SLURM_JOB_GPUS": "2,3"} | settings
    script = 'scontrol() { printf "%s\\n" "$@"; }; . "$0"'
    command = ["/bin/bash", "-c", script, CLUSTER / "screen_prolog.sh"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    drain = ["update", "NodeName=node1", "State=DRAIN", f"Reason=llmft screen: {reason}"]
    assert (done.returncode, done.stdout.splitlines()) == ((1, drain) if reason else (0, []))
    if variables["SLURM_JOB_GPUS"]:
        assert f"on 2,3\n{output}" in (tmp_path / "screen.log").read_text()


def test_the_node_problem_detector_waits_for_the_command(in_workers, capsys):
    config = json.loads((CLUSTER / "node_problem_detector.json").read_text())
    (rule,), (condition,) = config["rules"], config["conditions"]
    assert rule["condition"] == condition["type"]
    seconds = [int(part["timeout"].removesuffix("s")) for part in (rule, config["pluginConfig"])]
    assert node.USUAL_SECONDS + node._GRACE_SECONDS < 60 <= seconds[0] <= seconds[1]
    in_workers("import os; os._exit(3)")
    assert main(rule["args"]) == 2
    assert capsys.readouterr().out.startswith("unknown: ")


@pytest.mark.slow
def test_the_benchmark_goes_on_from_its_file(tmp_path, monkeypatch, capsys):
    some = [one for one in benchmark.cases(["bf16"], 1, 1) if one.target and "pass of ten" not in one.label]
    monkeypatch.setattr(benchmark, "cases", lambda *_: some)
    options = ["--results", os.fspath(tmp_path / "runs.jsonl")]
    assert benchmark.main(options) == 0
    table = capsys.readouterr().out
    assert "3 of 3 bad" in table and "1 of 1 good" in table
    monkeypatch.setattr(benchmark, "screen_once", None)
    assert (benchmark.main(options), capsys.readouterr().out) == (0, table)
