"""Trouble that comes from the data or the recipe, not from the hardware."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_llmft import DualRecovery, FaultInjector, UnrecoverableFault
from tests.support import TinyLM, assert_same, bits, fit, weight_fault


def unlabelled(steps):
    class Truncated(TinyLM):
        def __init__(self):
            super().__init__()
            self.statistics = nn.BatchNorm1d(16)

        def loss(self, batch):
            labels = torch.full_like(batch[:, 1:], -100) if self.global_step in steps else batch[:, 1:]
            logits = self.statistics(self(batch[:, :-1]))
            return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    return Truncated


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_batch_without_labels_is_skipped_and_named(precision):
    states = []

    def look(trainer, module, *_):
        states.append(bits([module.state_dict(), trainer.optimizers[0].state_dict()["state"]]))

    run = fit(
        [DualRecovery(), LambdaCallback(on_train_batch_end=look)], unlabelled({13}), precision=precision, steps=16
    )
    assert run.incidents == [(13, "reproducible", "skip")]
    incident = run.callback(DualRecovery).incidents[0]
    assert "batch 3 of epoch 1" in incident.message
    assert incident.rank is None
    assert states[11] != states[12] == states[13] != states[14]
    assert run.trainer.global_step == 16


def test_a_rollback_repeats_a_skip():
    run = fit([FaultInjector([weight_fault(8)]), DualRecovery()], unlabelled({0, 7}), steps=10)
    assert [action for *_, action in run.incidents] == ["skip", "skip", "rollback"]
    assert_same(run, fit([DualRecovery()], unlabelled({0, 7}), steps=10))


def test_endless_nan_stops_after_a_bounded_number_of_skips():
    recovery = DualRecovery()
    with pytest.raises(UnrecoverableFault, match=r"11 such steps.*max_skips") as stop:
        fit([recovery], unlabelled(range(5, 1000)), steps=1000)
    assert [item.action for item in recovery.incidents] == ["skip"] * 10 + ["stop"]
    assert all(tensor.isfinite().all() for tensor in torch.load(stop.value.checkpoint)["state_dict"].values())


def test_endless_overflow_stops_once_the_scale_is_spent():
    class Broken(TinyLM):
        def on_train_start(self):
            self.head.bias.register_hook(lambda gradient: gradient * torch.nan if self.global_step > 2 else None)

    with pytest.raises(UnrecoverableFault, match="max_skips"):
        fit([DualRecovery()], Broken, precision="16-mixed", init_scale=16.0, steps=1000)


@pytest.mark.parametrize("from_step", [0, 30])
def test_a_learning_rate_100_times_too_high_is_blamed(from_step):
    def raise_rate():
        def change(trainer, *_):
            if trainer.global_step == from_step:
                trainer.optimizers[0].param_groups[0]["lr"] *= 100

        return LambdaCallback(on_train_batch_start=change)

    options = {"make_model": lambda: TinyLM(lr=1e-2), "steps": 70}
    run = fit([raise_rate(), DualRecovery()], **options)
    assert_same(run, fit([raise_rate()], **options))
    assert run.faults == []
    assert any("check the learning rate" in item.message for item in run.callback(DualRecovery).incidents)
    assert run.count("rerun_steps") <= 70


def test_an_update_that_overflows_every_time_stops_with_the_last_good_state():
    class Exploding(TinyLM):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            if self.global_step == 6:
                self.head.bias.data /= 0

    with pytest.raises(UnrecoverableFault, match=r"head.bias turned non-finite.*recipe") as stop:
        fit([DualRecovery(snapshot_every=4)], Exploding)
    saved = torch.load(stop.value.checkpoint)
    assert saved["global_step"] == 4
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())


@pytest.mark.parametrize(("factor", "replays"), [(1, 1), (300, 7)])
def test_a_hard_batch_costs_one_replay_or_seven_if_it_is_severe(factor, replays):
    passes = []

    class Hard(TinyLM):
        def loss(self, batch):
            passes.append(self.global_step)
            if self.global_step != 70:
                return super().loss(batch)
            return super().loss(batch.flip(1)) * factor  # counts down, where all other batches count up

    options = {"make_model": Hard, "steps": 76, "gradient_clip_val": 1.0}
    bare = fit(**options)
    passes.clear()
    run = fit([DualRecovery()], **options)
    assert_same(run, bare)
    by_chance = [alarm.step for alarm in run.alarms if alarm.step < 70]
    assert len(by_chance) <= 1
    assert run.incidents == [(step, "reproducible", "continue") for step in (*by_chance, 70)]
    assert sorted(passes) == sorted([*range(76), 0, 0, *by_chance, *[70] * replays])  # 0 is the self-test
