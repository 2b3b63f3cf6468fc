"""What only a hand-written loop can do, right or wrong."""

import contextlib
import copy
import gc
import os
import pickle
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from lightning import Fabric
from lightning.pytorch.callbacks import Timer
from torch.utils.data import DataLoader

from lightning_llmft import (
    ConfigurationError,
    DualRecovery,
    FaultDetector,
    FaultInjector,
    Guard,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
    latest_checkpoint,
)
from lightning_llmft.integrations import runtimes
from tests.distributed.strategies import expect
from tests.frameworks.loops import adam, batches, in_accelerate, in_fabric, shard, start
from tests.ranks import on_ranks, rank
from tests.support import bits, events, flip, gradient_fault, once, sequences, weight_fault

pytestmark = pytest.mark.slow


def train(callbacks, step=None, steps=8, **options):
    """``step`` stands for the body of the loop."""
    fabric = Fabric(accelerator="cpu", devices=1)
    model = start()
    model, optimizer = fabric.setup(model, adam(model))
    options = {name: option(model) for name, option in options.items()}
    with Guard(fabric, model, optimizer, callbacks, **options) as guard:
        for batch in batches()[:steps]:
            (step or plain_step)(guard, model, optimizer, batch)
    return bits(list(model.parameters()))


def plain_step(guard, model, optimizer, batch):
    guard.backward(model, batch)
    optimizer.step()
    optimizer.zero_grad()


def recovers(step, faults=None, **options):
    faults = faults or [gradient_fault(3), weight_fault(6)]
    clean, recovery = train([], step, **options), DualRecovery()
    assert train([FaultInjector(faults)], step, **options) != clean
    assert train([FaultInjector(faults), recovery], step, **options) == clean
    return [(incident.step, incident.action) for incident in recovery.incidents]


@pytest.mark.parametrize("ranks", [1, 2])
@on_ranks()
def test_muon_for_the_matrices_and_adamw_for_the_rest(ranks):
    def optimizers(model):
        hidden = [weight for name, weight in model.named_parameters() if "mlp" in name and weight.dim() == 2]
        rest = [weight for weight in model.parameters() if all(weight is not other for other in hidden)]
        return [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(rest, lr=3e-3)]

    faults = [
        gradient_fault(3, rank=0),
        weight_fault(6, rank=ranks - 1),
        weight_fault(9, parameter="head.bias", rank=0),
    ]
    clean, recovery = in_accelerate(None, make_optimizers=optimizers), DualRecovery()
    assert "weights" in in_accelerate([FaultInjector(faults)], make_optimizers=optimizers).differences(clean)
    expect(in_accelerate([FaultInjector(faults), recovery], make_optimizers=optimizers).differences(clean), [])
    expect([incident.action for incident in recovery.incidents], ["replay", "rollback", "rollback"])


def halve(model):
    for weight in model.parameters():
        weight.grad.data.mul_(0.5)


@pytest.mark.parametrize("change", [halve, lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)])
def test_changing_gradients_outside_the_guard_is_refused(change):
    def step(guard, model, optimizer, batch):
        guard.backward(model, batch)
        change(model)
        optimizer.step()

    with pytest.raises(UnsupportedSetup, match=r"max_grad_norm.*before_update"):
        train([DualRecovery()], step)
    assert train([FaultDetector()], step) == train([], step)


def test_before_update_runs_again_in_a_rollback():
    assert recovers(None, before_update=lambda model: lambda: halve(model)) == [(3, "replay"), (6, "rollback")]


def test_zeroing_first_and_keeping_the_tensors():
    def step(guard, model, optimizer, batch):
        optimizer.zero_grad(set_to_none=False)
        guard.backward(lambda *, tokens: (model(tokens)["loss"], "more"), tokens=batch)
        optimizer.step()

    assert len(recovers(step)) == 2


def test_under_the_loops_own_autocast():
    def step(guard, model, optimizer, batch):
        with torch.autocast("cpu"):
            guard.backward(model.module, batch)
        optimizer.step()
        optimizer.zero_grad()

    assert len(recovers(step, [gradient_fault(3), weight_fault(6, bits="sign")])) == 2


def test_a_loop_that_leaves_out_an_update_and_edits_weights():
    def step(guard, model, optimizer, batch):
        guard.backward(model, batch)
        if guard.step != 4:
            optimizer.step()
        optimizer.zero_grad()
        if guard.step in (2, 4):
            model.head.weight.data.mul_(0.9)

    assert len(recovers(step)) == 2


def test_a_nan_batch_is_skipped_though_the_loop_steps():
    def spoilt(guard, model, optimizer, batch):
        factor = torch.nan if guard.step == 7 else 1
        guard.backward(lambda tokens: model(tokens)["loss"] * factor, batch)
        optimizer.step()
        optimizer.zero_grad()

    recovery = DualRecovery()
    assert train([recovery], spoilt) == train([], steps=7)
    assert [(incident.step, incident.action) for incident in recovery.incidents] == [(7, "skip")]


def test_the_loop_may_catch_an_error_and_go_on():
    def step(guard, model, optimizer, batch):
        if guard.step == 2:
            with pytest.raises(IndexError):
                guard.backward(model, batch + 1000)
        plain_step(guard, model, optimizer, batch)

    assert len(recovers(step)) == 2


def test_a_signal_waits_for_the_rollback():
    recovery, first, seen = DualRecovery(), once(), []

    def step(guard, model, optimizer, batch):
        def compute_loss(tokens):
            if first(recovery.replaying and guard.step == 3):
                os.kill(os.getpid(), signal.SIGUSR1)
            return model(tokens)

        guard.backward(compute_loss, batch)
        optimizer.step()
        optimizer.zero_grad()

    def handle(*_):
        seen.append((recovery.replaying, len(recovery.incidents)))

    before = signal.signal(signal.SIGUSR1, handle)
    train([FaultInjector([weight_fault(6)]), recovery], step)
    assert seen == [(False, 1)]
    assert signal.signal(signal.SIGUSR1, before) is handle


@pytest.mark.parametrize("ending", ["close", "forget"])
def test_nothing_is_left_behind(ending):
    fabric, plain = Fabric(accelerator="cpu", devices=1), start()
    model, optimizer = fabric.setup(plain, adam(plain))
    before = [set(vars(one)) for one in (fabric, optimizer)]
    guard = Guard(fabric, model, optimizer, [FaultInjector([gradient_fault(1)]), DualRecovery(snapshot_dir="kept")])
    for batch in batches()[:3]:
        plain_step(guard, model, optimizer, batch)
    if ending == "close":
        guard.close()
        with pytest.raises(ConfigurationError, match="closed"):
            guard.backward(model, batch)
    del guard
    gc.collect()
    assert [set(vars(one)) for one in (fabric, optimizer)] == before
    assert not list(Path("kept").iterdir()) and events()[-1]["event"] == "end"
    assert bits(copy.deepcopy(plain).state_dict()) == bits(pickle.loads(pickle.dumps(plain)).state_dict())


def test_a_fault_that_never_struck_is_reported():
    with pytest.warns(LLMFTWarning, match="never struck"):
        train([FaultInjector([gradient_fault(99)])])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"accelerator": "cpu"}, "must be an Accelerator or a Fabric"),
        ({"callbacks": [Timer()]}, "lightning_llmft's callbacks"),
        ({"callbacks": [FaultDetector(), FaultDetector()]}, "takes one FaultDetector"),
        ({"optimizer": []}, "`optimizer` must be"),
        ({"max_grad_norm": 0}, "`max_grad_norm` must be"),
        ({"model": torch.nn.Linear(1, 1)}, "that `fabric.setup` returned"),
    ],
)
def test_a_wrong_argument(change, message):
    fabric, model = Fabric(accelerator="cpu", devices=1), start()
    model, optimizer = fabric.setup(model, adam(model))
    with pytest.raises(ConfigurationError, match=message):
        Guard(**{"accelerator": fabric, "model": model, "optimizer": optimizer} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda guard, model, batch: guard.backward(model(batch)["loss"]), "takes a function and its batch"),
        (lambda guard, model, batch: guard.backward(lambda: None), "It returned NoneType"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(ConfigurationError, match=message):
        train([DualRecovery()], lambda guard, model, _, batch: call(guard, model, batch))


@on_ranks(2)
def test_saving_on_one_rank_alone_is_an_error_and_no_hang():
    runtimes.PATIENCE = timedelta(seconds=1)
    model = start()
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, adam(model))
    guard = Guard(accelerator, model, optimizer, [DualRecovery()])
    plain_step(guard, model, optimizer, batches()[0])
    if rank() == 0:
        with pytest.raises(UnsupportedSetup, match="on rank 0 alone"):
            accelerator.save_state("checkpoint")


@on_ranks(1)
def test_checkpoints_load_with_and_without_the_guard():
    def run(callbacks, action):
        model = start()
        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(model, adam(model))
        with Guard(accelerator, model, optimizer, callbacks) as guard:
            plain_step(guard, model, optimizer, batches()[0])
            if callbacks:
                action(accelerator)
        if not callbacks:
            action(accelerator)
        return bits(model.state_dict())

    for saving, loading in (([DualRecovery()], []), ([], [DualRecovery()])):
        folder = f"saved-{len(saving)}"
        saved = run(saving, lambda accelerator, folder=folder: accelerator.save_state(folder))
        assert run(loading, lambda accelerator, folder=folder: accelerator.load_state(folder)) == saved


def test_a_large_edit_in_place_of_an_update_is_kept():
    def step(guard, model, optimizer, batch):
        guard.backward(model, batch)
        if guard.step == 4:
            model.head.weight.data.mul_(1000)
        else:
            optimizer.step()
        optimizer.zero_grad()

    assert train([DualRecovery(snapshot_every=3)], step) == train([], step)


@pytest.mark.parametrize("first_half", ["guard", "fabric"])
def test_accumulating_without_saying_so_is_refused(first_half):
    def step(guard, model, optimizer, batch):
        if guard.step >= 5:
            guard.backward(model, batch) if first_half == "guard" else model(batch)["loss"].backward()
        plain_step(guard, model, optimizer, batch)

    with pytest.raises(UnsupportedSetup, match="sync=False"):
        train([DualRecovery()], step)


def test_a_loss_from_outside_the_function_is_refused():
    def step(guard, model, optimizer, batch):
        loss = model(batch)["loss"]
        guard.backward(lambda: loss)

    with pytest.raises(ConfigurationError, match="whole forward pass itself"):
        train([DualRecovery()], step)


def test_a_guard_that_is_never_used_says_so():
    with pytest.warns(LLMFTWarning, match="nothing is protected"):
        train([DualRecovery()], lambda guard, model, optimizer, batch: optimizer.step())


def test_weights_alone_are_not_the_newest_checkpoint():
    fabric, model = Fabric(accelerator="cpu", devices=1), start()
    model, optimizer = fabric.setup(model, adam(model))
    with Guard(fabric, model, optimizer, [FaultDetector()]) as guard:
        fabric.save("whole.ckpt", {"model": model, "optimizer": optimizer})
        plain_step(guard, model, optimizer, batches()[0])
        fabric.save("weights.ckpt", {"model": model})
    assert latest_checkpoint(".").name == "whole.ckpt"


def on_accelerate(callbacks, *more, **options):
    model = start()
    accelerator = Accelerator(cpu=True, **options)
    model, optimizer, *more = accelerator.prepare(model, adam(model), *more)
    return accelerator, Guard(accelerator, model, optimizer, callbacks), model, optimizer, *more


@on_ranks(1)
def test_a_stop_saves_a_stateful_loader_where_its_step_begins():
    def run(callbacks, resume=None):
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        # With a generator of its own, or starting to iterate would draw from the one that dropout uses.
        rows = DataLoader(sequences(80), batch_size=8, generator=torch.Generator())
        accelerator, guard, model, optimizer, rows = on_accelerate(callbacks, rows, dataloader_config=config)
        if resume:
            accelerator.load_state(str(resume))
        for batch in rows:
            plain_step(guard, model, optimizer, batch)
        return bits(list(model.parameters()))

    checkpoint = None
    for step in (6, 7):  # the second stop goes back to where the run was loaded
        stuck = FaultInjector([weight_fault(step, kind="permanent")])
        with pytest.raises(UnrecoverableFault, match="before step 4") as stop:
            run([stuck, DualRecovery(snapshot_every=4)], checkpoint)
        checkpoint = stop.value.checkpoint
    assert run([DualRecovery()], checkpoint) == run([])


@on_ranks(2)
def test_an_error_that_one_rank_alone_catches_is_no_hang():
    runtimes.PATIENCE = timedelta(seconds=2)
    _, guard, model, optimizer = on_accelerate([DualRecovery()])
    for ranks in ((0, 1), (1,)):
        plain_step(guard, model, optimizer, batches()[0])
        if rank() in ranks:
            with pytest.raises(ZeroDivisionError):
                guard.backward(lambda: 1 / 0)
    if rank() == 1:
        with pytest.raises(UnsupportedSetup, match="error that other ranks did not have"):
            guard.backward(model, batches()[0])


@on_ranks(2)
def test_replicas_that_part_on_purpose():
    def run(callbacks):
        _, guard, model, optimizer = on_accelerate(callbacks)
        for number, batch in enumerate(batches()[:9]):
            with model.no_sync() if number > 4 else contextlib.nullcontext():
                plain_step(guard, model, optimizer, batch)
        guard.close()
        return bits(list(model.parameters()))

    recovery = DualRecovery()
    assert run([recovery]) == run([])
    expect([one for one in recovery.incidents if one.verdict != "reproducible"], [])


@on_ranks(2)
def test_a_rollback_within_a_window_forgets_unreduced_gradients():
    def run(callbacks, flips):
        model = shard(start())
        accelerator = Accelerator(cpu=True)
        optimizer = accelerator.prepare(adam(model))
        with Guard(accelerator, model, optimizer, callbacks) as guard:
            for number, batch in enumerate(batches()[:12]):
                model.set_requires_gradient_sync(sync := number % 2 == 1)
                guard.backward(model, batch, sync=sync)
                if sync:
                    optimizer.step()
                    optimizer.zero_grad()
                if number == 8:
                    if flips and rank() == 1:
                        model.reshard()
                        flip(model.head.weight._local_tensor, 30)
                    guard.verify()
        return bits(list(model.parameters()))

    clean, recovery = run([], False), DualRecovery()
    assert run([], True) != clean
    assert run([recovery], True) == clean
    expect([one.action for one in recovery.incidents], ["rollback"])


@on_ranks(2)
def test_a_sharded_stop_before_the_first_update_resumes_exactly():
    stuck = FaultInjector([weight_fault(2, kind="permanent", rank=1)])
    with pytest.raises(UnrecoverableFault, match="before step 0") as stop:
        in_fabric([stuck, DualRecovery()], sharded=True)
    resumed = in_fabric([DualRecovery()], sharded=True, resume=stop.value.checkpoint)
    expect(resumed.differences(in_fabric(None, sharded=True)), [])
