"""Steps that raise, and what is saved afterwards."""

import contextlib

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    Guard,
    LLMFTWarning,
    UnrecoverableFault,
    latest_checkpoint,
)
from tests.frameworks.loops import start
from tests.habits.catalogue import KeepsRunningStatistics, RaisesOnNaN
from tests.habits.recipes import LOOPS, Recipe, damages, final_bits, mixed, protect
from tests.support import bits, events, flip, once

pytestmark = pytest.mark.usefixtures("logs_in_one_folder")
every_loop = pytest.mark.parametrize("loop", LOOPS)


def nan(site, step=6, **fields):
    return Fault(step=step, site=site, module="embed", corruption=lambda values, _: values * torch.nan, **fields)


def raising(error, when):
    """`when` gets the step, and is the world outside."""

    class Raises(Recipe):
        def hidden(self, inputs, step):
            hidden = super().hidden(inputs, step)
            if when(step):
                raise error
            return hidden

    return Raises


def with_failing_update(error, when):
    class Halts(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            if closure:
                with torch.enable_grad():
                    closure()
            group = self.param_groups[0]
            for number, weight in enumerate(group["params"]):
                if number == 3 and when(group.get("done", 0)):
                    raise error
                weight.add_(weight.grad, alpha=-0.1)
            group["done"] = group.get("done", 0) + 1

    class Updates(Recipe):
        def make_optimizer(self):
            return Halts(self.parameters())

    return Updates


def named(name):
    return [event for event in events() if event["event"] == name]


@every_loop
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [(nan("activation"), "transient"), (nan("weight", count=500), "corrupt_state")],
    ids=["activation", "weight"],
)
def test_a_fault_that_fails_the_recipes_check_is_repaired(loop, accumulation, fault, verdict):
    kind = mixed(RaisesOnNaN, KeepsRunningStatistics)
    assert damages(loop, kind, [fault], accumulation)
    outcome = protect(loop, kind, [fault], accumulation, probation=0)
    assert not outcome.differences
    assert [(one.step, one.verdict) for one in outcome.recovery.incidents if one.evidence != "none"] == [(6, verdict)]


@every_loop
def test_an_error_that_shows_no_fault_is_got_over_without_blame(loop):
    first, recovery = once(), DualRecovery()
    model = LOOPS[loop](raising(IndexError("out of range"), lambda step: first(step == 4)), [recovery], 2)
    assert final_bits(model) == final_bits(LOOPS[loop](Recipe, [], 2))
    assert [event["error"] for event in named("retried")] == ["IndexError('out of range')"]
    assert not recovery.incidents


@every_loop
def test_an_error_that_repeats_is_the_users_own(loop):
    errors = []

    class Fails(Recipe):
        def hidden(self, inputs, step, errors=errors):
            if step == 4:
                errors.append(KeyError("label"))
                raise errors[-1]
            return super().hidden(inputs, step)

    with pytest.raises(KeyError) as raised:
        LOOPS[loop](Fails, [recovery := DualRecovery()])
    assert len(errors) == 2
    assert raised.value is errors[0]
    assert not recovery.incidents


def test_errors_are_not_got_over_for_ever():
    recovery = DualRecovery()
    with pytest.raises(ConnectionError):
        LOOPS["lightning"](raising(ConnectionError(), lambda step: step > 1 and not recovery.replaying), [recovery])
    assert [event["step"] for event in named("retried")] == [2, 3, 4]


@every_loop
def test_an_update_that_raises_once_is_done_again(loop):
    first = once()
    model = LOOPS[loop](with_failing_update(RuntimeError("launch"), lambda at: first(at == 6)), [DualRecovery()], 2)
    assert final_bits(model) == final_bits(LOOPS[loop](with_failing_update(None, lambda _: False), [], 2))
    assert len(named("retried")) == 1


def weights_before(step, kind):
    found = {}

    class Notes(kind):
        def between_steps(self, done):
            if done + 1 == step:
                found.update(bits(self.state_dict()))

    with contextlib.suppress(RuntimeError):
        LOOPS["lightning"](Notes, [])
    return found


def test_an_update_that_raises_every_time_is_taken_back_before_lightning_saves():
    kind = with_failing_update(RuntimeError("launch"), lambda at: at == 6)
    with pytest.raises(RuntimeError, match="launch"):
        LOOPS["lightning"](kind, [DualRecovery(), OnExceptionCheckpoint("saved")], enable_checkpointing=True)
    saved = torch.load(latest_checkpoint("saved"))
    assert saved["global_step"] == 6
    assert bits(saved["state_dict"]) == weights_before(6, kind)


@pytest.mark.parametrize("protection", [FaultDetector, DualRecovery])
def test_lightning_saves_no_update_that_was_interrupted(protection):
    kind = with_failing_update(KeyboardInterrupt(), lambda at: at == 6)
    with pytest.raises(SystemExit), pytest.warns(LLMFTWarning, match="was not written"):
        LOOPS["lightning"](kind, [protection(), OnExceptionCheckpoint("saved")], enable_checkpointing=True)
    assert latest_checkpoint("saved") is None


def test_the_detector_alone_lets_no_flip_into_the_checkpoint_of_an_error():
    class Flips(RaisesOnNaN):
        def hidden(self, inputs, step):
            if step == 6:
                flip(self.body[0].weight, 30, unseen=True)
            return super().hidden(inputs, step)

    with pytest.raises(FloatingPointError) as raised, pytest.warns(LLMFTWarning, match="was not written"):
        LOOPS["lightning"](Flips, [FaultDetector(), OnExceptionCheckpoint("saved")], enable_checkpointing=True)
    assert "body.0.weight changed in step 6" in raised.value.__notes__[0]


def guarded(kind, accumulation=1):
    model, accelerator = start(kind), Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    optimizer = accelerator.prepare(model.the_optimizer())
    return model, accelerator, optimizer, map(model.batch_from, model.batches(accumulation))


def test_accelerate_saves_no_half_update_until_a_checkpoint_is_loaded():
    first = once()
    model, accelerator, optimizer, batches = guarded(with_failing_update(MemoryError(), lambda at: first(at == 3)))
    with Guard(accelerator, model, optimizer, [DualRecovery()]) as guard:
        accelerator.save_state("checkpoint-0")
        with pytest.raises(MemoryError):
            for batch in batches:
                guard.backward(model.loss, **batch)
                optimizer.step()
                optimizer.zero_grad()
        with pytest.warns(LLMFTWarning, match="was not written"):
            accelerator.save_state("checkpoint-3")
        assert latest_checkpoint(".").name == "checkpoint-0"
        accelerator.load_state("checkpoint-0")
        assert accelerator.save_state("checkpoint-0")


@pytest.mark.parametrize("failing_call", [9, 10], ids=["opens its window", "within its window"])
def test_a_loop_that_catches_a_lack_of_memory_keeps_its_bits_and_its_protection(failing_call, recwarn):
    def run(callbacks):
        first = once()
        model, accelerator, optimizer, batches = guarded(raising(torch.OutOfMemoryError(), lambda _: is_due), 3)
        guard = callbacks and Guard(accelerator, model, optimizer, callbacks)
        for number, batch in enumerate(batches):
            nonlocal is_due
            is_due = first(number == failing_call)
            with accelerator.accumulate(model):
                with contextlib.suppress(torch.OutOfMemoryError):
                    guard.backward(model.loss, **batch) if guard else accelerator.backward(model.loss(**batch))
                is_due = False
                optimizer.step()
                optimizer.zero_grad()
        if guard:
            guard.close()
        return final_bits(model)

    is_due, recovery = False, DualRecovery(probation=0)
    fault = Fault(step=8, site="weight", parameter="head.weight", bits=22)
    assert run([]) == run([recovery, FaultInjector([fault])]) != run([FaultInjector([fault])])
    assert [(one.step, one.action) for one in recovery.incidents if one.evidence != "none"] == [(8, "rollback")]
    assert not [warning for warning in recwarn if "nothing is protected" in str(warning.message)]


def test_a_loop_that_catches_a_lack_of_memory_does_not_go_on_with_a_flip():
    model, accelerator, optimizer, batches = guarded(raising(torch.OutOfMemoryError(), lambda step: step == 6))
    fault = FaultInjector([Fault(step=6, site="weight", parameter="head.weight", bits=22)])
    guard = Guard(accelerator, model, optimizer, [DualRecovery(), fault])
    with pytest.raises(UnrecoverableFault, match=r"head\.weight changed in step 6"):
        for batch in batches:
            with contextlib.suppress(torch.OutOfMemoryError):
                guard.backward(model.loss, **batch)
                optimizer.step()
            optimizer.zero_grad()
    with pytest.warns(LLMFTWarning, match="was not written"):
        accelerator.save_state("checkpoint")
    guard.close()


def troubled_repair(loop, when):
    detector, recovery = FaultDetector(), DualRecovery(snapshot_every=4, probation=0)
    kind = raising(torch.OutOfMemoryError("no room"), lambda step: recovery.replaying and when(step == 5))
    fault = FaultInjector([Fault(step=7, site="weight", parameter="head.weight", bits=22)])
    return LOOPS[loop](kind, [detector, recovery, fault])


@every_loop
def test_a_repair_that_runs_out_of_memory_once_is_exact(loop):
    assert final_bits(troubled_repair(loop, once())) == final_bits(LOOPS[loop](Recipe, []))
    story = [event["event"] for event in events() if event["event"] in ("alarm", "retried", "incident")]
    assert story[-3:] == ["alarm", "retried", "incident"]


@every_loop
def test_a_repair_that_cannot_run_saves_the_snapshot_and_names_the_fault(loop):
    with pytest.raises(UnrecoverableFault, match=r"step 7: head.weight changed .*no room.* before step 4") as raised:
        troubled_repair(loop, bool)
    assert latest_checkpoint(".").resolve() == raised.value.checkpoint.resolve()
    assert [alarm["kind"] for alarm in named("alarm")][-1] == "checksum"


@every_loop
def test_the_snapshot_is_saved_when_the_device_is_lost(loop, monkeypatch):
    """A CPU cannot be lost. tests/cuda loses a real device."""
    lost = []

    def loses_device(step):
        lost.extend([True] * (step == 6))
        return bool(lost)

    for module in ("engine.step", "recovery.executor", "recovery.conclusions"):
        monkeypatch.setattr(f"lightning_llmft.{module}.is_lost", lambda _: bool(lost))
    with pytest.raises(UnrecoverableFault, match=r"answers no more.*illegal.*before step 4") as raised:
        LOOPS[loop](raising(RuntimeError("illegal address"), loses_device), [DualRecovery(snapshot_every=4)])
    assert raised.value.exit_code == 1
    assert latest_checkpoint(".").resolve() == raised.value.checkpoint.resolve()
    if loop == "lightning":
        assert bits(torch.load(raised.value.checkpoint)["state_dict"]) == weights_before(4, Recipe)
