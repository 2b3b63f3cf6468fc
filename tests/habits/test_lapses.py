"""Recipes that hide a fault, or that would switch a check off."""

import ctypes

import pytest
import torch
import transformers
from accelerate import Accelerator

from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    Guard,
    UnrecoverableFault,
    UnsupportedSetup,
)
from lightning_llmft.pytorch.devices import Shortages
from tests.frameworks.loops import start
from tests.habits.catalogue import DropsNaN, ShrinksNowAndThen
from tests.habits.recipes import LOOPS, Recipe, damages, differences, final_bits, protect
from tests.ranks import run_on_ranks
from tests.support import events, once

pytestmark = pytest.mark.usefixtures("logs_in_one_folder")
every_loop = pytest.mark.parametrize("loop", LOOPS)


def nan(site="activation", **fields):
    return Fault(step=5, site=site, module="embed", corruption=lambda values, _: values * torch.nan, **fields)


class DropsSpikes(Recipe):
    def loss(self, inputs, targets, step):
        return loss if (loss := super().loss(inputs, targets, step)) < 50 else self.no_loss()


class DropsGradients(Recipe):
    def on_after_backward(self):
        if not all(weight.grad.isfinite().all() for weight in self.parameters()):
            self.zero_grad()


class ReplacesGradients(Recipe):
    def on_after_backward(self):
        for weight in self.parameters():
            weight.grad.nan_to_num_()


class HasBadBatches(DropsNaN):
    bad_steps = (5,)

    def hidden(self, inputs, step):
        return super().hidden(inputs, step) * (torch.nan if step in self.bad_steps else 1.0)


HIDDEN = [
    *(pytest.param(loop, DropsNaN, "activation", id=loop) for loop in LOOPS),
    pytest.param("lightning", DropsGradients, "activation_grad", id="dropped gradients"),
    pytest.param("lightning", ReplacesGradients, "activation_grad", id="replaced gradients"),
]


@pytest.mark.parametrize(("loop", "kind", "site"), HIDDEN)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_nan_that_the_recipe_hides_is_repaired(loop, kind, site, accumulation):
    assert damages(loop, kind, [nan(site)], accumulation)
    outcome = protect(loop, kind, [nan(site)], accumulation, probation=0)
    assert (outcome.differences, outcome.blamed_steps) == ([], [5])


@pytest.mark.parametrize(("loop", "kind", "site"), HIDDEN)
def test_a_dead_device_does_not_finish_the_run(loop, kind, site):
    with pytest.raises(UnrecoverableFault, match=r"dropped or replaced.*persistent"):
        LOOPS[loop](kind, [DualRecovery(), FaultInjector([nan(site, kind="permanent")])])


@every_loop
def test_a_spike_that_the_recipe_drops_is_repaired(loop):
    spike = [Fault(step=5, site="activation", module="head", corruption=lambda values, _: values + 1e20)]
    assert damages(loop, DropsSpikes, spike)
    outcome = protect(loop, DropsSpikes, spike, probation=0)
    assert (outcome.differences, outcome.blamed_steps) == ([], [5])


@every_loop
def test_a_bad_batch_is_left_to_the_recipe_and_reported(loop):
    outcome = protect(loop, HasBadBatches, [], 2)
    assert (outcome.differences, outcome.blamed_steps) == ([], [])
    assert [one.step for one in outcome.recovery.incidents if "dropped or replaced" in one.message] == [5]


def test_a_run_that_drops_every_step_is_stopped():
    kind = type("AllBad", (HasBadBatches,), {"bad_steps": range(3, 99)})
    with pytest.raises(UnrecoverableFault, match="after 3 steps without a gradient") as raised:
        LOOPS["lightning"](kind, [DualRecovery(max_skips=2)])
    assert raised.value.exit_code == 1


def test_the_detector_alone_reports_a_hidden_nan():
    LOOPS["lightning"](DropsNaN, [detector := FaultDetector(), FaultInjector([nan()])])
    assert [(alarm.step, alarm.kind) for alarm in detector.alarms if alarm.severe] == [(5, "non_finite")]


@pytest.mark.parametrize("part", ["forward", "backward"])
@pytest.mark.parametrize("call", [0, 1], ids=["opens its window", "closes it"])
def test_a_trainer_subclass_that_catches_a_lack_of_memory_keeps_its_bits(part, call):
    class Catches(transformers.Trainer):
        def training_step(self, *args):
            try:
                return super().training_step(*args)
            except torch.OutOfMemoryError:
                return torch.zeros(())

    class RunsShort(Recipe):
        def __init__(self):
            super().__init__()
            self.is_short, self.calls = once(), 0

        def hidden(self, inputs, step):
            def fail(*_):
                raise torch.OutOfMemoryError

            hidden = super().hidden(inputs, step)
            self.calls += 1
            if self.is_short(self.calls == 9 + call):
                fail() if part == "forward" else hidden.register_hook(fail)
            return hidden

    flip, recovery = Fault(step=7, site="weight", parameter="head.weight", bits=22), DualRecovery(probation=0)
    assert differences("attach", RunsShort, [DualRecovery(audit_every=1)], 2, trainer_class=Catches) == []
    assert differences("attach", RunsShort, [recovery, FaultInjector([flip])], 2, trainer_class=Catches) == []
    assert [one.step for one in recovery.incidents if one.evidence != "none"] == [7]


class FallsBackOnHalfTheBatch(Recipe):
    def __init__(self):
        super().__init__()
        self.is_short = once()

    def loss(self, inputs, targets, step):
        try:
            loss = super().loss(inputs, targets, step)
            if self.is_short(step == 5):
                raise torch.OutOfMemoryError
        except torch.OutOfMemoryError:
            return super().loss(inputs[:2], targets[:2], step)
        return loss


class MovesALargeTensorLate(Recipe):
    def __init__(self):
        super().__init__()
        self.memory = torch.zeros(1 << 19)

    def hidden(self, inputs, step):
        if step >= 5:
            self.memory += 0.1
        return super().hidden(inputs, step) + self.memory[0]


@every_loop
@pytest.mark.parametrize("kind", [FallsBackOnHalfTheBatch, MovesALargeTensorLate])
def test_a_step_that_cannot_come_out_the_same_is_kept_and_no_rollback_passes_it(loop, kind):
    flip = [Fault(step=7, site="weight", parameter="head.weight", bits=22)]
    assert damages(loop, kind, flip)
    outcome = protect(loop, kind, flip, audit_every=1, snapshot_every=50, probation=0)
    assert (outcome.differences, outcome.blamed_steps) == ([], [7])
    assert [event["step"] for event in events() if event["event"] == "not_replayed"] == [5]


def count_shortages():
    shortages = Shortages()
    with pytest.raises(torch.OutOfMemoryError, match="no room"):  # as PyTorch's C++ raises it
        ctypes.pythonapi.PyErr_SetString(ctypes.py_object(torch.OutOfMemoryError), b"no room")
    assert shortages.count == 1
    shortages.close()
    LOOPS["lightning"](Recipe, [DualRecovery()])
    with pytest.raises(UnsupportedSetup):
        LOOPS["lightning"](Recipe, [DualRecovery(max_host_gb=1e-9)])
    assert "__init__" not in vars(torch.OutOfMemoryError)


def test_a_lack_of_memory_is_counted_only_while_a_run_lasts():
    run_on_ranks(1, count_shortages)  # other tests may have left a guard open


@every_loop
def test_a_weight_that_steps_edit_now_and_then_stays_guarded(loop):
    flip = [Fault(step=7, site="weight", parameter="embed.weight", bits=22)]
    assert damages(loop, ShrinksNowAndThen, flip)
    outcome = protect(loop, ShrinksNowAndThen, flip, probation=0)
    assert (outcome.differences, outcome.blamed_steps) == ([], [7])
    assert [event["step"] for event in events() if event["event"] == "withdrawn"] == [2]


class EvaluatesAtAnAverage(Recipe):
    """As a schedule-free optimizer does. transformers calls `train` within each step."""

    def make_optimizer(self):
        class Averages(torch.optim.SGD):
            def shift(self, offset):
                group = self.param_groups[0]
                for weight in group["params"] if group.get("offset", 0.0) != offset else ():
                    weight.data.add_(offset - group.get("offset", 0.0))
                group["offset"] = offset

            def train(self):
                self.shift(0.0)

            def eval(self):
                self.shift(0.01)

        return Averages(self.parameters(), 0.1)

    def between_steps(self, step):
        if step == 3:
            self.optimizer.eval()


def test_a_schedule_free_optimizer_leaves_the_weights_guarded():
    flip = [Fault(step=7, site="weight", parameter="head.weight", bits=22)]
    assert damages("attach", EvaluatesAtAnAverage, flip)
    outcome = protect("attach", EvaluatesAtAnAverage, flip, probation=0)
    assert (outcome.differences, outcome.blamed_steps) == ([], [7])
    assert differences("attach", EvaluatesAtAnAverage, [FaultDetector(stop_on_alarm=True)]) == []


def test_a_variable_that_replays_advance_is_named():
    seen = []

    class Notes(Recipe):
        def hidden(self, inputs, step):
            seen.append(step)
            return super().hidden(inputs, step)

    LOOPS["lightning"](Notes, [DualRecovery(audit_every=2)])
    assert [event["variables"] for event in events() if event["event"] == "not_rewound"] == [["seen"]]


@pytest.mark.parametrize("has_scaler", [True, False])
def test_accelerate_hears_of_a_skip(has_scaler):
    def run(callbacks):
        model, accelerator = start(Recipe), Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu") if has_scaler else None
        optimizer = accelerator.prepare(model.the_optimizer())
        guard, skipped = callbacks and Guard(accelerator, model, optimizer, callbacks), []

        def loss(**batch):
            return model.loss(**batch) * (torch.nan if batch["step"] == 4 else 1.0)

        for batch in map(model.batch_from, model.batches(1)):
            guard.backward(loss, **batch) if guard else accelerator.backward(loss(**batch))
            optimizer.step()
            optimizer.zero_grad()
            skipped += [batch["step"]] * accelerator.optimizer_step_was_skipped
        if guard:
            guard.close()
        return skipped, final_bits(model), has_scaler and accelerator.scaler.get_scale()

    flip = FaultInjector([Fault(step=7, site="weight", parameter="head.weight", bits=22)])
    protected = run([DualRecovery(probation=0), flip])
    assert protected[0] == [4]
    assert protected == run([] if has_scaler else [DualRecovery()])
