"""Manual optimization: faults after an update, bad data, errors, stops, and what is refused."""

import contextlib

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
)
from tests.distributed.strategies import blamed, expect, under
from tests.manual.recipes import Accumulates, Gan, MuonAndAdamW, ToggledGan, ZeroAfter, ZeroBefore
from tests.ranks import on_ranks
from tests.support import (
    assert_same,
    events,
    fit,
    flip,
    gradient_fault,
    loader,
    once,
    recover,
    same_weights,
    weight_fault,
)

pytestmark = pytest.mark.slow


def quick(**options):
    return DualRecovery(**{"probation": 0} | options)


def nan_in(step, module, **fields):
    return Fault(step=step, site="activation", module=module, corruption=lambda values, _: values * torch.nan, **fields)


class Spiky(ZeroBefore):
    def loss(self, batch):
        return super().loss(batch) * (1e4 if self.global_step == 15 else 1)


class SpikyGan(Gan):
    def generator_loss(self, batch, fake):
        return super().generator_loss(batch, fake) * (1e4 if self.global_step == 31 else 1)


@pytest.mark.parametrize(("recipe", "step"), [(Spiky, 15), (SpikyGan, 30)])
def test_a_false_alarm_is_harmless(recipe, step):
    run = fit([DualRecovery(snapshot_every=10)], recipe, steps=step + 4)
    assert_same(run, fit([], recipe, steps=step + 4))
    assert (step, "reproducible", "continue") in run.incidents
    assert not run.faults


def test_a_mild_false_alarm_before_the_update_needs_no_rollback():
    plain, audited = (fit([DualRecovery(audit_every=every)], MuonAndAdamW, steps=12) for every in (None, 2))
    assert_same(audited, plain)
    assert audited.count("replays") == plain.count("replays") + 5
    assert [audited.count(name) for name in ("rerun_steps", "snapshots")] == [plain.count("rerun_steps"), 1]


@pytest.mark.parametrize(("recipe", "step"), [(Gan, 8), (ToggledGan, 6)])
def test_audits_and_a_probation_cover_the_second_pass(recipe, step):
    # Attempt 2 is the first that gets past the critic's audit.
    faults = [gradient_fault(step, bits=22, attempt=2), gradient_fault(step + 4, bits=22, parameter="critic.0.weight")]
    run = recover(faults, DualRecovery(audit_every=step, snapshot_every=6), make_model=recipe, steps=step + 8)
    assert run.faults == [(step, "transient", "replay"), (step + 4, "transient", "replay")]


def test_a_probation_ends_though_the_counter_skips_its_last_step():
    fit([FaultInjector([nan_in(2, "head")]), DualRecovery(probation=4)], MuonAndAdamW, steps=12)
    assert [one["step"] for one in events() if one["event"] == "probation_over"] == [8]


def test_a_rollback_to_a_snapshot_with_gradients_under_way():
    run = recover([weight_fault(9)], quick(snapshot_every=4), make_model=ToggledGan, steps=12)
    assert run.faults == [(9, "corrupt_state", "rollback")]


@pytest.mark.parametrize(("recipe", "weight"), [(Gan, "critic.0.weight"), (ZeroBefore, "head.weight")])
def test_a_wrong_update(recipe, weight):
    run = recover([Fault(step=6, site="update", bits="sign", parameter=weight)], quick(), make_model=recipe, steps=10)
    assert [step for step, *_ in run.faults] == [6]


def test_a_flip_between_two_updates():
    def hardware():
        first = once()

        def strike(trainer, module, _):
            if first(trainer.global_step == 9):
                flip(module.head.weight, 22, unseen=True)

        return LambdaCallback(on_before_backward=strike)

    assert recover(hardware, quick(), make_model=Gan, steps=12).faults == [(8, "corrupt_state", "rollback")]


def test_a_fault_in_the_last_run():
    faults = [nan_in(4, "head"), gradient_fault(4, bits=22, attempt=3)]
    run = recover(faults, quick(), make_model=ZeroBefore, steps=6)
    assert run.faults == [(4, "transient", "replay")] * 2


@pytest.mark.parametrize("recipe", [Accumulates, ZeroAfter])
def test_validation_clears_the_gradients(recipe):
    options = {"validation": loader(1, shuffle=False), "val_check_interval": 4, "steps": 9}
    faults = [nan_in(4, "head"), weight_fault(7)]
    run = recover(faults, quick(), make_model=recipe, **options)
    assert [step for step, *_ in run.faults] == [4, 7]


class Normalized(Gan):
    """Running statistics change in both passes, and the generator's activations are recomputed in the second."""

    def __init__(self):
        super().__init__()
        self.critic[2] = nn.BatchNorm1d(16)

    def fake(self, batch):
        return checkpoint(super().fake, batch, use_reentrant=False)


class SeveralEpochs(ZeroBefore):
    def training_step(self, batch, batch_idx):
        for _ in range(2):
            super().training_step(batch, batch_idx)


class OwnBackward(ZeroBefore):
    def manual_backward(self, loss):
        loss.backward()


class DecaysGradients(ZeroBefore):
    def training_step(self, batch, batch_idx):
        for weight in self.parameters():
            if weight.grad is not None:
                weight.grad.mul_(0.5)
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class ZeroesInHook(ZeroBefore):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def on_train_batch_end(self, *_):
        self.optimizers().zero_grad(set_to_none=False)


class ZeroesByHand(ZeroesInHook):
    def on_train_batch_end(self, *_):
        for weight in self.parameters():
            weight.grad.zero_()


class Swallows(ZeroBefore):
    def training_step(self, batch, batch_idx):
        with contextlib.suppress(BaseException):
            super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    "recipe", [Normalized, SeveralEpochs, OwnBackward, DecaysGradients, ZeroesInHook, ZeroesByHand, Swallows]
)
def test_other_habits(recipe):
    faults = [nan_in(4, "head"), weight_fault(8)]
    run = recover(faults, quick(snapshot_every=6), make_model=recipe, steps=10)
    assert run.faults == [(4, "transient", "replay"), (8, "corrupt_state", "rollback")]


class Careful(ZeroBefore):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss := self.loss(batch) * (torch.nan if batch_idx == 2 else 1))
        if loss.isfinite():
            optimizer.step()


def test_a_batch_that_the_recipe_drops_stays_dropped_unless_a_fault_was_the_cause():
    run = recover([nan_in(5, "head")], quick(), make_model=Careful, steps=8)
    assert [step for step, *_ in run.faults] == [5]


class BadData(Gan):
    def generator_loss(self, batch, fake):
        return super().generator_loss(batch, fake) * (torch.nan if self.global_step == 5 else 1)


def test_an_update_that_is_nan_every_time_is_skipped_and_stays_so():
    plain = fit([quick()], BadData, steps=12)
    assert plain.incidents == [(4, "reproducible", "skip")]
    assert all(weight.isfinite().all() for weight in plain.model.parameters())
    assert_same(fit([FaultInjector([weight_fault(2), weight_fault(8)]), quick()], BadData, steps=12), plain)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("recipe", [MuonAndAdamW, Gan])
def test_a_loss_scaler_overflows(recipe):
    options = {"precision": "16-mixed", "init_scale": 2.0**24, "steps": 16}
    run = fit([DualRecovery()], recipe, **options)
    assert_same(run, fit([], recipe, **options))
    assert run.count("scaler_overflows")
    assert not run.faults


@pytest.mark.parametrize(("recipe", "at"), [(ZeroBefore, 4), (Accumulates, 2), (Gan, 4), (Gan, 5)])
@pytest.mark.parametrize("hook", ["on_before_backward", "on_before_optimizer_step"])
def test_an_error_that_does_not_come_back(recipe, at, hook):
    first = once()

    def fail(trainer, *_):
        if first(trainer.global_step == at):
            raise RuntimeError("index out of range")

    run = fit([LambdaCallback(**{hook: fail}), quick()], recipe, steps=8, profiler="simple")
    assert_same(run, fit([], recipe, steps=8))
    assert not first()


def test_an_error_that_comes_back_stands():
    def fail(trainer, *_):
        if trainer.global_step == 5:
            raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug"):
        fit([LambdaCallback(on_before_backward=fail), quick()], Gan, steps=8)


def test_observers_and_guarded_code_see_each_step_once():
    seen, written, recovery = [], [], quick(observers=["LambdaCallback"])

    class Writes(Gan):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            if not recovery.replaying:
                written.append(self.global_step)

    observer = LambdaCallback(on_before_optimizer_step=lambda trainer, *_: seen.append(trainer.global_step))
    run = fit([observer, FaultInjector([nan_in(4, "head"), weight_fault(6)]), recovery], Writes, steps=8)
    assert len(run.faults) == 2
    assert (seen, written) == ([*range(8)], [2, 4, 6, 8])


def without_dropout(recipe):
    """Lightning does not save the generators."""

    def make():
        for module in (model := recipe()).modules():
            module.p = 0.0
        return model

    return {"make_model": make, "data": lambda: loader(shuffle=False), "steps": 28}


@pytest.mark.filterwarnings("ignore:(Be aware that when using|You're resuming from a checkpoint|Using ModelCheckpoint)")
@pytest.mark.parametrize("recipe", [MuonAndAdamW, Gan])
def test_checkpoints_and_stops_resume(recipe):
    options = without_dropout(recipe)
    clean = fit(**options)
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=20)
    stuck = Fault(step=20, site="weight_grad", parameter="head.weight", corruption=noise(), kind="permanent")
    with pytest.raises(UnrecoverableFault, match="step 20") as stop:
        fit(
            [saver, FaultInjector([weight_fault(8), stuck]), quick(snapshot_every=10)],
            enable_checkpointing=True,
            **options,
        )
    for path in ("step=20.ckpt", stop.value.checkpoint):
        resumed = fit([FaultInjector([weight_fault(24)]), quick()], ckpt_path=path, **options)
        assert same_weights(resumed, clean)
        assert resumed.faults[-1] == (24, "corrupt_state", "rollback")


def noise():
    source = torch.Generator().manual_seed(0)
    return lambda values, _: 1e30 * (1 + 1e3 * torch.rand(values.shape, generator=source) ** 8)


@pytest.mark.parametrize("recipe", [ZeroBefore, Gan])
def test_stepping_down_to_detection_finishes_the_step(recipe):
    stuck = weight_fault(4, kind="permanent", bits="sign")
    with pytest.warns(LLMFTWarning, match="Going on with detection alone"):
        run = fit([FaultInjector([stuck]), quick(on_unrecoverable="warn")], recipe, steps=8)
    steps = [int(entry["step"]) for one in run.trainer.optimizers for entry in one.state.values()]
    assert set(steps) == {8 // recipe.updates}


class Noisy(SpikyGan):
    def __init__(self, source):
        super().__init__()
        for weight in self.parameters():
            weight.register_hook(lambda grad: grad * (1 + 1e-5 * torch.randn(grad.shape, generator=source())))


@pytest.mark.filterwarnings("ignore::lightning_llmft.LLMFTWarning")
def test_under_noise_only_a_fault_in_the_second_pass_is_blamed():
    source = torch.Generator().manual_seed(0)
    fault = gradient_fault(36, bits="top_exponent")
    run = fit([FaultInjector([fault]), FaultDetector(budget=0), quick()], lambda: Noisy(lambda: source), steps=40)
    assert run.faults == [(36, "transient", "replay")]
    assert max(float(one["exp_avg"].abs().max()) for one in run.trainer.optimizers[1].state.values()) < 1e4


class Uncounted(ZeroBefore):
    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)


class StepsInHook(ZeroBefore):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))

    def on_train_batch_end(self, *_):
        self.optimizers().step()


class NoOptimizer(ZeroBefore):
    def configure_optimizers(self):
        return None


@pytest.mark.filterwarnings("ignore:.*no optimizer")
@pytest.mark.parametrize(
    ("recipe", "name"),
    [(Uncounted, "`global_step` stayed at 0"), (StepsInHook, "outside `training_step`"), (NoOptimizer, "without an")],
)
def test_refused_by_name(recipe, name):
    with pytest.raises(UnsupportedSetup, match=name):
        fit([DualRecovery()], recipe, max_epochs=1)


def test_nothing_is_left_on_the_optimizers():
    trainer = fit([DualRecovery()], Gan, steps=2).trainer
    owners = [*trainer.optimizers, *trainer.strategy._lightning_optimizers, trainer.strategy, trainer.precision_plugin]
    assert not [name for one in owners for name, value in vars(one).items() if type(value).__name__ == "_Wrapper"]


@on_ranks(2)
def test_fsdp2_recovers_and_fsdp1_is_refused():
    run = recover([nan_in(3, "head", rank=1), weight_fault(6, rank=1)], quick(), **under("fsdp2", ZeroBefore, steps=8))
    expect([one[:2] for one in blamed(run)], [(3, "transient"), (6, "corrupt_state")])
    with pytest.raises(UnsupportedSetup, match="manual optimization with FSDP1"):
        fit([DualRecovery()], **under("fsdp1", ZeroBefore))


@on_ranks(2)
def test_a_probation_on_two_ranks():
    options = under("ddp", ToggledGan, steps=12, strategy=lambda: DDPStrategy(find_unused_parameters=True))
    faults = [nan_in(3, "critic.0", rank=1), gradient_fault(6, bits=22, rank=0, attempt=2)]
    expect(blamed(recover(faults, **options)), [(3, "transient", 1), (6, "transient", 0)])
