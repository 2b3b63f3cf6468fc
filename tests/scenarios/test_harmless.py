"""On healthy hardware a protected run ends with the same bits as a bare one."""

import itertools
import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from torchmetrics import CatMetric, MeanMetric

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, FeatureExtractor
from tests.support import TinyLM, assert_same, bits, fit, gradient_fault, loader, recover, weight_fault

PRECISIONS = ["32-true", "bf16-mixed", "bf16-true", "16-mixed"]


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_step_replayed_with_dropout(precision, accumulate):
    options = {"precision": precision, "accumulate_grad_batches": accumulate, "gradient_clip_val": 0.5, "steps": 14}
    options |= {"validation": loader(2, shuffle=False), "val_check_interval": 3}
    run = fit([DualRecovery(audit_every=1), LearningRateMonitor()], **options)
    assert_same(run, fit([LearningRateMonitor()], **options))
    assert run.count("replays") >= 14
    assert run.faults == []


@pytest.mark.parametrize(
    "kinds",
    [kinds for n in (1, 3) for kinds in itertools.permutations([FeatureExtractor, FaultDetector, DualRecovery], n)],
)
def test_callbacks_work_without_arguments_in_any_order(kinds):
    run = fit([kind() for kind in kinds], steps=4)
    assert_same(run, fit(steps=4))
    assert run.callback(FeatureExtractor).features


class Counting(TinyLM):
    """Keeps every kind of side state that recipes commonly keep."""

    def __init__(self):
        super().__init__()
        self.tokens, self.outputs, self.smoothed = 0, [], torch.zeros(())
        self.mean, self.every_third = MeanMetric(), CatMetric()

    def training_step(self, batch, batch_idx):
        self.tokens += batch.numel()
        loss = self.loss(batch) * (1 + self.tokens / 1e4) * random.uniform(0.9, 1.1) * np.random.uniform(0.9, 1.1)
        self.smoothed.mul_(0.9).add_(loss.detach())
        self.outputs.append(loss.detach())
        self.mean(loss)
        if batch_idx % 3 == 2:
            self.every_third.update(loss.detach())
        self.log_dict({"tokens": float(self.tokens), "mean": self.mean, "smoothed": self.smoothed}, on_epoch=True)
        self.logger.log_metrics({"direct": float(batch_idx)})
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")

    def on_train_epoch_end(self):
        self.log("epoch_mean", torch.stack(self.outputs).mean())
        self.log("third", self.every_third.compute().sum())
        self.outputs.clear()


@pytest.mark.parametrize("accumulate", [1, 3])
def test_counters_lists_and_metrics_count_each_batch_once(accumulate):
    options = {"make_model": Counting, "accumulate_grad_batches": accumulate}
    run, bare = fit([DualRecovery(audit_every=1)], **options), fit(**options)
    assert_same(run, bare)
    assert run.model.tokens == bare.model.tokens


def test_counters_lists_and_metrics_forget_a_faulty_pass():
    faults = [gradient_fault(6), weight_fault(13)]
    run = recover(faults, make_model=Counting)
    assert run.faults == [(6, "transient", "replay"), (13, "corrupt_state", "rollback")]


def test_an_attribute_that_starts_changing_late_is_put_back(capsys):
    class Late(TinyLM):
        seen = 0

        def training_step(self, batch, batch_idx):
            if self.global_step >= 5:
                self.seen += 1
            return super().training_step(batch, batch_idx)

    assert fit([DualRecovery(audit_every=2)], Late).model.seen == 20
    assert "steps change seen" in capsys.readouterr().err


def test_observers_see_each_step_once_and_other_callbacks_run_again():
    calls = []

    class Spy(L.Callback):
        def on_after_backward(self, trainer, module):
            calls.append((type(self).__name__, recovery.replaying))

    class Quiet(Spy):
        pass

    recovery = DualRecovery(audit_every=1, observers=["Quiet"])
    fit([Spy(), Quiet(), recovery], steps=5)
    assert calls.count(("Quiet", False)) == calls.count(("Spy", False)) == 5
    assert calls.count(("Quiet", True)) == 0
    assert calls.count(("Spy", True)) == 6  # five audits, and the self-test's update


def test_hooks_fire_in_the_order_of_a_bare_run():
    def order(callbacks):
        seen = []

        class Recording(TinyLM):
            def optimizer(self):
                optimizer = super().optimizer()
                optimizer.register_step_pre_hook(lambda *_: seen.append("pre"))
                optimizer.register_step_post_hook(lambda *_: seen.append("post"))
                self.register_forward_hook(lambda *_: seen.append("forward"))
                return optimizer

            def on_train_batch_start(self, batch, batch_idx):
                seen.clear()

        fit(callbacks, Recording, steps=3)
        return seen

    assert order([DualRecovery()]) == order([]) == ["pre", "forward", "post"]


def test_a_frozen_encoder_keeps_its_fused_path():
    class Distilling(TinyLM):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().requires_grad_(False)

        def loss(self, batch):
            with torch.no_grad():
                target = self.teacher(self.embed(batch))
            return super().loss(batch) + (self.blocks(self.embed(batch)) - target).square().mean()

    assert_same(fit([FaultDetector()], Distilling, steps=4), fit([], Distilling, steps=4))


def test_what_callbacks_receive_is_the_kept_attempt():
    def outputs(callbacks):
        seen = []
        spy = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, __, output, *rest: seen.append(output))
        fit([spy, *callbacks], steps=8)
        return bits(seen)

    fault = Fault(step=5, site="activation", module="norm", bits=30, count=50)
    assert outputs([FaultInjector([fault]), DualRecovery()]) == outputs([]) != outputs([FaultInjector([fault])])
