"""The site ``operator``."""

import contextlib
import functools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_llmft import (
    ConfigurationError,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
)
from lightning_llmft.callbacks import fault_injector
from lightning_llmft.pytorch import operators
from tests.frameworks.loops import STEPS, in_accelerate, in_fabric, in_lightning, in_transformers
from tests.ranks import on_ranks
from tests.support import WIDTH, TinyLM, assert_same, bits, events, fit, loader, recover, same_weights


class Attention(nn.Module):
    def forward(self, hidden):
        heads = hidden.unflatten(-1, (2, -1)).transpose(1, 2)
        return hidden + nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


class Experts(nn.Module):
    """Runs another number of operators in each pass."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, hidden):
        return hidden + sum(expert(hidden) for expert in self.experts[: int(torch.randint(1, 5, ()))])


def with_layer(kind):
    model = TinyLM()
    model.blocks.append(kind())
    return model


class Recomputing(TinyLM):
    def forward(self, tokens):
        return self.head(checkpoint(self.blocks, self.embed(tokens), use_reentrant=False))


def inject(*faults, others=(), seed=0, steps=4, **options):
    faults = [Fault(site="operator", **fields) for fields in faults]
    return fit([FaultInjector(faults, seed=seed), *others], steps=steps, **options)


def passes(flips):
    found = {}
    for flip in flips:
        found.setdefault((flip.step, flip.micro_batch, flip.attempt), []).append(flip)
    return found


def family(flip):
    return "attention" if "attention" in flip.target else "product" if "mm #" in flip.target else "other"


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("operator", ["product", "attention", "other"])
def test_one_operator_of_the_kind_is_struck(operator, direction, step):
    fields = {"step": step, "operator": operator, "direction": direction}
    flips = inject(fields, make_model=functools.partial(with_layer, Attention)).flips
    assert len({flip.target for flip in flips}) == 1 and list(passes(flips)) == [(step, 0, 0)]
    assert family(flips[0]) == operator and flips[0].target.startswith(direction)


@pytest.mark.parametrize(("precision", "lowest"), [("32-true", 23), ("bf16-true", 7)])
def test_the_shapes(precision, lowest):
    shapes = [{"shape": "zeros"}, {"shape": "run"}, {"shape": "mantissa"}]
    shapes += [{"shape": "run", "corruption": lambda values, _: values * 1.25}, {"count": 3, "bits": "sign"}]
    faults = [{"step": step, "operator": "product", **shape} for step, shape in enumerate(shapes)]
    zeros, run, mantissa, larger, signs = passes(inject(*faults, steps=5, precision=precision).flips).values()
    for flips, offsets in ((zeros, range(0, 256, 8)), (run, range(4)), (mantissa, range(0, 256, 16))):
        assert [flip.element - flips[0].element for flip in flips] == list(offsets)
    assert {flip.new for flip in zeros} == {0}
    assert {flip.mask for flip in run} == {1 << lowest} and {flip.mask for flip in mantissa} == {3 << lowest - 2}
    assert [flip.new / flip.old for flip in larger] == pytest.approx([1.25] * 4, rel=0.01)
    assert [flip.new / flip.old for flip in signs] == [-1] * 3


def test_a_device_that_is_always_wrong_draws_by_the_protocol():
    struck = passes(inject({"rate": 1}, steps=200, make_model=functools.partial(with_layer, Attention)).flips)
    assert [step for step, _, _ in struck] == list(range(200))
    firsts = [flips[0] for flips in struck.values()]
    assert Counter(map(family, firsts)) == pytest.approx({"product": 120, "attention": 40, "other": 40}, abs=20)
    assert 75 < sum(flip.target.startswith("forward") for flip in firsts) < 125
    assert 45 < sum(flip.new == 0 and flip.old != 0 for flip in firsts) < 90
    assert len({flip.target for flip in firsts}) > 30


@pytest.mark.parametrize("direction", [None, "forward", "backward"])
def test_the_first_pass_of_a_model_without_attention_is_struck(direction):
    flips = inject(*[{"step": 0, "direction": direction}] * 20, steps=1).flips
    assert {flip.fault for flip in flips} == set(range(20))


def test_passes_may_differ_in_their_operators():
    flips = inject({"rate": 1, "step": 4}, steps=40, make_model=functools.partial(with_layer, Experts)).flips
    assert [step for step, _, _ in passes(flips)] == list(range(4, 40))


def test_replays_meet_the_device_afresh():
    injector = FaultInjector([Fault(site="operator", rate=1, step=20, operator="product", count=50, bits=30)])
    with contextlib.suppress(UnrecoverableFault):
        fit([injector, FaultDetector(verbose=False), DualRecovery()], steps=21)
    struck = passes(injector.flips)
    assert {(20, 0, 0), (20, 0, 1)} <= struck.keys() and min(struck) == (20, 0, 0)
    assert len({tuple(flip.element for flip in flips) for flips in struck.values()}) == len(struck)


def test_draws_follow_the_seed_alone_and_pass_over_the_probes():
    def draws(**options):
        flips = inject({"rate": 0.5, "operator": "other"}, steps=12, **options).flips
        return [(flip.step, flip.target, flip.element) for flip in flips]

    assert draws() == draws(others=[FaultDetector(verbose=False)]) != draws(seed=1)


def test_counting_operators_is_harmless():
    with pytest.warns(LLMFTWarning, match=r"never struck: operator at step 1 in attention"):
        run = inject({"step": 1, "operator": "attention"})
    assert_same(run, fit(steps=4))
    assert not operators._layers


def test_neither_the_update_nor_validation_is_struck():
    class Manual(TinyLM):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, _):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    for model in (TinyLM, Manual):
        options = {"make_model": model, "validation": loader(1, shuffle=False), "val_check_interval": 5}
        flips = inject(*[{"rate": 1, "operator": "other"}] * 8, steps=10, **options).flips
        assert not {flip.target.split()[1] for flip in flips} & {"lerp", "addcdiv", "addcmul", "sqrt"}
        assert {flip.attempt for flip in flips} == {0}


@pytest.mark.parametrize(("kind", "wrong"), [("transient", [True, False, False]), ("permanent", [True] * 3)])
def test_it_lies_beneath_a_check_that_runs_operators_again(kind, wrong):
    injector = FaultInjector([Fault(step=2, site="operator", operator="product", shape="run", kind=kind)])
    seen = []

    def thrice(operator, args, kwargs, execute):
        if operator.family != "product":
            return execute()
        outputs, clean = [execute() for _ in range(3)], operator.overload(*args, **kwargs)
        seen.append([bits(output) != bits(clean) for output in outputs])
        return outputs[0]

    stop = operators.intercept(thrice)
    try:
        fit([injector], steps=3)
    finally:
        stop()
    assert [one for one in seen if any(one)] == [wrong]


def test_a_permanent_fault_repeats_in_recomputation_and_after_a_resume():
    fields = {"step": 0, "operator": "product", "direction": "forward", "shape": "run", "kind": "permanent"}
    assert [len(flips) for flips in passes(inject(fields, make_model=Recomputing).flips).values()] == [8] * 4
    first = inject(fields | {"step": 2})
    first.trainer.save_checkpoint("last.ckpt")
    struck = passes(inject(fields | {"step": 2}, steps=7, ckpt_path="last.ckpt").flips)
    assert [step for step, _, _ in struck] == [2, 3, 4, 5, 6]
    assert len({tuple((flip.target, flip.element) for flip in flips) for flips in struck.values()}) == 1


def test_it_is_recovered_from():
    run = recover([Fault(step=20, site="operator", operator="product", shape="run", bits="top_exponent")])
    assert [step for step, _, _ in run.faults] == [20]


def test_a_long_run_keeps_few_flips_and_logs_all(monkeypatch):
    monkeypatch.setattr(fault_injector, "_MOST_KEPT", 8)
    run = inject({"rate": 1, "operator": "product", "shape": "run"}, steps=5)
    assert len(run.flips) == 8 and sum(event["event"] == "flip" for event in events()) == 20
    assert not same_weights(run, fit(steps=5))


def test_a_compiled_model_is_refused():
    with pytest.raises(UnsupportedSetup, match=r"without torch\.compile"):
        inject({"step": 1}, make_model=lambda: with_layer(lambda: torch.compile(Attention(), backend="eager")))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"operator": "products"}, "did you mean 'product'"),
        ({"direction": "up"}, "`direction` must be one of 'forward', 'backward'"),
        ({"shape": "run", "count": 3}, "give `shape`, or `count`"),
        ({"element": 3}, "`element` does not apply"),
        ({"module": "head"}, "`module` does not apply"),
        ({"rate": 0.1, "attempt": 1}, "strikes any pass"),
        ({"rate": 0.1, "kind": "permanent"}, "either `step` or `rate`"),
        ({"site": "loss", "shape": "run"}, "`shape` applies only to 'operator'"),
    ],
)
def test_bad_input(fields, message):
    with pytest.raises(ConfigurationError, match=message):
        Fault(**{"site": "operator", "step": 1} | fields)


def errs_in_every_pass(train):
    injector = FaultInjector([Fault(site="operator", rate=1)])
    train([injector])
    assert {flip.step for flip in injector.flips} == set(range(STEPS))
    assert len({flip.rank for flip in injector.flips}) == 1
    fault = Fault(step=9, site="operator", operator="product", shape="run", bits="top_exponent")
    assert train([FaultInjector([fault]), DualRecovery()]).differences(train(None)) == []


@pytest.mark.parametrize("train", [in_fabric, pytest.param(in_transformers, marks=pytest.mark.slow)])
def test_in_other_frameworks(train):
    errs_in_every_pass(train)


@pytest.mark.slow
@on_ranks(2)
def test_on_several_ranks_one_device_is_bad():
    for train in (in_lightning, in_accelerate):
        errs_in_every_pass(train)
