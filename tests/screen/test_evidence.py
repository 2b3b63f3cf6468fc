"""What a screen leaves of a bad device, and what `llmft replay` makes of it."""

import io
import json
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest
import torch

from lightning_llmft.cli.main import main
from lightning_llmft.faults.erring import erring
from lightning_llmft.pytorch.operators import intercept
from lightning_llmft.screen.formats import formats_of
from lightning_llmft.screen.messages import Order
from lightning_llmft.screen.outcome import Device, Outcome
from lightning_llmft.screen.output import as_text
from lightning_llmft.screen.worker import examine


def screened(folder, rate=0.05, **errors):
    device = Device("cpu")
    order = Order(device="cpu", seed=0, stop_at=time.monotonic() + 500, evidence=str(folder))
    with erring(rate, **errors):
        examine(order, lambda kind, **fields: device.hear({"kind": kind} | fields))
    assert device.verdict == "bad"
    return device


@pytest.mark.parametrize("format", formats_of(torch.device("cpu")), ids=lambda format: format.name)
@pytest.mark.parametrize("repeats_exactly", [False, True])
def test_the_evidence_fails_on_the_bad_device_and_passes_on_a_good_one(tmp_path, format, repeats_exactly):
    errors = {"dtype": format.dtype, "family": "product", "repeats_exactly": repeats_exactly, "shape": "run"}
    errors["rate"] = 1.0 if repeats_exactly else 0.05
    device = screened(tmp_path, **errors)
    assert device.check == ("identity" if repeats_exactly else "repeat")
    record = json.loads(Path(device.evidence).read_text())
    assert (record["kind"], record["device"], record["drill"]) == ("operator", "cpu", False)
    assert main(["replay", device.evidence, "--seconds=0.05"]) == 0
    with erring(**errors):
        assert main(["replay", device.evidence, "--seconds=60"]) == 1


def test_a_folder_that_cannot_be_written_is_named_and_leaves_the_verdict(tmp_path):
    (taken := tmp_path / "taken").touch()
    outcome = Outcome(seed=0, devices=[screened(taken)])
    assert outcome.verdict == "bad"
    assert "could not be saved" in as_text(outcome) and str(taken) in as_text(outcome)


def screened_with_a_constant_fault(folder, name, dtype):
    device = Device("cpu")
    order = Order(device="cpu", seed=0, stop_at=time.monotonic() + 500, evidence=str(folder))
    with constant_fault(name, dtype):
        examine(order, lambda kind, **fields: device.hear({"kind": kind} | fields))
    assert (device.verdict, device.check) == ("bad", "identity")
    return device.evidence


@contextmanager
def constant_fault(name, dtype):
    def layer(operator, args, kwargs, execute):
        result = execute()
        if operator.name == name and result.dtype == dtype and result.dim() == 2:
            result[0, 0] += 1
        return result

    stop = intercept(layer, as_hardware=True)
    try:
        yield
    finally:
        stop()


def test_a_wrong_reference_does_not_make_the_right_result_evidence_against_good_devices(tmp_path):
    evidence = screened_with_a_constant_fault(tmp_path, "sum", torch.int16)
    assert json.loads(Path(evidence).read_text())["kind"] == "other"
    assert main(["replay", evidence, "--seconds=0.05"]) == 2


def test_a_constant_fault_does_not_pass_where_the_inputs_are_missing(tmp_path, capsys):
    evidence = screened_with_a_constant_fault(tmp_path, "index_add", torch.float32)
    assert main(["replay", evidence, "--seconds=0.05"]) == 0
    with constant_fault("index_add", torch.float32):
        assert main(["replay", evidence, "--seconds=0.05"]) == 1
        Path(evidence).with_suffix(".safetensors").unlink()
        assert main(["replay", evidence, "--seconds=0.05"]) == 2
    assert "Replay the .safetensors file" in capsys.readouterr().out


def test_a_failure_of_the_replay_itself_blames_no_device(tmp_path):
    evidence = screened(tmp_path).evidence
    (closed := io.StringIO()).close()
    with redirect_stdout(closed):
        assert main(["replay", evidence, "--seconds=0.05"]) == 2
