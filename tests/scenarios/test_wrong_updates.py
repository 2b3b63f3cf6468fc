"""Faults in the optimizer's update, and recipes that look like one."""

import copy
import functools
import itertools
import math

import pytest
import torch
from lightning.pytorch import Callback

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, UnrecoverableFault
from lightning_llmft.pytorch.writes import untraced
from tests.distributed.strategies import blamed, expect, under
from tests.frameworks.loops import in_accelerate, in_fabric, in_transformers
from tests.ranks import on_ranks
from tests.support import TinyLM, assert_same, events, fit, recover

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
optim = torch.optim
ROLLBACK = ("corrupt_state", "rollback")


def wrong_update(step, bits=22, **fields):
    return Fault(step=step, site="update", bits=bits, **{"parameter": "head.weight"} | fields)


def trained_by(kind, base=TinyLM, **settings):
    def optimizer(self):
        weights = [weight for weight in self.parameters() if weight.ndim == 2 or kind.__name__ != "Muon"]
        return kind(weights, **copy.deepcopy({"lr": 3e-3} | settings))

    return type("Model", (base,), {"optimizer": optimizer})


def unchecked():
    return [(event["tensors"], event["message"]) for event in events() if event["event"] == "update_unchecked"]


def update_alarms(run):
    return [alarm for alarm in run.alarms if alarm.kind == "update"]


def start_line():
    return [event["message"] for event in events() if event["event"] == "start"][-1]


def checking_every_step():
    return FaultDetector(budget=math.inf)


def noisy(base=TinyLM):
    source = torch.Generator().manual_seed(2)  # the device's own noise: nothing rewinds it

    class Noisy(base):
        def __init__(self):
            super().__init__()
            self.head.weight.register_hook(lambda grad: grad * (1 + 1e-6 * torch.randn(grad.shape, generator=source)))

    return Noisy


def distance(run, other):
    pairs = zip(run.model.parameters(), other.model.parameters(), strict=True)
    return max(float((one - two).detach().abs().max()) for one, two in pairs)


# Faults.


@pytest.mark.parametrize("state", [None, "exp_avg", "exp_avg_sq"])
def test_one_wrong_element_is_repaired(state):
    run = recover([wrong_update(4, state=state)], steps=6, gradient_clip_val=0.1)
    assert run.incidents == [(4, *ROLLBACK)]
    (alarm,) = run.alarms
    assert (alarm.step, alarm.kind, alarm.severe) == (4, "update", True)
    assert f"head.weight{f'[{state}]' if state else ''} " in alarm.reason
    assert "Each update is checked." in start_line()


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_fifteen_of_fifteen(fused):
    kinds = itertools.product([None, "exp_avg", "exp_avg_sq"], [22, 23, 25, 27, "exponent"])
    faults = [wrong_update(3 + 2 * at, bits, state=state, parameter="*") for at, (state, bits) in enumerate(kinds)]
    run = recover(faults, DualRecovery(snapshot_every=5), make_model=trained_by(optim.AdamW, fused=fused), steps=33)
    assert run.faults == [(fault.step, *ROLLBACK) for fault in faults]


@pytest.mark.parametrize("step", [slow(0), slow(1), slow(3), 4, slow(6)])
def test_at_the_start_around_a_snapshot_and_at_the_end(step):
    run = recover([wrong_update(step, bits=23)], DualRecovery(snapshot_every=4), steps=7)
    assert run.incidents == [(step, *ROLLBACK)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"fused": True}, {"precision": "16-mixed", "init_scale": 2.0**20}),
        ({"foreach": True}, {"precision": "16-mixed", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
        ({"fused": True}, {"precision": "bf16-true"}),
        ({"amsgrad": True, "lr": torch.tensor(3e-3)}, {}),
    ],
    ids=str,
)
def test_in_other_settings(settings, options):
    fault = wrong_update(8, bits=6 if options.get("precision") == "bf16-true" else 22)
    run = recover([fault], make_model=trained_by(optim.AdamW, **settings), steps=10, **options)
    assert run.faults == [(8, *ROLLBACK)]


@pytest.mark.parametrize("train", [in_accelerate, slow(in_fabric), slow(in_transformers)])
def test_in_other_loops(train):
    faults, recovery = [wrong_update(5, state="exp_avg")], DualRecovery()
    clean = train(None)
    assert train([FaultInjector(faults)]).differences(clean)
    assert train([FaultInjector(faults), recovery]).differences(clean) == []
    assert [(one.step, one.verdict, one.action) for one in recovery.incidents] == [(5, *ROLLBACK)]


def test_the_detector_alone_reports_it_and_changes_nothing():
    run = fit([FaultInjector([wrong_update(3)]), FaultDetector()], steps=6)
    assert [(alarm.step, alarm.kind) for alarm in run.alarms] == [(3, "update")]
    assert_same(run, fit([FaultInjector([wrong_update(3)])], steps=6))


@pytest.mark.parametrize("make_model", [slow(TinyLM), noisy()], ids=["exact", "noisy"])
def test_a_mild_stuck_fault_is_not_taken_for_the_recipe(make_model):
    recovery = DualRecovery()
    with pytest.raises(UnrecoverableFault, match="persistent"):
        fit([FaultInjector([wrong_update(3, kind="permanent")]), recovery], make_model, steps=6)
    assert [(one.step, one.verdict) for one in recovery.incidents] == [(3, "persistent")]
    assert unchecked() == []


@pytest.mark.parametrize(
    ("base", "fault", "kind"),
    [
        (TinyLM, wrong_update(4, bits=23), "update"),
        (
            trained_by(optim.SGD),
            Fault(step=4, site="update", parameter="head.weight", corruption=lambda values, _: values * 0 + 20),
            "state_jump",
        ),
    ],
    ids=["bounds", "jump"],
)
def test_on_a_noisy_device(base, fault, kind):
    clean, damaged = (fit(callbacks, noisy(base), steps=7) for callbacks in ([], [FaultInjector([fault])]))
    run = fit([FaultInjector([fault]), DualRecovery()], noisy(base), steps=7)
    assert run.incidents == [(4, *ROLLBACK)]
    assert [alarm.kind for alarm in run.alarms] == [kind]
    assert distance(run, clean) < 1e-5 < 1e-3 < distance(damaged, clean)


@pytest.mark.slow
def test_a_second_wrong_update_during_the_rollback_on_a_noisy_device():
    class Again(Callback):
        struck = functools.partial(next, itertools.count())

        def on_train_start(self, trainer, module):
            def strike(*_):
                if trainer.global_step == 2 and self.struck() == 1:
                    untraced(module.norm.weight)[0] *= 2

            trainer.optimizers[0].register_step_post_hook(strike)

    run = fit([FaultInjector([wrong_update(4)]), Again(), DualRecovery()], noisy(), steps=7)
    assert Again.struck() == 3
    assert run.incidents == [(4, *ROLLBACK)]
    assert distance(run, fit([], noisy(), steps=7)) < 1e-5


@pytest.mark.parametrize(
    ("model", "state", "precision"),
    [
        (trained_by(optim.SGD, momentum=0.9), "momentum_buffer", "32-true"),
        slow(TinyLM, None, "bf16-true"),
        slow(TinyLM, "step", "32-true"),
    ],
)
def test_a_sampled_step_finds_the_lowest_bit(model, state, precision):
    options = {"make_model": model, "precision": precision, "steps": 4}
    run = recover([wrong_update(3, bits=0, state=state)], detector=checking_every_step(), **options)
    assert run.incidents == [(3, *ROLLBACK)]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2", "tp"])
@on_ranks(2)
def test_the_rank_is_named(layout):
    faults = [wrong_update(3, rank=1, parameter="blocks.1.mlp.2.weight"), wrong_update(5, bits=0, rank=1)]
    run = recover(faults, **under(layout, steps=7))  # the second falls in the probation
    expect(blamed(run), [(3, "corrupt_state", 1), (5, "corrupt_state", 1)])
    expect(unchecked(), [])


# Healthy runs.

OPTIMIZERS = [
    (optim.AdamW, {"fused": True, "amsgrad": True, "maximize": True}),
    slow(optim.Adam, {"weight_decay": 0.1, "foreach": True}),
    slow(optim.AdamW, {"lr": torch.tensor(1e-2), "betas": (torch.tensor(0.5), torch.tensor(0.9))}),
    slow(optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    slow(optim.SGD, {"momentum": 0.9, "fused": True}),
    *(
        slow(getattr(optim, name), {})
        for name in "Adadelta Adafactor Adagrad Adamax ASGD Muon NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
        if hasattr(optim, name)
    ),
]


@pytest.mark.parametrize("precision", ["16-mixed", slow("bf16-true")])
@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS)
def test_healthy_updates_pass_and_keep_their_bits(kind, settings, precision):
    if kind is optim.SGD and "fused" in settings and precision == "bf16-true":
        pytest.skip("PyTorch's kernel reads past the end of the momentum, so a bare run does not repeat")
    options = {"make_model": trained_by(kind, **settings), "precision": precision, "steps": 6}
    options |= {"init_scale": 2.0**19} if precision == "16-mixed" else {}
    run = fit([checking_every_step(), DualRecovery()], **options)
    assert_same(run, fit(**options))
    assert (update_alarms(run), run.faults, unchecked()) == ([], [], [])


def constrained(constrain, base=TinyLM):
    class Constrained(base):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            if self.global_step >= 3:
                with torch.no_grad():
                    constrain(self.head.weight)

    return Constrained


def renorm_by_assignment(weight):
    weight.data = weight.renorm(2, 0, 0.3)


@pytest.mark.parametrize(
    "constrain",
    [lambda weight: weight.clamp_(-0.1, 0.1), lambda weight: weight.data.mul_(0.5), renorm_by_assignment],
    ids=["in place", "data", "assignment"],
)
def test_a_constraint_after_the_update_raises_no_alarm(constrain):
    fault = wrong_update(6, state="exp_avg")
    run = fit([FaultInjector([fault]), FaultDetector()], constrained(constrain), steps=8)
    assert [(alarm.step, "head.weight[exp_avg] a" in alarm.reason) for alarm in update_alarms(run)] == [(6, True)]
    assert [tensors for tensors, _ in unchecked()] == [["head.weight"]]


def test_hooks_on_the_optimizer_raise_no_alarm():
    class Hooks(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 0:
                trainer.optimizers[0].register_step_post_hook(
                    lambda optimizer, *_: optimizer.state[module.head.bias]["exp_avg"].mul_(0.5)
                )

        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.head.weight.grad.mul_(3)
            optimizer.param_groups[0]["lr"] *= 1.1
            if trainer.global_step == 2:
                module.norm.bias.grad = None
            if trainer.global_step == 3:
                optimizer.state.clear()

    run = fit([Hooks(), FaultDetector()], steps=6)
    assert update_alarms(run) == []
    assert_same(run, fit([Hooks()], steps=6))


@pytest.mark.slow
def test_updates_are_still_checked_once_something_has_been_compiled():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert len(update_alarms(fit([FaultInjector([wrong_update(3)]), FaultDetector()], steps=5))) == 1


def test_a_wrapper_around_the_step_raises_no_alarm():
    class Wrap(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 3:
                optimizer, step = trainer.optimizers[0], trainer.optimizers[0].step
                optimizer.step = functools.wraps(step)(lambda closure: (step(closure), module.head.bias.data.zero_()))

    assert update_alarms(fit([Wrap(), FaultDetector()], steps=5)) == []


@pytest.mark.slow
def test_a_compiled_step_keeps_its_bits_and_its_bounds():
    class Compiled(TinyLM):
        def __init__(self):
            super().__init__()
            self.update = torch.compile(lambda optimizer: optimizer.step(), backend="aot_eager")

        def configure_optimizers(self):
            return self.optimizer()

        def optimizer_step(self, epoch, index, optimizer, closure):
            closure()
            self.update(optimizer.optimizer)

    def train(callbacks):
        torch.compiler.reset()
        return fit(callbacks, Compiled, steps=-1, max_epochs=1)

    run = train([FaultDetector()])
    assert_same(run, train([]))
    assert update_alarms(run) == []
    assert ["cannot be applied to copies" in message for _, message in unchecked()] == [True]


def unseen(weight):
    """As a kernel does that has kept the address."""
    untraced(weight).clamp_(-0.1, 0.1)


@pytest.mark.parametrize("base", [TinyLM, slow(noisy())], ids=["exact", "noisy"])
def test_what_fails_again_is_the_recipes_own(base):
    run = fit([DualRecovery()], constrained(unseen, base), steps=8)
    assert (run.incidents, [alarm.step for alarm in update_alarms(run)]) == ([], [3])
    ((tensors, message),) = unchecked()
    assert tensors == ["head.weight"] and "no longer checked" in message
    if base is TinyLM:
        assert_same(run, fit([], constrained(unseen), steps=8))


def test_the_detector_alone_stops_reporting_it():
    run = fit([FaultDetector()], constrained(lambda weight: untraced(weight).mul_(0.5)), steps=9)
    assert [alarm.step for alarm in update_alarms(run)] == [3, 4, 5]
    assert [tensors for tensors, _ in unchecked()] == [["head.weight"]]


@pytest.mark.slow
def test_a_jump_that_repeats_on_a_noisy_device_blames_nobody():
    model = constrained(lambda weight: weight[0, 0].fill_(20), noisy())
    assert fit([DualRecovery()], model, steps=6).incidents == [(3, "reproducible", "continue")]


class Cautious(optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        untraced(self.param_groups[0]["params"][0]).mul_(0.5)
        return loss


@pytest.mark.parametrize(
    ("model", "precision", "phrase"),
    [
        (trained_by(Cautious), "32-true", "Updates by Cautious are watched only for jumps."),
        (trained_by(optim.SGD), "32-true", "Updates by SGD are checked only in sampled steps."),
        (TinyLM, "bf16-true", "Updates of 17 weights (bfloat16) are checked only in sampled steps."),
    ],
)
def test_the_start_line_says_what_is_not_covered(model, precision, phrase):
    run = fit([FaultDetector()], model, precision=precision, steps=2)
    assert phrase in start_line()
    assert (run.alarms, unchecked()) == ([], [])
    optimizer = run.trainer.optimizers[0]
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
