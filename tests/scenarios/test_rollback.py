"""Faults in stored state."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultInjector,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
    latest_checkpoint,
)
from tests.support import (
    TinyLM,
    assert_same,
    bits,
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


class OwnAdamW(torch.optim.AdamW):
    """Its updates have no bounds, since a step of its own may do anything."""

    def step(self, closure=None):
        return super().step(closure)


class Unbounded(TinyLM):
    def optimizer(self):
        return OwnAdamW(self.parameters(), lr=self.lr)


def partly_frozen():
    model = TinyLM()
    model.embed.requires_grad_(False)
    return model


@pytest.mark.parametrize("snapshot_dir", [None, "snap shots"])
@pytest.mark.parametrize(
    "fault",
    [
        weight_fault(13),
        weight_fault(13, parameter="embed.weight", count=20),
        Fault(step=13, site="optimizer_state", parameter="head.weight", state="exp_avg", bits=22),
        Fault(step=13, site="optimizer_state", parameter="head.weight", state="exp_avg_sq", bits=30),
        Fault(step=13, site="optimizer_state", parameter="head.weight", state="step", bits=22),
    ],
    ids=["weight", "frozen", "first-moment", "second-moment", "step-counter"],
)
def test_rollback_across_an_epoch_boundary(fault, snapshot_dir):
    recovery = DualRecovery(snapshot_every=7, snapshot_dir=snapshot_dir)
    run = recover([fault], recovery, make_model=partly_frozen, validation=loader(2, shuffle=False), steps=16)
    assert run.faults == [(13, "corrupt_state", "rollback")]
    assert "restored step 7 and ran 6 steps again" in recovery.incidents[-1].message
    assert snapshot_dir is None or list(Path(snapshot_dir).iterdir()) == []


@pytest.mark.parametrize("step", [0, 1, 7, 8])
def test_rollback_at_and_next_to_a_snapshot(step):
    run = recover([weight_fault(step)], DualRecovery(snapshot_every=7), steps=10)
    assert run.incidents == [(step, "corrupt_state", "rollback")]


def test_past_steps_see_their_own_step_and_epoch():
    class Scheduled(TinyLM):
        def loss(self, batch):
            return super().loss(batch) * (1 + self.global_step / 50 + self.current_epoch / 5)

    assert len(recover([weight_fault(23)], make_model=Scheduled).faults) == 1


@pytest.mark.parametrize("state", [None, "exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("step", [0, 8, 11])
def test_a_wrong_update_is_found_by_its_jump(step, state):
    fault = Fault(step=step, site="update", parameter="head.weight", state=state, bits=30)
    run = recover([fault], DualRecovery(snapshot_every=9), make_model=Unbounded, steps=12)
    assert run.incidents == [(step, "corrupt_state", "rollback")]


def test_a_wrong_update_is_found_by_a_sustained_rise():
    # Sign flips leave every magnitude as it was. The loss alone shows them, after a newer snapshot.
    fault = Fault(step=44, site="update", parameter="norm.weight", bits="sign", count=32)
    run = recover([fault], DualRecovery(snapshot_every=15), logs=False, make_model=Unbounded, steps=55)
    assert run.faults == [(44, "corrupt_state", "rollback")]
    assert "sustained_rise" in [alarm.kind for alarm in run.alarms]


def test_a_checkpoint_of_a_step_that_proves_wrong_is_not_resumed():
    fault = Fault(step=44, site="update", parameter="norm.weight", bits="sign", count=32)
    saver = ModelCheckpoint("saved", every_n_train_steps=15, save_top_k=-1)
    fit(
        [FaultInjector([fault]), DualRecovery(snapshot_every=15), saver], Unbounded, steps=55, enable_checkpointing=True
    )
    with pytest.warns(LLMFTWarning, match=r"step=45\.ckpt holds the results of a faulty step"):
        assert latest_checkpoint("saved").name.endswith("step=30.ckpt")


@pytest.mark.parametrize("second", [gradient_fault(6, attempt=3), weight_fault(6, attempt=3, parameter="head.bias")])
def test_a_second_fault_during_the_rollback(second):
    run = recover([weight_fault(6), second], steps=9)
    assert run.incidents == [(6, "corrupt_state", "rollback")]
    assert len(run.flips) == 2


def test_a_rollback_heals_an_earlier_fault_that_slipped_through():
    run = recover([gradient_fault(3, bits=21), weight_fault(6)], logs=False, steps=9)
    assert "Running step 3 again gave another result" in run.callback(DualRecovery).incidents[0].message


def test_the_same_tensor_may_be_hit_again_and_again():
    assert len(recover([weight_fault(step) for step in (3, 5, 7, 9)], steps=11).faults) == 4


@pytest.mark.parametrize("bit", [30, 22])
def test_a_stuck_weight_bit(bit):
    recovery = DualRecovery(snapshot_every=5)
    with pytest.raises(UnrecoverableFault, match=r"blocks\.1\.mlp\.2\.weight.*third rollback") as stop:
        fit([FaultInjector([weight_fault(8, bits=bit, count=8, kind="permanent")]), recovery], data=unshuffled)
    assert [(item.verdict, item.action) for item in recovery.incidents] == [("persistent", "stop")]
    saved, clean = torch.load(stop.value.checkpoint, weights_only=True), fit(data=unshuffled, steps=5).state()
    assert saved["global_step"] == 5
    assert bits(saved["state_dict"]) == bits(clean["model"])
    assert bits(saved["optimizer_states"]) == bits(clean["optimizers"])
    assert saved["lr_schedulers"] == clean["schedulers"]
    assert fit([DualRecovery()], ckpt_path=stop.value.checkpoint, steps=9).trainer.global_step == 9


def unshuffled():
    return loader(shuffle=False)


@pytest.mark.parametrize("step", [0, 5])
def test_a_stuck_bit_is_not_mistaken_for_a_tensor_that_updates_itself(step):
    with pytest.raises(UnrecoverableFault, match="persistent"):
        fit([FaultInjector([weight_fault(step, kind="permanent")]), DualRecovery(snapshot_every=5)])


def test_a_stop_can_be_a_warning():
    injector = FaultInjector([weight_fault(8, count=8, kind="permanent")])
    with pytest.warns(LLMFTWarning, match="persistent.*detection alone"):
        run = fit([injector, DualRecovery(on_unrecoverable="warn")], steps=14)
    assert run.incidents == [(8, "persistent", "stop")]
    assert run.state()["counters"] == fit(steps=14).state()["counters"]
    assert run.state()["schedulers"] == fit(steps=14).state()["schedulers"]


def flip_when(hook, bit, step):
    first = once()

    def corrupt(trainer, module, *_):
        if first(trainer.global_step == step):
            flip(module.head.weight, bit)

    return LambdaCallback(**{hook: corrupt})


class BetweenUpdateAndFile(ModelCheckpoint):
    """Lets the hardware strike at the last moment, where no user hook runs."""

    def _save_checkpoint(self, trainer, filepath):
        if trainer.global_step == 10:
            # Validation is user code, after which only an absurd value is told from an edit.
            flip(trainer.lightning_module.head.weight, 30 if trainer.validating else 2)
        super()._save_checkpoint(trainer, filepath)


@pytest.mark.parametrize("when", ["step", "epoch", "validation"])
@pytest.mark.parametrize("hardware", ["weight", "update", "user-gap", "last-moment"])
def test_the_only_checkpoint_is_good(hardware, when, tmp_path):
    def saved(name, broken, *protection):
        kind = BetweenUpdateAndFile if broken and hardware == "last-moment" else ModelCheckpoint
        options = {"step": {"every_n_train_steps": 5}, "validation": {"save_on_train_epoch_end": False}}.get(when, {})
        faults = {
            "weight": [FaultInjector([weight_fault(9)])],
            "update": [FaultInjector([Fault(step=9, site="update", parameter="head.weight", bits=30)])],
            "user-gap": [flip_when("on_train_batch_end", 30, step=10)],
        }.get(hardware, [])
        callbacks = [*(faults if broken else []), *protection, kind(tmp_path / name, save_top_k=1, **options)]
        validation = loader(2, shuffle=False) if when == "validation" else None
        fit(callbacks, steps=10, enable_checkpointing=True, validation=validation)
        (path,) = (tmp_path / name).iterdir()
        checkpoint = torch.load(path, weights_only=True)
        return bits([checkpoint[part] for part in ("state_dict", "optimizer_states", "lr_schedulers", "loops")])

    assert saved("protected", True, DualRecovery()) == saved("clean", False) != saved("unprotected", True)


def test_validation_never_sees_corrupt_state():
    fault = weight_fault(4, bits=30, micro_batch=0)
    options = {"validation": loader(2, shuffle=False), "val_check_interval": 5, "accumulate_grad_batches": 4}
    run = recover([fault], steps=6, **options)  # validation comes in the middle of that window
    assert run.incidents == [(4, "corrupt_state", "rollback")]


def damage_snapshots(how, newest_files=0):
    def damage(trainer, *_):
        if trainer.global_step == 12:
            for path in sorted(Path("snapshots").glob("*/*.bin"), key=lambda path: int(path.stem))[-newest_files:]:
                data = path.read_bytes()
                path.unlink() if how == "lost" else path.write_bytes(bytes([data[0] ^ 1]) + data[1:])

    return LambdaCallback(on_train_batch_start=damage)


@pytest.mark.parametrize("how", ["flipped", "lost"])
def test_the_older_snapshot_serves_when_the_newer_is_damaged(how):
    recovery = DualRecovery(snapshot_every=5, snapshot_dir="snapshots")
    run = fit([FaultInjector([weight_fault(13)]), damage_snapshots(how, newest_files=1), recovery], steps=16)
    assert_same(run, fit(steps=16))
    assert "restored step 5 and ran 8 steps again" in recovery.incidents[-1].message
    assert [event["snapshot"] for event in events() if event["event"] == "snapshot_damaged"] == [10]


def test_the_run_stops_when_every_snapshot_is_damaged(tmp_path):
    recovery = DualRecovery(snapshot_every=5, snapshot_dir="snapshots")
    callbacks = [FaultInjector([weight_fault(13)]), damage_snapshots("flipped"), recovery]
    with (
        pytest.warns(LLMFTWarning, match="was not written"),
        pytest.raises(UnrecoverableFault, match="No intact snapshot") as stop,
    ):
        fit([*callbacks, L.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True)
    assert stop.value.checkpoint is None
    assert list(tmp_path.rglob("*.ckpt")) == []
    assert [(item.verdict, item.action) for item in recovery.incidents[-1:]] == [("corrupt_state", "stop")]


def test_too_little_host_memory_is_said_at_the_start():
    model = TinyLM()
    size = 2 * 3 * sum(weight.nbytes for weight in model.parameters())
    with pytest.raises(UnsupportedSetup, match=rf"needs {size / 1000:.0f} kB of host memory.*snapshot_dir"):
        fit([DualRecovery(max_host_gb=size * 0.99e-9)], lambda: model)
    assert model.trainer.global_step == 0
    # The figure is not an underestimate: with that much, the run finishes.
    assert same_weights(fit([DualRecovery(max_host_gb=size * 1.01e-9, snapshot_every=2)], steps=8), fit(steps=8))


def test_state_that_outgrows_the_memory_stops_with_a_checkpoint():
    def unfreeze(trainer, module, *_):
        if trainer.global_step == 3:
            module.blocks.requires_grad_(True)
            trainer.optimizers[0].add_param_group({"params": module.blocks.parameters(), "initial_lr": 1e-3})

    def frozen():
        model = TinyLM()
        model.blocks.requires_grad_(False)
        return model

    callbacks = [LambdaCallback(on_train_batch_start=unfreeze), DualRecovery(max_host_gb=1.5e-4, snapshot_every=2)]
    with pytest.raises(UnrecoverableFault, match=r"no snapshot could be taken.*snapshot_dir") as stop:
        fit(callbacks, frozen)
    assert stop.value.checkpoint.exists()
