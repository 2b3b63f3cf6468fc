import contextlib
import functools
import gc
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributed._composable import checkpoint as make_checkpointed
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

from benchmarks.accelerator import accelerator_path, counted
from lightning_llmft.measure import passes
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.probes import Probes
from lightning_llmft.pytorch.parallelism import Parallelism
from tests.operators import flip_last_bits, zero_some
from tests.support import bits

both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


class Struck(nn.Tanh):
    """Changes its result in the calls that ``at`` counts, from the time when it is set."""

    at, change, calls = (), staticmethod(zero_some), 0

    def forward(self, inputs):
        result = super().forward(inputs)
        if self.calls in self.at:
            with torch._C._DisableTorchDispatch():  # beneath selective checkpointing
                self.change(result.data)
        self.calls += 1
        return result

    def strike(self, *at, change=zero_some):
        self.at, self.change, self.calls = at, change, 0


def network(middle=nn.Identity):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 32), Struck(), middle(), nn.Dropout(), nn.Linear(32, 16)) for _ in range(3))
    return nn.Sequential(*blocks)


def in_regions(model, hidden, reentrant=False, **options):
    for block in model:
        hidden = checkpoint(block, hidden, use_reentrant=reentrant, **options)
    return hidden


class Watched:
    def __init__(self, model, forward, stateful=(), rows=20):
        self.model, self.forward, self.rows = model, forward, rows
        self.probes = Probes(TrainingState(model, list), Parallelism(model))
        self.probes.compare_recomputed(stateful)

    def step(self):
        self.probes.clear()
        self.probes.attach()
        self.unwatched_step()
        self.probes.detach()
        self.stats = self.probes.read(None)
        return self.stats.differences

    def unwatched_step(self):
        inputs = torch.randn(self.rows, 16, dtype=next(self.model.parameters()).dtype, requires_grad=True)
        self.forward(self.model, inputs).float().square().sum().backward()

    def steps(self, count):
        return [difference for _ in range(count) for difference in self.step()]

    def notices(self):
        return [(sorted(regions), is_noise) for regions, is_noise in self.probes.recomputation.take_notices()]


@pytest.fixture
def watch():
    with contextlib.ExitStack() as exits:

        def make(*args, **options):
            exits.callback((watched := Watched(*args, **options)).probes.close)
            return watched

        yield make


def nested(outer, inner):
    return lambda model, x: checkpoint(functools.partial(in_regions, model, reentrant=inner), x, use_reentrant=outer)


def under_autocast(reentrant):
    return torch.autocast("cpu")(functools.partial(in_regions, reentrant=reentrant))


def with_teacher(model, inputs, reentrant):
    with torch.no_grad():
        target = in_regions(model, inputs.detach() + 1, reentrant)
    return in_regions(model, inputs, reentrant) - target


def selective(model, inputs):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.linalg_vector_norm.default, torch.ops.aten.sum.dim_IntList]
    return in_regions(model, inputs, context_fn=lambda: create_selective_checkpoint_contexts(saved))


def backward_twice(model, inputs):
    (result := in_regions(model, inputs)).sum().backward(retain_graph=True)
    return result


RECIPES = {
    "non-reentrant": in_regions,
    "reentrant": functools.partial(in_regions, reentrant=True),
    "no early stop": set_checkpoint_early_stop(False)(in_regions),
    "sequential": lambda model, inputs: checkpoint_sequential(nn.Sequential(*model, nn.Tanh()), 2, inputs, False),
    "selective": selective,
    "backward twice": backward_twice,
    **{f"nested {outer} {inner}": nested(outer, inner) for outer in (False, True) for inner in (False, True)},
}
for kind in (False, True):
    RECIPES |= {
        f"autocast {kind}": under_autocast(kind),
        f"called twice {kind}": lambda model, x, kind=kind: in_regions([model[1], model[1], model[0]], x, kind),
        f"two passes {kind}": lambda model, x, kind=kind: in_regions(model, x, kind) + in_regions(model, -x, kind),
        f"teacher {kind}": functools.partial(with_teacher, reentrant=kind),
    }


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("path", [contextlib.nullcontext, accelerator_path], ids=["host", "accelerator"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_pass_keeps_its_bits_and_a_fault_in_either_pass_shows(watch, recipe, path):
    bare = watch(network(), RECIPES[recipe])
    for _ in range(5):
        bare.unwatched_step()
    with path():
        run = watch(network(), RECIPES[recipe])
        assert (run.steps(5), run.notices()) == ([], [])
        assert bits([one.grad for one in run.model.parameters()]) == bits([one.grad for one in bare.model.parameters()])
        (layer := run.model[1][1]).strike()
        run.step()
        for call in (int(recipe.startswith("teacher")), layer.calls - 1):
            layer.strike(call)
            assert {(one.layer, one.is_beyond_round_off) for one in run.step()} == {("1.1", True)}
            assert run.step() == ()


def test_a_module_that_checkpoints_itself_in_hooks(watch):
    model = network()
    for block in model:
        make_checkpointed(block)
    run = watch(model, nn.Module.__call__)
    assert run.steps(2) == []
    model[2][1].strike(0)
    assert [(one.region, one.layer) for one in run.step()] == [("2.0 to 2.4", "2.1")]


@both_kinds
def test_a_region_without_a_module_has_its_functions_name(watch, reentrant):
    model, layer = nn.Linear(16, 16), Struck()

    def activations(inputs):
        return layer(inputs @ model.weight).sin()

    run = watch(model, lambda _, inputs: checkpoint(activations, inputs, use_reentrant=reentrant))
    assert run.steps(2) == []
    layer.strike(1)
    assert run.step() == (("activations", None, False, True, ""),)


@both_kinds
def test_the_peaks_are_those_without_checkpointing(watch, reentrant, monkeypatch):
    monkeypatch.setattr(passes, "_MOST_HELD", 1000)
    peaks = []
    for forward in (nn.Module.__call__, functools.partial(in_regions, reentrant=reentrant)):
        run = watch(network(lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True))), forward)
        assert run.steps(3) == []
        peaks.append(run.stats.sizes["output_max"].by_name())
    assert peaks[0] == peaks[1]


@both_kinds
def test_no_activation_outlives_its_region(watch, reentrant):
    model, seen = network(), []
    model[0][1].register_forward_hook(lambda *call: seen.append(weakref.ref(call[-1])))

    def forward(model, inputs):
        result = in_regions(model, inputs, reentrant)
        assert seen[-1]() is None
        return result

    gc.disable()
    try:
        watch(model, forward).steps(3)
        assert not any(one() is not None for one in seen)
    finally:
        gc.enable()


@both_kinds
def test_a_region_costs_few_operators_and_no_wait(watch, reentrant):
    found = []
    with accelerator_path():
        for depth in (1, 3):
            run = watch(network()[:depth], functools.partial(in_regions, reentrant=reentrant))
            run.steps(2)
            for step in (run.step, run.unwatched_step):
                with counted() as counts:
                    step()
                found.append(counts)
    assert [counts.waits for counts in found] == [1, 0, 1, 0]
    shallow, deep = (found[at].operators - found[at + 1].operators for at in (0, 2))
    assert (deep - shallow) / 2 <= (16 if reentrant else 26) + 2 * (torch.__version__ < "2.8")


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_round_off_is_never_more_and_soon_is_expected(watch, reentrant, dtype):
    run = watch(network().to(dtype), functools.partial(in_regions, reentrant=reentrant))
    found = []
    for step in range(50):
        run.model[1][1].strike(*[step % 20 // 10] * (step % 10 == 5), change=flip_last_bits)
        found += run.step()
    assert [one.is_beyond_round_off for one in found] == [False, False]
    assert run.notices() == [(["1"], True)]
    run.model[1][1].strike(0, change=lambda result: result.view(-1)[:4].fill_(5))
    assert [one.is_beyond_round_off for one in run.step()] == [True]


class Experts(nn.Module):
    """A noisy scatter-add, and a router that is always near a tie."""

    def __init__(self, router=None):
        super().__init__()
        self.router, self.is_noisy = router, False

    def forward(self, hidden):
        summed = torch.zeros_like(hidden).index_add_(0, torch.arange(len(hidden)), hidden)
        if self.is_noisy:
            flip_last_bits(summed.data)
        self.is_noisy = False
        scores = torch.stack([hidden, summed], -1)
        weights, chosen = (self.router(scores) if self.router else scores).topk(1)
        return (weights * (1 + 5 * chosen)).squeeze(-1)


@both_kinds
@pytest.mark.parametrize("router", [None, nn.Identity], ids=["function", "module"])
def test_a_token_routed_elsewhere_is_an_echo(watch, reentrant, router):
    model = network(lambda: Experts(router and router()))
    run = watch(model, functools.partial(in_regions, reentrant=reentrant))
    assert run.steps(2) == []
    model[1][2].is_noisy = True
    assert [one.is_beyond_round_off for one in run.step()] == [False]


class PrivateNoise(nn.Module):
    generator = torch.Generator()

    def forward(self, hidden):
        return hidden + torch.randn(hidden.shape, generator=self.generator)


class Centred(nn.Module):
    def __init__(self, every=1):
        super().__init__()
        self.every, self.calls = every, 0
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, hidden):
        self.calls += 1
        if self.calls % self.every == 0:
            self.mean += hidden.detach().mean(0) + 1
        return hidden - self.mean


@both_kinds
@pytest.mark.parametrize(
    ("middle", "options"), [(PrivateNoise, {}), (Centred, {}), (nn.Identity, {"preserve_rng_state": False})]
)
def test_a_region_that_never_repeats_is_named_once(watch, reentrant, middle, options):
    run = watch(network(middle), functools.partial(in_regions, reentrant=reentrant, **options))
    assert (run.steps(10), run.notices()) == ([], [(["0", "1", "2"], False)])


def test_a_buffer_that_the_recipe_updates_now_and_then_explains_a_difference(watch):
    run = watch(network(lambda: Centred(every=6)), in_regions, stateful={f"{at}.2.mean" for at in range(3)})
    assert {one.is_beyond_round_off for one in run.steps(15)} == {False}
    assert run.notices() == [(["0", "1", "2"], False)]


def test_so_do_random_numbers_that_are_not_restored(watch):
    model = network(lambda: nn.Dropout(2e-4))
    for block in model:
        block[3].p = 0
    run = watch(model, functools.partial(in_regions, preserve_rng_state=False))
    assert {one.is_beyond_round_off for one in run.steps(30)} == {False}


@both_kinds
def test_batch_norm_repeats_though_its_statistics_move(watch, reentrant):
    run = watch(network(lambda: nn.BatchNorm1d(32)), functools.partial(in_regions, reentrant=reentrant))
    assert (run.steps(6), run.notices()) == ([], [])


def test_a_hook_may_change_the_last_product(watch):
    run = watch(network(), in_regions)
    run.steps(3)
    run.model[0][4].register_forward_hook(lambda *call: 2 * call[-1])
    assert (run.steps(6), run.notices()) == ([], [])


def test_a_gradient_taken_within_a_region_and_an_error(watch):
    def penalty(block, inputs):
        result = block(inputs)
        return result + torch.autograd.grad(result.sum(), inputs, create_graph=True)[0]

    run = watch(network(), lambda model, inputs: checkpoint(penalty, model[0], inputs, use_reentrant=False))
    assert (run.steps(6), run.notices()) == ([], [])
    run.probes.attach()
    for reentrant in (False, True):
        with pytest.raises(RuntimeError, match="shapes"):
            in_regions(run.model, torch.ones(2, 3, requires_grad=True), reentrant)
    assert not run.probes.outputs.running


@both_kinds
@pytest.mark.parametrize("whole", [False, True], ids=["each block", "the whole"])
def test_compiled_code_gets_the_same_graphs(watch, reentrant, whole):
    class Breaks(nn.Module):
        def forward(self, hidden):
            torch._dynamo.graph_break()
            return hidden * 2

    def graphs(step):
        torch.compiler.reset()
        found, model = [], network(Breaks)
        for block in model:
            block[1] = nn.Tanh()
        compiled = functools.partial(torch.compile, backend=lambda graph, _: found.append(graph) or graph)
        blocks = model if whole else [compiled(lambda inputs, block=block: block(inputs)) for block in model]
        forward = functools.partial(in_regions, reentrant=reentrant)
        run = watch(model, compiled(forward) if whole else lambda _, inputs: forward(blocks, inputs))
        assert not (step(run) or step(run) or step(run))
        torch.compiler.reset()
        return [[node.op for node in graph.graph.nodes] for graph in found], bits(model[0][0].weight.grad)

    assert graphs(Watched.step) == graphs(Watched.unwatched_step)


def test_pytorch_is_left_as_it_was():
    before = dict(vars(torch.utils.checkpoint)), torch.utils.checkpoint.CheckpointFunction.forward
    run = Watched(network(), in_regions)
    run.step()
    run.probes.close()
    assert (vars(torch.utils.checkpoint), torch.utils.checkpoint.CheckpointFunction.forward) == before
