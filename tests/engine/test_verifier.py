"""The checksums of the live state, on a plain model and optimizer."""

import pytest
import torch
from torch import nn

from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.engine.write_trace import PARAMETER_GROUPS
from lightning_llmft.measure import rotation
from lightning_llmft.measure.index import TrainingState
from tests.support import flip

FROZEN = [f"{number}.weight" for number in range(8)]


class Bench:
    """Eight frozen layers that take turns, and one that learns. The recipe is past its closely watched first steps."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(9)))
        self.model[:8].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model[8].parameters())
        self.state = TrainingState(self.model, lambda: [self.optimizer])
        self.verifier = StateVerifier(self.state, (), with_checksums=True)
        self.verifier.accept()
        for _ in range(3):
            assert self.step() == []

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.ones(16)).sum().backward()
        changed = self.verifier.start_check(complete=False).result()
        self.optimizer.step()
        self.verifier.accept(complete=False)
        self.verifier.end_step(wrapper_holds_views=False)
        return changed

    def strike(self, name):
        flip(self.state.slots()[name].tensor, 3, unseen=True)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(rotation, "SMALLEST_TURN_BYTES", 1024)
    yield (bench := Bench())
    bench.verifier.close()


@pytest.mark.parametrize("name", ["8.weight", "8.weight[exp_avg]", "8.weight[exp_avg_sq]", "8.weight[step]"])
def test_what_an_update_changes_is_verified_in_every_step(bench, name):
    bench.strike(name)
    assert [bench.step(), bench.step()] == [[name], []]


def test_frozen_tensors_take_turns_and_none_is_missed(bench):
    assert sorted(bench.verifier.unread) == FROZEN
    for name in FROZEN:
        bench.strike(name)
    first = bench.step()
    later = [name for _ in range(2 * rotation.TURNS) for name in bench.step()]
    assert len(first) == 1
    assert sorted(first + later) == FROZEN


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_tensor_waits_no_longer_than_a_round(bench, name):
    bench.strike(name)
    assert [found for _ in range(rotation.TURNS) for found in bench.step()] == [name]


def test_a_complete_check_reads_them_all_and_knows_that_it_is_late(bench):
    for name in FROZEN:
        bench.strike(name)
    assert bench.verifier.start_check().result() == FROZEN
    assert sorted(bench.verifier.found_late) == FROZEN


WRITES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data.mul_(2),
    "through numpy": lambda weight: weight.detach().numpy().fill(1),
    "new storage": lambda weight: setattr(weight, "data", torch.ones(16, 16)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("layer", [2, 8], ids=["frozen", "trained"])
def test_a_write_by_python_code_is_noticed_without_a_scan(bench, layer, write):
    bench.verifier.trace_access()
    write(bench.model[layer].weight)
    assert set(bench.verifier.touched()) == {f"{layer}.weight"}


def test_a_flip_is_no_write_and_nor_is_a_read(bench):
    bench.verifier.trace_access()
    bench.strike("8.weight")
    bench.model(torch.ones(16))
    assert bench.verifier.touched() == []


def test_a_new_parameter_group_counts_as_touched(bench):
    bench.optimizer.add_param_group({"params": [bench.model[0].weight]})
    assert PARAMETER_GROUPS in bench.verifier.touched()


@pytest.mark.parametrize("keeps_view", [False, True])
def test_a_view_that_the_recipe_keeps_has_every_scan_complete(keeps_view):
    model = nn.Linear(4, 4)
    kept = [model.weight.data[0]] * keeps_view
    verifier = StateVerifier(TrainingState(model, list), (), with_checksums=True)
    for _ in range(5):
        verifier.end_step(wrapper_holds_views=False)
    assert verifier.is_wary == bool(kept) == keeps_view


def test_pytorch_is_left_as_it_was(bench):
    bench.verifier.trace_access()
    assert {"data", "numpy", "data_ptr"} <= vars(torch.Tensor).keys()
    bench.verifier.close()
    assert not {"data", "numpy", "data_ptr"} & vars(torch.Tensor).keys()


def test_a_buffer_that_a_late_pass_creates_shifts_no_other_tensor(bench):
    bench.model[0].register_buffer("cache", torch.ones(2))
    bench.verifier.start_check(complete=False).result()
    bench.verifier.accept_as_checked()  # the loop leaves out the update
    bench.verifier.trace_access()
    bench.model[8].weight.detach().mul_(2)
    assert bench.verifier.touched() == ["8.weight"]
