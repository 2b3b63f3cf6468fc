"""A device that errs mildly and repeatedly is named, and one that is merely noisy never is."""

import itertools
import json
import math
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from lightning_llmft import (
    ConfigurationError,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    UnrecoverableFault,
)
from lightning_llmft.cli.main import main
from lightning_llmft.pytorch.operators import intercept
from tests.support import WIDTH, TinyLM, assert_same, events, fit, gradient_fault, recover, same_weights


def mild(**when):
    return Fault(site="operator", operator="product", shape="run", corruption=lambda values, _: values * 1.25, **when)


def strikes():
    return [json.loads(line) for line in Path("llmft-strikes.jsonl").read_text().splitlines()]


def grades(run):
    return [item.evidence for item in run.callback(DualRecovery).incidents if item.verdict != "reproducible"]


@pytest.mark.parametrize("budget", [0, 0.01, 4, math.inf])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_healthy_run_keeps_its_bits_at_every_budget(budget, precision):
    options = {"steps": 6, "precision": precision, "accumulate_grad_batches": 2}
    run = fit([FaultDetector(budget=budget), DualRecovery()], **options)
    assert_same(run, fit(**options))
    assert run.alarms == []


def with_flex_attention(hidden):
    heads = hidden.detach()[:, None].contiguous()
    return hidden + flex_attention(heads, heads.clone(), heads.clone())[:, 0]


def with_a_branch(hidden):
    return torch.cond(hidden.sum() > 0, torch.sin, torch.cos, (hidden,))


def with_an_expanded_target(hidden):
    return hidden + torch.ones(WIDTH).expand(hidden.shape).masked_fill_(torch.arange(WIDTH) < 4, 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "unusual",
    [
        *(pytest.param(one, marks=pytest.mark.slow) for one in (with_flex_attention, with_a_branch)),
        with_an_expanded_target,
    ],
)
def test_unusual_operators_keep_their_bits(unusual):
    class Model(TinyLM):
        def forward(self, tokens):
            return self.head(unusual(self.embed(tokens)))

    torch.compiler.reset()
    run = fit([FaultDetector(budget=4), DualRecovery()], Model, steps=6)
    assert_same(run, fit([], Model, steps=6))
    assert run.alarms == []


def test_the_detector_alone_names_the_device_and_changes_nothing():
    run = fit([FaultInjector([mild(step=3)]), FaultDetector(budget=math.inf)], steps=5)
    assert_same(run, fit([FaultInjector([mild(step=3)])], steps=5))
    assert not same_weights(run, fit(steps=5))
    (alarm,) = run.alarms
    assert (alarm.step, alarm.kind, alarm.severe) == (3, "operator", True)
    assert all(words in alarm.reason for words in ("device cpu", "mm", "4 elements"))


def test_a_device_that_is_wrong_in_every_pass_from_the_start(capsys):
    run = recover([Fault(site="operator", rate=1)], steps=6)
    assert run.faults[0] == (0, "transient", "replay")
    assert "proof" in grades(run)
    assert any(strike["exclude"] for strike in strikes())
    assert "on the exclude list" in capsys.readouterr().err
    assert main(["strikes", "."]) == 0
    assert "came from drills" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(4))
def test_a_checked_pass_is_struck_where_a_bare_one_is(seed):
    bare, checked = (
        fit([FaultInjector([mild(step=step) for step in (1, 2)], seed=seed), *others], steps=3)
        for others in ([], [FaultDetector(budget=math.inf)])
    )
    assert checked.flips == bare.flips != []
    assert_same(checked, bare)


@pytest.mark.parametrize(("step", "budget"), [(0, 0.01), (2, math.inf)])
def test_a_fault_that_repeats_exactly_stops_the_run(step, budget):
    stuck = Fault(site="operator", step=step, operator="product", shape="zeros", kind="permanent")
    with pytest.raises(UnrecoverableFault, match=r"mm.*persistent: host"):
        fit([FaultInjector([stuck]), FaultDetector(budget=budget), DualRecovery()], steps=step + 4)
    assert [(strike["evidence"], strike["exclude"]) for strike in strikes()] == [("proof", True)]


def test_only_repeated_proof_excludes_a_device():
    recover([gradient_fault(step) for step in (2, 3, 4)] + [mild(step=step) for step in (5, 6, 7)], steps=9)
    assert [(strike["evidence"], strike["exclude"]) for strike in strikes()] == [
        *[("suspicion", False)] * 3,
        *[("proof", False)] * 2,
        ("proof", True),
    ]


def test_a_look_back_repairs_what_went_unseen_and_probation_what_follows():
    faults = [mild(step=3), gradient_fault(6), mild(step=9)]
    run = recover(faults, steps=11, logs=False)
    assert run.faults == [(6, "transient", "replay"), (3, "corrupt_state", "rollback"), (9, "transient", "replay")]
    without = fit([FaultInjector(faults), DualRecovery(probation=0)], steps=11)
    assert without.faults == [(6, "transient", "replay")]
    assert not same_weights(without, run)


def test_a_fault_in_the_first_step_of_the_older_snapshot_stays_and_later_ones_do_not():
    faults = [mild(step=4), mild(step=9), gradient_fault(10)]
    run = fit([FaultInjector(faults), DualRecovery(snapshot_every=4)], steps=12)
    assert run.faults == [(10, "transient", "replay"), (9, "corrupt_state", "rollback")]
    assert [event["first_step"] for event in events() if event["event"] == "unrepeated"] == [4]
    assert same_weights(run, fit([FaultInjector(faults[:1])], steps=12))


@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_look_back_keeps_the_present_where_the_steps_read_a_global(is_noisy):
    weight = [1.0]

    class Weighted(TinyLM):
        def loss(self, batch):
            return super().loss(batch) * weight[0]

    class Schedule(Callback):
        def on_train_batch_start(self, trainer, *_):
            weight[0] = 1 + trainer.global_step / 100

    callbacks = [Schedule(), FaultInjector([mild(step=5)]), FaultDetector(budget=math.inf), DualRecovery()]
    with noise("gelu_backward", is_noisy):
        run = fit(callbacks, Weighted, steps=7)
    assert run.faults == [(5, "transient", "replay")]
    assert [event["first_step"] for event in events() if event["event"] == "unrepeated"] == [0]
    if not is_noisy:
        assert_same(run, fit([Schedule()], Weighted, steps=7))


def test_probation_ends():
    run = fit([FaultInjector([gradient_fault(2), mild(step=7)]), DualRecovery(probation=3)], steps=9)
    assert run.faults == [(2, "transient", "replay")]
    assert [event["step"] for event in events() if event["event"] == "probation_over"] == [6]


def test_a_kernel_that_bypasses_the_dispatcher_is_named_and_replayed(capsys):
    def model(wrong_call):
        calls = itertools.count()  # the hardware's own clock

        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(ctx, hidden):
                result = hidden.detach().numpy() * 2
                result[0, 0, :4] *= 1.25 if next(calls) == wrong_call else 1
                return torch.from_numpy(result)

            @staticmethod
            def backward(ctx, gradient):
                return gradient * 2

        return type("Model", (TinyLM,), {"forward": lambda self, tokens: Kernel.apply(TinyLM.forward(self, tokens))})

    clean, run = fit([], model(None), steps=8), fit([FaultDetector(budget=math.inf), DualRecovery()], model(7), steps=8)
    assert not same_weights(fit([], model(7), steps=8), clean)
    assert_same(run, clean)
    assert grades(run) == ["suspicion"]
    assert "may not see the kernels of Kernel" in capsys.readouterr().err


def test_the_start_line_states_a_bound(capsys):
    bounds = []
    for budget in (0, 0.01, 0.1, math.inf):
        fit([FaultDetector(budget=budget, event_log=f"{budget}.jsonl")], steps=1)
        bounds.append(bound := events(f"{budget}.jsonl")[0]["bound"])
        assert (f"within {bound:,} steps (95%" if budget else "`budget` is 0") in capsys.readouterr().err
    assert bounds[0] is None
    assert bounds[1] > 9 * bounds[2] > 9 * bounds[3] > 9 * math.log(20) / 0.01


@pytest.mark.parametrize(
    "make",
    [lambda: FaultDetector(budget=-1), lambda: FaultDetector(budget=math.nan), lambda: DualRecovery(probation=0.5)],
)
def test_bad_arguments(make):
    with pytest.raises(ConfigurationError, match=r"`(budget|probation)` must be"):
        make()


def test_a_huge_activation_on_a_token_that_reaches_no_gradient():
    class Padded(TinyLM):
        def loss(self, batch):
            logits = self(batch[:, :-1])[:, 1:]
            return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 2:].flatten())

    fault = Fault(step=20, site="activation", module="head", element=0, corruption=lambda values, _: values * 0 + 1e20)
    run = fit([FaultInjector([fault]), DualRecovery()], Padded, steps=22)
    assert run.faults == [(20, "transient", "replay")]
    assert_same(run, fit([], Padded, steps=22))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 16), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(16))

    def forward(self, hidden):
        total = tokens = hidden.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        for number, expert in enumerate(self.experts):
            token, slot = (chosen == number).nonzero(as_tuple=True)
            total = total.index_add(0, token, (expert(tokens[token]) * weights[token, slot, None]).to(total.dtype))
        return total.view_as(hidden)


class Sparse(TinyLM):
    def __init__(self):
        super().__init__()
        self.blocks.append(Experts())


@contextmanager
def noise(name, chance):
    """Changes last bits in a share of one operator's executions. No rewind reaches its generator."""
    source = torch.Generator().manual_seed(1)

    def layer(operator, args, kwargs, execute):
        output = execute()
        if operator.name == name and torch.rand((), generator=source) < chance:
            for result in operator.results(output, args, kwargs):
                words = result.view(torch.int32 if result.dtype == torch.float32 else torch.int16)
                words ^= (torch.rand(result.shape, generator=source) < 0.3).to(words.dtype)
        return output

    stop = intercept(layer, as_hardware=True)
    try:
        yield
    finally:
        stop()


@pytest.mark.parametrize("chance", [1, 0.03], ids=["always", "rarely"])
@pytest.mark.parametrize(
    ("model", "name", "precision"),
    [
        (TinyLM, "mm", "32-true"),
        (TinyLM, "gelu_backward", "bf16-mixed"),
        pytest.param(Sparse, "gelu", "bf16-mixed", marks=pytest.mark.slow),
    ],
)
def test_noise_blames_no_device(model, name, precision, chance):
    with noise(name, chance):
        run = fit([DualRecovery(audit_every=1, snapshot_every=10)], model, steps=40, precision=precision)
    assert run.faults == []
    assert {"noise", "outvoted"} & {event["event"] for event in events()}
    assert not Path("llmft-strikes.jsonl").exists()


def test_under_noise_a_mild_fault_is_still_proven():
    with noise("gelu_backward", 1):
        callbacks = [FaultInjector([mild(step=step) for step in (2, 4)]), FaultDetector(budget=math.inf)]
        run = fit([*callbacks, DualRecovery()], steps=6, precision="bf16-mixed")
    assert (run.faults, grades(run)) == ([(2, "transient", "replay"), (4, "transient", "replay")], ["proof"] * 2)


@pytest.mark.parametrize("budget", [0, 0.01])
def test_a_fault_that_comes_close_to_an_alarm_is_replayed(budget):
    fault = Fault(
        step=30,
        site="weight_grad",
        parameter="blocks.0.mlp.0.weight",
        count=2048,
        corruption=lambda values, _: values * 1.003,
    )
    run = fit([FaultInjector([fault]), FaultDetector(budget=budget), DualRecovery(probation=0)], steps=32)
    assert 30 not in [alarm.step for alarm in run.alarms]
    assert run.faults == [(30, "transient", "replay")] * bool(budget)
    assert same_weights(run, fit(steps=32)) == bool(budget)
