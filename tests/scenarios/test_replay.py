"""Faults in a forward or backward pass."""

import math

import lightning as L
import pytest
import torch

from lightning_llmft import DualRecovery, Fault, FaultInjector, FeatureExtractor, UnrecoverableFault
from tests.support import (
    TinyLM,
    assert_same,
    events,
    fit,
    flip,
    gradient_fault,
    once,
    recover,
    same_weights,
    weight_fault,
)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(step=18, site="activation", module="blocks.0.mlp", bits=30, count=3),
        Fault(step=18, site="activation_grad", module="blocks.1.mlp.0", bits=30),
        gradient_fault(18),
    ],
    ids=lambda fault: fault.site,
)
def test_a_transient_fault_is_replayed(fault):
    run = recover([fault])
    assert run.faults == [(18, "transient", "replay")]
    assert run.callback(DualRecovery).incidents[-1].rank == 0


def test_a_flipped_loss_is_replayed():
    run = fit([FaultInjector([Fault(step=18, site="loss", bits=28)]), DualRecovery()])
    assert run.faults == [(18, "transient", "replay")]
    assert_same(run, fit())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_replay_and_rollback_in_every_precision(precision, accumulate):
    half, stored_half = precision != "32-true", precision == "bf16-true"
    faults = [
        Fault(step=15, site="activation_grad", module="blocks.1.mlp.0", bits=14 if half else 30, count=200),
        weight_fault(19, bits=6 if stored_half else 22, micro_batch=min(1, accumulate - 1)),
    ]
    run = recover(faults, precision=precision, accumulate_grad_batches=accumulate, steps=21)
    assert run.faults == [(15, "transient", "replay"), (19, "corrupt_state", "rollback")]
    if half:
        assert run.flips[0].dtype == ("float16" if precision == "16-mixed" else "bfloat16")


# Ten batches an epoch make windows of 4, 4 and 2.
@pytest.mark.parametrize(("step", "micro_batch"), [(4, 0), (4, 1), (4, 2), (4, 3), (5, 0), (5, 1)])
def test_accumulation_with_a_short_last_window(step, micro_batch, tmp_path):
    fault = Fault(step=step, micro_batch=micro_batch, site="activation", module="blocks.0.mlp.0", bits=30, count=4)
    run = recover([fault], others=lambda: [FeatureExtractor(path="features")], accumulate_grad_batches=4, steps=8)
    assert run.faults == [(step, "transient", "replay")]
    assert {change.micro_batch for change in run.flips} == {micro_batch}
    assert [row["step"] for row in events("features")] == list(range(8)) * 3  # three runs, one row a step


class PlainHook(L.Callback):
    """Corrupts one gradient with an ordinary tensor hook."""

    def __init__(self, step, value):
        self.step, self.value = step, value

    def on_train_start(self, trainer, module):
        first = once()

        def corrupt(gradient):
            if first(trainer.global_step == self.step):
                gradient = gradient.clone()
                gradient[3, 5] = self.value
            return gradient

        module.head.weight.register_hook(corrupt)


def test_an_infinite_gradient_never_reaches_the_moments():
    moments = []

    def watch():
        def look(trainer, *_):
            moments.append(all(state["exp_avg"].isfinite().all() for state in trainer.optimizers[0].state.values()))

        moments.clear()
        return [L.pytorch.callbacks.LambdaCallback(on_train_batch_end=look)]

    run = recover(lambda: PlainHook(1, math.inf), others=watch, steps=5)
    assert moments == [True] * 5
    assert run.incidents == [(1, "transient", "replay")]
    assert "head.weight was not finite" in run.alarms[0].reason


def test_a_modest_silent_fault_from_a_plain_hook():
    assert recover(lambda: PlainHook(20, 5.0)).faults == [(20, "transient", "replay")]


def test_a_plain_forward_hook_fault():
    class Hardware(L.Callback):
        def on_train_start(self, trainer, module):
            first = once()

            def corrupt(_, __, output):
                if first(trainer.global_step == 20):
                    output = output.clone()
                    output[0, 0, 0] = 1e4
                return output

            module.blocks[0].mlp[2].register_forward_hook(corrupt)

    assert recover(Hardware).faults == [(20, "transient", "replay")]


def test_an_audit_repairs_the_lowest_bit_and_blames_nobody_for_it():
    run = recover([gradient_fault(6, bits=0, count=200)], DualRecovery(audit_every=3), steps=8)
    assert run.incidents == []
    assert [event["step"] for event in events() if event["event"] == "outvoted"] == [6]
    assert run.alarms == []


def test_a_fault_in_the_self_test():
    assert recover([gradient_fault(0, bits=20)], steps=3).incidents == [(0, "transient", "replay")]


def test_a_second_fault_during_the_replay():
    run = recover([gradient_fault(5), gradient_fault(5, attempt=1, parameter="head.weight")], steps=8)
    assert run.incidents == [(5, "transient", "replay")]
    assert [change.attempt for change in run.flips] == [0, 1]


def test_a_fault_in_the_audit_itself_keeps_the_good_result():
    run = fit([FaultInjector([gradient_fault(4, attempt=1)]), DualRecovery(audit_every=2)], steps=6)
    assert run.incidents == [(4, "transient", "replay")]
    assert_same(run, fit(steps=6))


def test_a_weight_flips_during_the_replay():
    run = recover([gradient_fault(5), weight_fault(5, attempt=1)], steps=8)
    assert run.incidents == [(5, "corrupt_state", "rollback")]


def test_no_two_attempts_agree():
    faults = [gradient_fault(5, attempt=attempt) for attempt in range(4)]
    recovery = DualRecovery()
    with pytest.raises(UnrecoverableFault, match=r"No two of 4.*persistent: host .*rank 0, device cpu") as stop:
        fit([FaultInjector(faults), recovery])
    assert [(item.step, item.verdict, item.action) for item in recovery.incidents] == [(5, "persistent", "stop")]
    saved = torch.load(stop.value.checkpoint, weights_only=True)
    assert saved["global_step"] == 5
    assert all(
        torch.equal(saved["state_dict"][name], weight) for name, weight in fit(steps=5).model.state_dict().items()
    )


@pytest.mark.parametrize(
    "fault",
    [
        gradient_fault(7, kind="permanent"),
        Fault(step=7, site="activation", module="blocks.0.mlp.0", bits=30, count=4, kind="permanent"),
        Fault(step=7, site="update", parameter="head.weight", bits=30, kind="permanent"),
    ],
    ids=lambda fault: fault.site,
)
def test_a_stuck_fault_is_not_blamed_on_the_data(fault):
    assert not same_weights(fit([FaultInjector([fault])], steps=10), fit(steps=10))
    recovery = DualRecovery()
    with pytest.raises(UnrecoverableFault, match="persistent"):
        fit([FaultInjector([fault]), recovery])
    assert [(item.step, item.verdict, item.action) for item in recovery.incidents] == [(7, "persistent", "stop")]


def test_loss_scaling_overflows_as_in_a_bare_run():
    options = {"precision": "16-mixed", "init_scale": 2.0**24, "steps": 30}
    run = fit([DualRecovery()], **options)
    assert_same(run, fit(**options))
    assert run.count("scaler_overflows") >= 5
    assert run.incidents == run.alarms == []


def test_an_overflow_that_does_not_repeat_is_a_fault():
    run = recover(lambda: PlainHook(7, math.inf), precision="16-mixed", steps=10)
    assert run.incidents == [(7, "transient", "replay")]
    assert [alarm.kind for alarm in run.alarms] == ["non_finite"]


@pytest.mark.parametrize("style", ["none", "dict"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_training_step_returns_none_or_a_dict(style, accumulate):
    class Model(TinyLM):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if style == "dict":
                return {"loss": loss, "extra": batch_idx}
            return None if batch_idx in (0, 1, 5) else loss

    options = {"make_model": Model, "accumulate_grad_batches": accumulate, "steps": 12}
    assert_same(fit([DualRecovery(audit_every=1)], **options), fit(**options))
    run = recover([gradient_fault(8), weight_fault(9)], **options)
    assert run.faults == [(8, "transient", "replay"), (9, "corrupt_state", "rollback")]


def test_a_closure_that_the_module_calls_itself():
    class Model(TinyLM):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            for group in optimizer.param_groups:
                group["lr"] *= 0.97
            optimizer_closure()
            optimizer.step()
            self.head.bias.data.mul_(0.5)

    assert len(recover([gradient_fault(5), weight_fault(12)], make_model=Model, steps=14).faults) == 2


def test_a_plain_hook_flips_a_weight_during_backward():
    class Hardware(L.Callback):
        def on_train_start(self, trainer, module):
            first = once()
            module.head.weight.register_hook(
                lambda _: flip(module.embed.weight, 3) if first(trainer.global_step == 12) else None
            )

    assert recover(Hardware).faults == [(12, "corrupt_state", "rollback")]


class SharedMetrics(TinyLM):
    """As in TRL's GRPO, the passes and the code between them write to other entries of one dict."""

    def __init__(self):
        super().__init__()
        self.metrics = {"train": {"losses": [], "batches": 0}}

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.metrics["train"]["losses"].append(repr(loss.item()))
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.metrics["train"]["batches"] += 1
        self.metrics["train"][f"epoch {self.current_epoch}"] = batch_idx
        self.metrics.pop("scratch", None) if batch_idx % 2 else self.metrics.update(scratch=batch_idx)


@pytest.mark.parametrize(
    ("fault", "action"),
    [
        (Fault(step=14, site="activation", module="norm", bits="top_exponent", region="row"), "replay"),
        (Fault(step=14, site="weight", parameter="norm.weight", bits="sign", count=16), "rollback"),
    ],
)
def test_a_dict_that_hooks_write_to_as_well_keeps_nothing_from_the_faulty_pass(fault, action):
    options = {"make_model": SharedMetrics, "steps": 16, "accumulate_grad_batches": 2}
    run = recover([fault], **options)
    assert [one[2] for one in run.faults] == [action]
    assert run.model.metrics == fit([], **options).model.metrics
