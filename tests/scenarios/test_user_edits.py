"""What users do to their own weights and gradients is never a fault, and is never undone."""

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as built_in
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelPruning
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_llmft import DualRecovery, FaultDetector, UnsupportedSetup
from tests.support import (
    TinyLM,
    assert_same,
    events,
    fit,
    flip,
    gradient_fault,
    loader,
    once,
    recover,
    sequences,
    weight_fault,
)

pytestmark = pytest.mark.slow

FAULTS = [gradient_fault(7), weight_fault(8), weight_fault(13)]
REPAIRS = [(7, "transient", "replay"), (8, "corrupt_state", "rollback"), (13, "corrupt_state", "rollback")]


def check(others=lambda: [], **options):
    """No false fault on healthy hardware, and exact recovery on faulty hardware."""
    options = {"steps": 15} | options
    healthy = fit([DualRecovery(audit_every=2), *others()], **options)
    assert_same(healthy, fit(others(), **options))
    assert healthy.faults == []
    assert recover(FAULTS, others=others, **options).faults == REPAIRS


def prune(trainer, module, *_):
    if trainer.global_step == 5:
        module.head.weight.data[module.head.weight.abs() < 0.05] = 0


def clamp(trainer, module, *_):
    module.head.weight.data.clamp_(-0.17, 0.17)


def one_element(trainer, module, *_):
    module.head.bias.data[3] *= -1  # one bit, just as a fault would


def average(trainer, module, *_):
    first, second = (block.mlp[0].weight.data for block in module.blocks)
    first.lerp_(second, 0.1)


def reset_moments(trainer, module, *_):
    if trainer.global_step == 6:
        trainer.optimizers[0].state.clear()


def change_dropout(trainer, module, *_):
    module.blocks[0].mlp[3].p = 0.1 + 0.01 * trainer.global_step


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("edit", [prune, clamp, one_element, average, reset_moments, change_dropout])
def test_edits_between_steps_stay(edit, hook):
    check(lambda: [LambdaCallback(**{hook: edit})])


@pytest.mark.parametrize("edit", [clamp, average, change_dropout])
def test_edits_between_micro_batches_stay(edit):
    check(lambda: [LambdaCallback(on_train_batch_end=edit)], accumulate_grad_batches=3)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end", "on_validation_end"])
def test_edits_between_epochs_stay(hook):
    check(lambda: [LambdaCallback(**{hook: one_element})], validation=loader(1, shuffle=False))


@pytest.mark.parametrize("hook", ["on_before_zero_grad", "on_after_backward", "on_before_optimizer_step"])
def test_edits_within_a_step_stay(hook):
    def late_decay(trainer, module, *_):
        if trainer.global_step >= 4:
            module.head.bias.data.mul_(0.9)

    check(lambda: [LambdaCallback(**{hook: late_decay})])


def test_an_edit_is_logged():
    fit([LambdaCallback(on_train_batch_end=prune), DualRecovery()], steps=8)
    assert [(event["step"], event["tensors"]) for event in events() if event["event"] == "edit"] == [
        (5, ["head.weight"])
    ]


def test_the_detector_alone_takes_no_edit_for_a_fault():
    assert fit([LambdaCallback(on_train_batch_end=one_element), FaultDetector()], steps=8).alarms == []


def test_a_masked_logit_is_an_edit():
    class Model(TinyLM):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(32, 49)

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.head.bias.data[48] = -torch.inf

    run = fit([DualRecovery()], Model, steps=8)
    assert_same(run, fit([], Model, steps=8))
    assert run.incidents == []
    assert "counts as an edit" in run.alarms[0].reason


@pytest.mark.parametrize("corrupt", [lambda weight: flip(weight, 30), lambda weight: weight.data[0].fill_(torch.nan)])
def test_a_flip_next_to_an_edit_is_repaired_and_the_edit_stays(corrupt):
    def hardware():
        first = once()
        return LambdaCallback(
            on_train_batch_end=lambda trainer, module, *_: (
                first(trainer.global_step == 6) and corrupt(module.blocks[0].mlp[0].weight)
            )
        )

    run = recover(hardware, others=lambda: [LambdaCallback(on_train_batch_end=one_element)], steps=9)
    assert run.incidents == [(6, "corrupt_state", "rollback")]


def test_a_data_stream_that_edits_the_model():
    models = []

    class Stream(IterableDataset):
        def __iter__(self):
            for batch in sequences(160).view(20, 8, -1):
                models[-1].head.bias.data.mul_(0.99)
                yield batch

    def make_model():
        models.append(TinyLM())
        return models[-1]

    check(make_model=make_model, data=lambda: DataLoader(Stream(), batch_size=None))


class AdaptiveClip(L.Callback):
    """Changes gradients, from state of its own."""

    def __init__(self):
        self.norms = []

    def clip(self, module):
        norm = nn.utils.get_total_norm([weight.grad for weight in module.parameters()])
        self.norms.append(float(norm))
        nn.utils.clip_grad_norm_(module.parameters(), 0.8 * sum(self.norms) / len(self.norms))


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_stateful_callback_changes_gradients(hook):
    kind = type("Clip", (AdaptiveClip,), {hook: lambda self, trainer, module, *_: self.clip(module)})
    run = recover([weight_fault(8), weight_fault(13)], DualRecovery(audit_every=2), lambda: [kind()], steps=15)
    assert len(run.callback(AdaptiveClip).norms) == 15


def test_a_callback_switches_on_between_steps():
    class Mask(L.Callback):
        enabled = False

        def on_train_batch_start(self, trainer, *_):
            self.enabled = trainer.global_step >= 5

        def on_after_backward(self, trainer, module):
            if self.enabled:
                module.head.weight.grad[:10] = 0

    check(lambda: [Mask()])


def test_gradients_changed_between_micro_batches_are_refused():
    halve = LambdaCallback(on_train_batch_end=lambda _, module, *rest: module.head.weight.grad.mul_(0.5))
    with pytest.raises(UnsupportedSetup, match="Move that code to `on_after_backward`"):
        fit([halve, DualRecovery()], accumulate_grad_batches=2)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: ModelPruning(
            "l1_unstructured", amount=0.2, parameter_names=["bias"], use_lottery_ticket_hypothesis=False
        ),
        pytest.param(
            lambda: built_in.EMAWeightAveraging(decay=0.9),
            marks=pytest.mark.skipif(not hasattr(built_in, "EMAWeightAveraging"), reason="new in Lightning 2.6"),
        ),
        lambda: GradientAccumulationScheduler({0: 1, 1: 2}),
    ],
    ids=["pruning", "averaging", "accumulation"],
)
def test_lightnings_own_callbacks(callback):
    check(lambda: [callback()], validation=loader(1, shuffle=False))


class SelfUpdating(TinyLM):
    """Running statistics, a routing bias, a cache that grows, a lazy buffer and a teacher."""

    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(16)
        self.teacher = nn.Parameter(torch.zeros(48), requires_grad=False)
        self.register_buffer("bias", torch.zeros(48))
        self.register_buffer("cache", torch.ones(1))
        self.register_buffer("centre", None)

    def forward(self, tokens):
        logits = self.statistics(super().forward(tokens)) + self.bias + self.teacher
        if self.training:
            self.bias.data -= 0.01 * logits.detach().mean((0, 1)).sign()
            self.teacher.data.lerp_(self.head.bias.data, 0.1)
            self.cache = torch.ones(1 + self.global_step // 4)
            mean = logits.detach().mean()
            self.centre = mean if self.centre is None else 0.5 * (self.centre + mean)
        return logits * (1 + 0.01 * self.cache.sum() + 0.01 * self.centre)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_tensors_that_update_themselves(accumulate):
    check(make_model=SelfUpdating, accumulate_grad_batches=accumulate)


def test_the_detector_alone_is_told_of_tensors_that_update_themselves():
    assert fit([FaultDetector(self_updating=["teacher", "cache"])], SelfUpdating, steps=10).alarms == []
    undeclared = fit([FaultDetector(self_updating=["cache"])], SelfUpdating, steps=10).alarms
    assert [(alarm.step, alarm.kind) for alarm in undeclared] == [(step, "checksum") for step in range(3)]


def test_a_clip_that_only_measures_may_run_between_micro_batches():
    def log_norm(trainer, module, outputs, batch, batch_idx):
        if batch_idx % 3 == 0:
            nn.utils.clip_grad_norm_(module.parameters(), float("inf"))

    options = {"steps": 8, "accumulate_grad_batches": 2}
    run = fit([DualRecovery(), LambdaCallback(on_train_batch_end=log_norm)], **options)
    assert_same(run, fit(**options))


def test_a_first_look_between_micro_batches_does_not_turn_a_flip_into_an_edit():
    def look(trainer, module, *_):
        if trainer.global_step >= 5:
            [weight.data.norm() for weight in module.parameters()]

    others = lambda: [LambdaCallback(on_train_batch_end=look)]  # noqa: E731
    run = recover([weight_fault(5, micro_batch=1), weight_fault(7)], others=others, accumulate_grad_batches=3, steps=9)
    assert run.faults == [(5, "corrupt_state", "rollback"), (7, "corrupt_state", "rollback")]
    assert "edit" not in {event["event"] for event in events()}
