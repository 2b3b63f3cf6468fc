"""Recipes whose steps read or change something that the first step did not show."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics

from lightning_llmft import DualRecovery, FaultDetector, FaultInjector, UnrecoverableFault
from tests.support import TinyLM, assert_same, bits, events, fit, gradient_fault, recover, weight_fault

pytestmark = pytest.mark.slow


class HardStretch(TinyLM):
    """Two hard steps on healthy hardware: an alarm, then a rise, which runs the past again."""

    def loss(self, batch):
        return super().loss(batch) * (3 if self.global_step in (22, 23) else 1)


class Unfreezes(HardStretch):
    def __init__(self):
        super().__init__()
        self.frozen = True

    def on_train_start(self):
        self.embed.requires_grad_(False)

    def loss(self, batch):
        if self.frozen and self.global_step >= 12:
            self.frozen = False
            self.embed.requires_grad_(True)
        return super().loss(batch)


class Counts(HardStretch):
    seen = 0

    def loss(self, batch):
        if self.global_step >= 12:
            self.seen += 1
        return super().loss(batch) * (1 + self.seen / 100)


class AddsNoise(HardStretch):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.embed.register_forward_hook(lambda module, inputs, output: output + torch.randn_like(output) / 10)


class Anneals(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        self.weight = 1 + trainer.current_epoch / 10


class Annealed(HardStretch):
    def configure_callbacks(self):
        return Anneals()

    def loss(self, batch):
        return super().loss(batch) * next(c.weight for c in self.trainer.callbacks if isinstance(c, Anneals))


RECIPES = [Unfreezes, Counts, AddsNoise, Annealed]


@pytest.mark.parametrize("audit_every", [None, 1])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_run_keeps_its_bits(recipe, audit_every):
    run = fit([DualRecovery(audit_every=audit_every)], recipe)
    assert_same(run, fit([], recipe))
    assert "sustained_rise" in {alarm.kind for alarm in run.alarms}
    assert run.faults == []


@pytest.mark.parametrize("fault", [gradient_fault(17), weight_fault(17)], ids=["replay", "rollback"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recovery_is_exact(recipe, fault):
    assert [step for step, *_ in recover([fault], make_model=recipe, steps=19).faults] == [17]


def reads_a_closure():
    weight = [1.0]

    class Model(HardStretch):
        def loss(self, batch):
            if self.global_step == 12:
                weight[0] = 1.01
            return super().loss(batch) * (weight[0] if self.global_step > 3 else 1)

    return Model()


def test_a_past_that_cannot_be_repeated_is_left_as_it_was(capsys):
    run = fit([DualRecovery()], reads_a_closure)
    assert_same(run, fit([], reads_a_closure))
    assert run.faults == []
    assert [event["first_step"] for event in events() if event["event"] == "unrepeated"] == [4]
    assert "the run goes on unchanged" in capsys.readouterr().err


def test_a_rollback_through_such_a_past_states_its_doubt():
    run = fit([FaultInjector([weight_fault(17)]), DualRecovery()], reads_a_closure, steps=19)
    assert "state that is not rewound" in run.callback(DualRecovery).incidents[0].message


def test_an_iterator_is_named():
    class Model(TinyLM):
        def on_train_start(self):
            self.weights = iter(range(1, 99))

        def loss(self, batch):
            return super().loss(batch) * (next(self.weights) if self.global_step == 3 else 1)

    with pytest.raises(UnrecoverableFault, match="the iterator weights"):
        fit([DualRecovery(audit_every=1)], Model, steps=5)


class Averages(L.Callback):
    def on_train_start(self, trainer, module):
        self.model = module
        self.average = copy.deepcopy(module.blocks)
        self.shadows = [module.head.bias.detach().clone()]
        self.metrics = {"steps": torchmetrics.SumMetric()}

    def on_before_zero_grad(self, trainer, module, optimizer):
        for mean, weight in zip(self.average.parameters(), module.blocks.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)
        self.shadows[0].data.lerp_(module.head.bias.data, 0.1)
        self.metrics["steps"].update(1)

    def result(self):
        return bits([self.average.state_dict(), self.shadows, self.metrics["steps"].compute()])


def test_averages_and_metrics_in_a_callback_count_each_step_once():
    run = recover([gradient_fault(15), weight_fault(19)], others=lambda: [Averages()])
    assert run.callback(Averages).result() == fit([Averages()]).callback(Averages).result()


def test_a_large_tensor_that_starts_to_change_late_is_reported(capsys):
    class Model(TinyLM):
        def on_train_start(self):
            self.tally = torch.zeros(300_000)

        def loss(self, batch):
            if self.global_step >= 2:
                self.tally += 1
            return super().loss(batch)

    fit([DualRecovery(audit_every=3)], Model, steps=4)
    assert "no copy was kept of the large tensors in tally" in capsys.readouterr().err


def test_what_an_observer_logs_outlasts_a_replay():
    class Watches(L.Callback):
        def on_after_backward(self, trainer, module):
            module.log("norm", module.head.bias.grad.norm(), on_step=True, on_epoch=True)

    run = fit([Watches(), FaultDetector(), DualRecovery(observers=[Watches], audit_every=2)])
    assert_same(run, fit([Watches()]))
