"""The engine by itself: a loop of ten lines calls it, and a policy notes what it is asked."""

from collections import Counter

import pytest
import torch
from torch import nn

from lightning_llmft import FeatureExtractor, UnrecoverableFault
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.between_steps import BetweenSteps
from lightning_llmft.engine.consensus import Consensus
from lightning_llmft.engine.events import Edit, Stop
from lightning_llmft.engine.health import Health, StateHealth
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.policy import ReportOnly
from lightning_llmft.engine.replicas import Replicas
from lightning_llmft.engine.sampling import Sampling
from lightning_llmft.engine.step import Engine
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.scan import Scan
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism
from tests.support import flip


class PlainLoop:
    """Both of the engine's ports."""

    def __init__(self, stop_on_alarm=False):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.state = TrainingState(self.model, lambda: [self.optimizer])
        self.collectives, self.parallelism = Collectives(torch.device("cpu"), 1), Parallelism(self.model, self.model, 1)
        self.step, self.alarms, self.events, self.counts, self.saves = 0, [], [], Counter(), 0
        verifier, probes = StateVerifier(self.state, (), with_checksums=True), Probes(self.state, self.parallelism)
        health, attribution, extractor = Health(), FaultAttribution(self), FeatureExtractor()
        sampling, updates = Sampling(self, self, probes.operators, budget=0), UpdateCheck(self, self, verifier)
        monitor = Monitor(
            self, self, probes, verifier, extractor._history, RiseWatch(), extractor._scorer, sampling, updates
        )
        consensus = Consensus(self, self, verifier, monitor, attribution, Replicas(self, self, verifier))
        policy = ReportOnly(self, self, verifier, health, monitor, consensus, attribution, stop_on_alarm)
        between = BetweenSteps(self, self, verifier, consensus)
        self.engine = Engine(self, self, probes, verifier, health, monitor, consensus, between, policy, updates)

    def train(self, steps=1, window=1, scale=1.0, user_code=None):
        for number in list(range(window)) * steps:
            is_last = number == window - 1
            self.engine.begin_micro_batch(None, "", adds_to_gradients=number > 0)
            (loss := self.model(torch.ones(8)).square().sum() * scale).backward()
            if self.engine.after_backward(loss, is_last) and is_last:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.step += 1
            self.engine.end_micro_batch(ends_step=is_last, user_code_follows=user_code is not None)
            if user_code:
                user_code(number)

    def loss_scale(self):
        return None

    def has_code_after_update(self):
        return False

    def save_checkpoint(self):
        self.saves += 1
        return "the checkpoint"

    def features(self, step, features, alarm):
        self.counts["features"] += 1

    def end_step(self, step, loss, *, is_checked):
        pass

    def alarm(self, alarm, *, show):
        self.alarms.append((alarm.step, alarm.kind))

    def event(self, event):
        self.events.append(event)

    def count(self, name, amount=1):
        self.counts[name] += amount


@pytest.fixture
def loop(request):
    loop = PlainLoop(getattr(request, "param", False))
    loop.train(3)
    yield loop
    loop.engine.close()


def test_a_clean_step_reports_its_features_and_nothing_else(loop):
    assert (loop.alarms, loop.events, loop.counts["steps"], loop.counts["features"]) == ([], [], 3, 3)
    assert loop.engine.is_at_rest
    assert not any(module._compiled_call_impl for module in loop.model.modules())


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize(("user_code", "scans"), [(None, 2), (lambda _: None, 3)], ids=["alone", "with user code"])
def test_scans_of_the_state_do_not_grow_with_the_window(loop, monkeypatch, window, user_code, scans):
    loop.train(1, window, user_code=user_code)
    seen, scan = [], Scan.__call__
    monkeypatch.setattr(Scan, "__call__", lambda self, *args: seen.append(args[0][0]) or scan(self, *args))
    loop.train(1, window, user_code=user_code)
    assert sum(first is loop.model[0].weight for first in seen) == scans


def test_a_flip_between_steps_is_reported_once(loop):
    flip(loop.model[0].weight, 3, unseen=True)
    loop.train(2)
    assert loop.alarms == [(3, "checksum")]


@pytest.mark.parametrize("after", [0, 1], ids=["within the window", "after the update"])
def test_what_user_code_writes_is_an_edit(loop, after):
    loop.train(1, 2, user_code=lambda number: number == after and flip(loop.model[0].weight, 3))
    loop.train()
    assert loop.alarms == []
    assert [(type(event), event.tensors) for event in loop.events] == [(Edit, ["0.weight"])]


def test_a_flip_while_user_code_runs_within_a_window_is_a_fault(loop):
    loop.train(1, 2, user_code=lambda number: number == 0 and flip(loop.model[0].weight, 3, unseen=True))
    assert (loop.alarms, loop.events) == ([(3, "checksum")], [])


@pytest.mark.parametrize("loop", [True], indirect=True)
def test_a_stop_for_a_gradient_saves_the_state(loop):
    with pytest.raises(UnrecoverableFault, match=r"step 3: the loss was nan.*is in the checkpoint"):
        loop.train(scale=torch.nan)
    assert (loop.saves, loop.engine.health.state, type(loop.events[-1])) == (1, StateHealth.GOOD, Stop)


@pytest.mark.parametrize("loop", [True], indirect=True)
def test_a_damaged_state_is_not_saved(loop):
    flip(loop.model[0].weight, 3, unseen=True)
    with pytest.raises(UnrecoverableFault, match="No good state is left"):
        loop.engine.verify(user_code_follows=False)
    assert (loop.saves, loop.engine.verify(user_code_follows=False)) == (0, False)


def test_each_phase_has_a_profiler_range(loop):
    with torch.profiler.profile() as profile:
        loop.train()
    assert {"llmft.begin", "llmft.verdict", "llmft.end"} <= {event.name for event in profile.events()}
