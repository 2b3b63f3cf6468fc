"""Which of a process's devices a strike names.

PyTorch's lazy back end gives a CPU several devices that hold real tensors. No fit runs on them, so the evidence is
handed over here as the engine does it. tests/cuda/test_spread_on_cuda.py has whole runs.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_llmft.cli.main import main
from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.operator_checks import WrongResult
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.records import Mismatch
from lightning_llmft.recovery.incidents import Incidents
from lightning_llmft.recovery.strikes import STRIKE_LOG_NAME, Strikes, read_strikes
from lightning_llmft.recovery.verdict import Evidence
from tests.ranks import on_ranks

FIRST, SECOND = torch.device("lazy:0"), torch.device("lazy:1")


def spread_over(*devices):
    pytest.importorskip("torch._lazy.ts_backend").init()
    model, collectives = nn.Sequential(*(nn.Linear(2, 2, device=device) for device in devices)), Collectives(FIRST)
    state = TrainingState(model, list)
    attribution = FaultAttribution(SimpleNamespace(state=state, collectives=collectives))
    strikes = Strikes(Path(STRIKE_LOG_NAME), None, collectives, is_drill=False)
    incidents = Incidents(collectives, StateVerifier(state, (), with_checksums=False), attribution, strikes)

    def conclude(ranks=None):
        return incidents.reach(5, "a fault", Evidence(one_differs=True, is_proof=True), None, [], ranks, 0)

    return attribution, conclude


@pytest.mark.slow
@on_ranks(1)  # the back end stays for the life of its process
def test_a_strike_names_the_device_that_erred_or_all_that_may_have():
    attribution, conclude = spread_over(FIRST, SECOND, "cpu")
    found = []
    for damaged in (["1.weight"], ["0.bias"], ["2.weight"]):
        attribution.share_damage(damaged)
        found.append(conclude())
    attribution.note_operators([WrongResult("mm", (2, 2), False, 1, 0.5, True, SECOND)])
    found.append(conclude([0]))
    attribution.wrongly_updated = ["1.bias", "2.bias"]
    found.append(conclude())
    for layer in "02":  # the last lies in host memory, as an offloaded one does
        attribution.mismatches = [Mismatch(layer, "forward", "global", 9.0), Mismatch("1", "forward", "global", 99.0)]
        found.append(conclude())
    found.append(conclude())

    expected = ["lazy:1", "lazy:0", "cpu", "lazy:1", "lazy:1", "lazy:0", "lazy:0|lazy:1", "lazy:0|lazy:1"]
    assert [one.device for one in found] == expected, found
    records = read_strikes(Path(STRIKE_LOG_NAME))
    assert [one["device"] for one in records] == expected
    assert [one["device"] for one in records if one["exclude"]] == ["lazy:1"]
    assert "rank 0, device lazy:1." in found[0].message
    assert "rank 0, one of the devices lazy:0, lazy:1. That makes 2 faults on these." in found[-1].message
    assert main(["strikes", "."]) == 0


@pytest.mark.slow
@on_ranks(1)
def test_a_model_that_lies_on_the_second_device_alone():
    _, conclude = spread_over(SECOND)
    assert conclude().device == "lazy:1"
