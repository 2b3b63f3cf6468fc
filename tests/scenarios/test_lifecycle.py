"""Checkpoints, repeated fits, errors, and what is left behind."""

import copy
import gc
import pickle
import weakref

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from lightning_llmft import (
    ConfigurationError,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    FeatureExtractor,
    LLMFTWarning,
    UnrecoverableFault,
)
from tests.support import TinyLM, bits, fit, gradient_fault, loader, make_trainer, same_weights, weight_fault

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")]


class Resumable(TinyLM):
    """Lightning does not save the generators, so this model draws nothing."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.mlp[3].p = 0.0


def run(callbacks, steps, ckpt_path=None):
    # From a checkpoint made at an epoch's end, Lightning itself would not repeat the uninterrupted run.
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=10, enable_version_counter=False)
    options = {"ckpt_path": ckpt_path, "steps": steps, "enable_checkpointing": True}
    return fit([*callbacks, saver], Resumable, lambda: loader(shuffle=False), **options)


def test_every_callback_resumes():
    def callbacks():
        faults = [gradient_fault(5), weight_fault(19), gradient_fault(20), weight_fault(26)]
        return [FaultInjector(faults), DualRecovery()]

    whole = run(callbacks(), 30)
    resumed = run(callbacks(), 30, "step=20.ckpt")
    assert same_weights(resumed, run([], 30))
    assert [step for step, *_ in resumed.faults] == [5, 19, 20, 26]
    assert resumed.incidents == whole.incidents
    assert resumed.alarms == whole.alarms
    assert resumed.flips == whole.flips
    assert resumed.callback(FeatureExtractor).features == whole.callback(FeatureExtractor).features
    assert resumed.count("steps") == 30


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_spent_fault_stays_spent_when_its_step_runs_again():
    def crash(trainer, *_):
        if trainer.global_step == 4:
            raise RuntimeError("power cut")

    options = {"enable_checkpointing": True, "steps": 7}
    with pytest.raises(RuntimeError, match="power cut"):
        fit(
            [FaultInjector([weight_fault(4)]), LambdaCallback(on_after_backward=crash), OnExceptionCheckpoint(".")],
            ckpt_path=None,
            **options,
        )
    assert len(fit([FaultInjector([weight_fault(4)])], ckpt_path="on_exception.ckpt", **options).flips) == 1


def test_a_permanent_fault_outlasts_a_resume():
    run([FaultInjector([gradient_fault(9, bits=0, kind="permanent")])], 10)
    resumed = run([FaultInjector([gradient_fault(9, bits=0, kind="permanent")])], 12, "step=10.ckpt")
    assert [change.step for change in resumed.flips] == [9, 10, 11]
    assert len({change.element for change in resumed.flips}) == 1


@pytest.mark.parametrize("protected_first", [True, False])
def test_checkpoints_load_with_and_without_the_callbacks(protected_first):
    first, second = ([DualRecovery()], []) if protected_first else ([], [DualRecovery()])
    run(first, 10)
    assert same_weights(run(second, 15, "step=10.ckpt"), run([], 15))


def test_state_from_a_later_release_is_refused():
    with pytest.raises(ConfigurationError, match=r"version 2.*Upgrade"):
        DualRecovery().load_state_dict({"version": 2})


def leftovers(model, trainer):
    loops = trainer.fit_loop.epoch_loop
    owners = [trainer, trainer.strategy, trainer.fit_loop, loops.val_loop, loops.automatic_optimization]
    owners += [*trainer.loggers, *trainer.callbacks]
    wrappers = [name for owner in owners for name, value in vars(owner).items() if hasattr(value, "__wrapped__")]
    hooks = [module._forward_hooks or module._compiled_call_impl for module in model.modules()]
    hooks += [weight._backward_hooks for weight in model.parameters()]
    hooks += [optimizer._optimizer_step_post_hooks for optimizer in trainer.optimizers]
    return wrappers + [table for table in hooks if table]


def test_nothing_is_left_behind():
    faults = [Fault(step=2, site="activation", module="norm", bits=30, count=9), gradient_fault(3), weight_fault(7)]
    faults.append(Fault(step=8, site="update", bits=30, parameter="head.weight"))

    def story(callbacks):
        L.seed_everything(0, verbose=False)
        model, trainer = TinyLM(), make_trainer(callbacks, steps=5)
        for steps in (5, 10):
            trainer.fit_loop.epoch_loop.max_steps = steps
            trainer.fit(model, loader())
            assert leftovers(model, trainer) == []
        return model, trainer, trainer.validate(model, loader(2, shuffle=False), verbose=False)

    with pytest.warns(LLMFTWarning, match="never struck"):  # at the end of the first fit
        model, trainer, metrics = story([FaultInjector(faults), recovery := DualRecovery()])
    assert [item.step for item in recovery.incidents] == [2, 3, 7, 8]
    assert metrics == story([])[2]
    assert leftovers(model, trainer) == []
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert bits(clone.state_dict()) == bits(model.state_dict())
    pickle.dumps(trainer.callbacks)


@pytest.mark.parametrize("during_rollback", [False, True])
def test_an_error_leaves_nothing_behind_and_no_bad_checkpoint(during_rollback, tmp_path):
    recovery, model = DualRecovery(snapshot_dir="snapshots"), TinyLM()

    before = {}

    def crash(trainer, *_):
        before.setdefault(trainer.global_step, bits(model.state_dict()))
        if trainer.global_step == 3 and (recovery.replaying or not during_rollback):
            raise RuntimeError("power cut")

    callbacks = [FaultInjector([weight_fault(6)]), recovery, LambdaCallback(on_after_backward=crash)]
    with pytest.raises(UnrecoverableFault if during_rollback else RuntimeError, match="power cut"):
        fit([*callbacks, OnExceptionCheckpoint(".")], lambda: model, enable_checkpointing=True)
    assert leftovers(model, model.trainer) == []
    assert list((tmp_path / "snapshots").iterdir()) == []
    saved, steps = torch.load("on_exception.ckpt", weights_only=True), 0 if during_rollback else 3
    assert saved["global_step"] == steps
    assert bits(saved["state_dict"]) == before[steps]


def test_callbacks_start_afresh_in_a_new_trainer():
    callbacks = [FaultInjector([gradient_fault(2)]), FaultDetector(), DualRecovery()]
    for _ in range(2):
        again = fit(callbacks, steps=4)
        assert (len(again.flips), len(again.alarms), len(again.incidents)) == (1, 1, 1)


def test_retained_batches_are_bounded():
    retained = weakref.WeakSet()

    class Marker:
        def __deepcopy__(self, memo):
            retained.add(clone := Marker())
            return clone

    class Model(TinyLM):
        def training_step(self, batch, batch_idx):
            gc.collect() if batch_idx == 39 else None
            sizes.append(len(retained))
            return self.loss(batch[0])

    sizes = []
    fit(
        [DualRecovery(snapshot_every=4)],
        Model,
        lambda: torch.utils.data.DataLoader([(rows, Marker()) for rows in loader(40)], batch_size=None),
        steps=40,
    )
    assert 4 < sizes[-1] <= 8


def test_the_learning_rate_finder_and_a_profiler():
    model, trainer = (
        TinyLM(),
        make_trainer([FaultInjector([weight_fault(3)]), recovery := DualRecovery()], 5, profiler="simple"),
    )
    Tuner(trainer).lr_find(model, loader(), num_training=25, update_attr=False)
    trainer.fit(model, loader())
    assert [item.step for item in recovery.incidents] == [3]


def test_a_copy_that_is_made_during_a_pass_has_no_probes():
    copies = []

    class Copying(TinyLM):
        def training_step(self, *args):
            copies.extend([copy.deepcopy(self.blocks), pickle.loads(pickle.dumps(self.blocks))])
            return super().training_step(*args)

    make_trainer([DualRecovery()], steps=2).fit(Copying(), loader())
    assert copies and not any(module._forward_hooks for clone in copies for module in clone.modules())
