"""Frozen weights are verified in turns, so steps run on a flipped one. The repair is exact all the same."""

import ctypes

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_llmft import DualRecovery, FaultDetector, FaultInjector, UnrecoverableFault
from lightning_llmft.measure import rotation
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.pytorch.bits import words
from lightning_llmft.pytorch.writes import untraced
from tests.support import TinyLM, assert_same, bits, fit, loader, once, recover, weight_fault

FROZEN = "blocks.1.mlp.2.weight"
LONG_EPOCH = {"data": lambda: loader(40), "steps": 22}


@pytest.fixture(autouse=True)
def _small_turns(monkeypatch):
    monkeypatch.setattr(rotation, "SMALLEST_TURN_BYTES", 4096)


class Frozen(TinyLM):
    def __init__(self):
        super().__init__()
        self.blocks.requires_grad_(False)


def test_a_flip_is_found_within_a_round_and_repaired_exactly():
    delays = set()
    for step in (5, 8, 11):
        run = recover([weight_fault(step)], make_model=Frozen, logs=False, **LONG_EPOCH)
        ((found, verdict, action),) = run.faults
        assert (verdict, action) == ("corrupt_state", "rollback")
        delays.add(found - step)
    assert 0 < max(delays) < rotation.TURNS


@pytest.mark.parametrize("step", [6, 7, 8, 9])
def test_no_snapshot_takes_in_a_flip(step):
    run = recover([weight_fault(step)], DualRecovery(snapshot_every=2), make_model=Frozen, logs=False, **LONG_EPOCH)
    assert [fault[1:] for fault in run.faults] == [("corrupt_state", "rollback")]


@pytest.mark.parametrize("step", [7, 9])
def test_no_checkpoint_takes_in_a_flip(step):
    def saved(folder, *callbacks):
        saver = ModelCheckpoint(folder, every_n_train_steps=10)
        fit([*callbacks, saver], Frozen, lambda: loader(40), steps=10, enable_checkpointing=True)
        return bits(torch.load(saver.best_model_path, weights_only=True)["state_dict"])

    clean, fault = saved("clean"), weight_fault(step)
    assert saved("bare", FaultInjector([fault])) != clean
    assert saved("protected", FaultInjector([fault]), DualRecovery()) == clean


@pytest.mark.parametrize("step", [14, 17])
def test_an_alarm_has_them_all_verified_at_once(step):
    run = recover([weight_fault(step, bits=30)], make_model=Frozen, **LONG_EPOCH)
    assert run.faults == [(step, "corrupt_state", "rollback")]


def test_the_detector_alone_reports_it_once():
    run = fit([FaultInjector([weight_fault(5)]), FaultDetector()], Frozen, **LONG_EPOCH)
    (alarm,) = (alarm for alarm in run.alarms if alarm.kind == "checksum")
    assert FROZEN in alarm.reason


def through_data(weight):
    weight.data.mul_(0.9)


def in_place(weight):
    weight.detach().mul_(0.9)


def by_a_kernel_of_its_own(weight):
    ctypes.memset(weight.data_ptr(), 0, 64)


def by_a_fused_optimizer(weight):
    gradient, weight.grad = weight.grad, torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.01, fused=True).step()
    weight.grad = gradient


@pytest.mark.slow
@pytest.mark.parametrize("edit", [through_data, in_place, by_a_kernel_of_its_own, by_a_fused_optimizer])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", [FROZEN, "head.weight"])
def test_a_first_edit_late_in_the_run_is_kept(name, accumulation, edit):
    def editor():
        first = once()
        return LambdaCallback(
            on_train_batch_end=lambda trainer, module, *_: (
                first(trainer.fit_loop.total_batch_idx == 6) and edit(module.get_parameter(name))
            )
        )

    options = {"make_model": Frozen, "accumulate_grad_batches": accumulation, **LONG_EPOCH, "steps": 18}
    run = fit([DualRecovery(), editor()], **options)
    assert run.faults == []
    assert_same(run, fit([editor()], **options))


def look(trainer, module, *_):
    if trainer.global_step == 6:
        [weight.data.norm() for weight in module.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "on_train_batch_end"])
@pytest.mark.parametrize("step", [4, 5, 6])
def test_a_look_at_a_waiting_flip_does_not_make_it_right(hook, step):
    options = {"others": lambda: [LambdaCallback(**{hook: look})], "make_model": Frozen, "logs": False}
    run = recover([weight_fault(step)], **options | LONG_EPOCH | {"steps": 16})
    assert [fault[1:] for fault in run.faults] == [("corrupt_state", "rollback")]


def unfreeze(module, optimizer):
    optimizer.add_param_group({"params": [module.get_parameter(FROZEN).requires_grad_()]})


def acting(action):
    """A scheduler of the user's own is code between steps that leaves the turns on."""

    class Model(Frozen):
        def configure_optimizers(self):
            module, optimizer = self, self.optimizer()

            class Scheduler(torch.optim.lr_scheduler.LRScheduler):
                def step(self):
                    if module.global_step == 6:
                        action(module, optimizer)

            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": Scheduler(optimizer), "interval": "step"}}

    return Model


def test_a_look_between_steps_finds_a_waiting_flip():
    model = acting(lambda module, _: look(module.trainer, module))
    run = recover([weight_fault(5)], make_model=model, logs=False, **LONG_EPOCH)
    assert run.faults == [(6, "corrupt_state", "rollback")]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda module, _: through_data(module.get_parameter(FROZEN)), "which was damaged"),
        (unfreeze, "parameter groups"),
    ],
)
def test_an_edit_that_would_keep_a_waiting_flip_stops_the_run(action, cause):
    with pytest.raises(UnrecoverableFault, match=cause):
        fit([FaultInjector([weight_fault(5)]), DualRecovery()], acting(action), **LONG_EPOCH)


def test_with_hooks_between_steps_nothing_waits():
    def edit(trainer, module, *_):
        if trainer.global_step == 6:
            in_place(module.get_parameter(FROZEN))

    others = lambda: [LambdaCallback(on_train_batch_end=edit)]  # noqa: E731
    run = recover([weight_fault(5)], others=others, make_model=Frozen, **LONG_EPOCH)
    assert run.faults == [(5, "corrupt_state", "rollback")]


def test_weights_that_torchao_has_quantised():
    quantization = pytest.importorskip("torchao.quantization")

    def quantised():
        model = Frozen()
        quantization.quantize_(model.blocks, quantization.Int8WeightOnlyConfig())
        return model

    def train(*, broken, protected):
        first = once()

        def strike(trainer, module, *_):
            if first(broken and trainer.global_step == 6):
                words(untraced(inner_tensors(module.get_parameter(FROZEN))[0])).view(-1)[:8] ^= 64

        memory = LambdaCallback(on_train_batch_start=strike)
        return fit([memory, *[DualRecovery(observers=[memory])] * protected], quantised, steps=16)

    clean, damaged = train(broken=False, protected=False), train(broken=True, protected=False)
    run = train(broken=True, protected=True)
    assert bits(damaged.model.head.weight) != bits(clean.model.head.weight) == bits(run.model.head.weight)
    assert [fault[1:] for fault in run.faults] == [("corrupt_state", "rollback")]
