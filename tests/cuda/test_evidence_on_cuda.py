"""Evidence from a GPU runs again there and on the CPU."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_llmft import Fault
from lightning_llmft.cli.main import main
from lightning_llmft.evidence.replay import replay
from lightning_llmft.faults.erring import erring
from lightning_llmft.pytorch.devices import name_of
from tests.evidence.test_replay import cases_of
from tests.support import recover


def test_evidence_names_the_gpu_and_its_driver_and_fails_only_while_it_errs():
    recover([Fault(site="operator", operator="product", shape="run", step=0)], steps=3, accelerator="cuda")
    [path] = Path("_llmft-evidence").glob("*.json")
    record = json.loads(path.read_text())
    assert record["device"] == name_of(torch.device("cuda", 0))
    assert record["platform"]["driver"] and record["platform"]["cuda"]
    for device in (record["device"], "cpu"):
        assert main(["replay", str(path), "--device", device, "--seconds", "0.2"]) == 0
    with erring(0.05, device="cuda"):
        assert main(["replay", str(path)]) == 1


@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_attention_passes_on_either_kind_of_device(source, target):
    query = torch.randn(2, 4, 256, 64, device=source, dtype=torch.bfloat16, requires_grad=True)
    attend = nn.functional.scaled_dot_product_attention
    cases = cases_of(lambda: attend(query, query, query, is_causal=True).sum().backward())
    verdicts = [
        replay(case, torch.empty(0, device=target).device, 0.5) for name, case in cases.items() if "attention" in name
    ]
    assert [finding.verdict for finding in verdicts] == ["good", "good"], verdicts
