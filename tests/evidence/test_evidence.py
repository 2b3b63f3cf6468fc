"""What proven faults leave behind, in real runs."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, LLMFTWarning, UnrecoverableFault
from lightning_llmft.cli.main import main
from lightning_llmft.engine import evidence
from lightning_llmft.faults.erring import erring
from tests.support import assert_same, events, fit, gradient_fault, recover, weight_fault

FOLDER = Path("_llmft-evidence")


def product(step=0, **fields):
    return Fault(site="operator", operator="product", shape="run", step=step, **fields)


def left(folder=FOLDER):
    return {path: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def test_a_wrong_operator_leaves_its_inputs_both_results_and_the_bits(capsys):
    run = recover([product()], steps=3)
    [(path, record)] = left().items()
    assert (record["version"], record["kind"], record["step"], record["rank"], record["drill"]) == (
        1,
        "operator",
        0,
        0,
        True,
    )
    incident = run.callback(DualRecovery).incidents[0]
    assert (record["host"], record["device"]) == (incident.host, incident.device)
    assert record["platform"]["torch"] == torch.__version__ and record["platform"]["model"]
    found = [(float(one["right"]), float(one["wrong"]), one["bits"]) for one in record["differences"]["elements"]]
    assert sorted(found) == sorted((flip.old, flip.new, [flip.bit]) for flip in run.flips)

    tensors = load_file(path.with_suffix(".safetensors"))
    inputs = [tensors[f"input.{name}"] for name in record["call"]["arguments"]]
    operator = getattr(torch, record["call"]["operator"].removeprefix("aten::"))
    torch.testing.assert_close(operator(*inputs), tensors["result.right"])
    assert (tensors["result.wrong"] != tensors["result.right"]).nonzero().tolist() == tensors[
        "differing.index"
    ].tolist()

    [event] = [one for one in events() if one["event"] == "evidence_file"]
    assert (Path(event["file"]), Path(event["inputs"])) == (path, path.with_suffix(".safetensors"))
    assert "can reveal weights and data" in capsys.readouterr().err


def test_the_detector_alone_leaves_evidence_even_as_it_stops():
    with pytest.raises(UnrecoverableFault):
        fit([FaultInjector([product()]), FaultDetector(stop_on_alarm=True, event_log="logs/events.jsonl")], steps=3)
    assert [record["kind"] for record in left("logs" / FOLDER).values()] == ["operator"]


@pytest.mark.parametrize(("form", "suffixes"), [("no_inputs", [".json"]), ("none", [])])
def test_the_forms_without_inputs(form, suffixes):
    recover([product()], detector=FaultDetector(evidence=form), steps=3)
    assert [path.suffix for path in FOLDER.glob("*")] == suffixes


@pytest.mark.parametrize("fault", [weight_fault(4), Fault(site="update", step=4, parameter="head.weight", bits="sign")])
def test_a_damaged_tensor_leaves_the_element_and_the_bit(fault, capsys):
    run = recover([fault], steps=6)
    [(path, record)], [flip] = left().items(), run.flips
    [element] = record["differences"]["elements"]
    assert (record["kind"], record["tensor"], element["bits"]) == ("state", fault.parameter, [flip.bit])
    assert (float(element["right"]), float(element["wrong"])) == (flip.old, flip.new)
    assert main(["replay", str(path)]) == 2
    assert "llmft screen" in capsys.readouterr().out


def test_neither_a_healthy_run_nor_a_suspicion_leaves_any():
    run = recover([gradient_fault(12)], steps=14)
    assert [one.evidence for one in run.callback(DualRecovery).incidents if one.step == 12] == ["suspicion"]
    assert not FOLDER.exists()


def test_a_device_that_never_stops_erring_leaves_a_bounded_number(monkeypatch, capsys):
    monkeypatch.setattr(evidence, "MOST_FILES", 10)
    fit([FaultInjector([product(None, rate=1.0)]), FaultDetector(budget=math.inf)], steps=14)
    assert (len(left()), len(list(FOLDER.glob("*.safetensors")))) == (10, evidence.MOST_WITH_TENSORS)
    said = capsys.readouterr().err
    assert "Later ones have none" in said and "Later faults go to the event log alone" in said


def test_a_folder_that_cannot_be_written_does_not_stop_the_repair():
    FOLDER.touch()
    with pytest.warns(LLMFTWarning, match="Cannot write the evidence"):
        run = fit([FaultInjector([product()]), DualRecovery()], steps=3)
    assert_same(run, fit(steps=3))


def test_an_exactly_repeating_fault_fails_only_where_it_repeats(capsys):
    with pytest.raises(UnrecoverableFault):
        fit([FaultInjector([product(kind="permanent", direction="forward")]), DualRecovery()], steps=3)
    path = str(next(iter(left())))
    assert main(["replay", path, "--seconds", "0.05"]) == 0
    with erring(1.0, repeats_exactly=True):
        assert main(["replay", path, "--seconds", "0.05"]) == 1
    assert "This device ERRS" in capsys.readouterr().out
