"""The promises under manual optimization: for each recipe and precision, on one process and on two."""

import pytest
from lightning.pytorch.strategies import DDPStrategy

from lightning_llmft import DualRecovery, Fault, FaultInjector
from tests.distributed.strategies import blamed, expect, under
from tests.manual.recipes import RECIPES, Gan, step_of
from tests.ranks import on_ranks
from tests.support import assert_same, bits, fit, on_any_rank, weight_fault

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
QUICK = {("MuonAndAdamW", "32-true"), ("Gan", "32-true")}


def keeps_promises(recipe, rank=None, **options):
    replayed, rolled_back = step_of(recipe, 14), step_of(recipe, 18)
    options |= {"make_model": recipe, "steps": step_of(recipe, 22)}
    clean, healthy = fit(**options), fit([DualRecovery()], **options)
    assert_same(healthy, clean)
    expect(healthy.faults, [])

    # Not a bit flip, which may shrink a scaled gradient.
    huge = {"corruption": lambda values, _: values * -1e12, "count": 9, "parameter": "blocks.0.mlp.0.weight"}
    faults = [Fault(step=replayed, site="weight_grad", rank=rank, **huge), weight_fault(rolled_back, rank=rank)]
    for fault in faults:
        damaged = fit([FaultInjector([fault])], **options)
        assert on_any_rank(bits(damaged.state()["model"]) != bits(clean.state()["model"]))
    # Without a probation, whose snapshots would make the rollback shallow.
    run = fit([FaultInjector(faults), DualRecovery(probation=0, snapshot_every=100)], **options)
    assert_same(run, clean)
    expect([one[:2] for one in blamed(run)], [(replayed, "transient"), (rolled_back, "corrupt_state")])
    assert rank or run.count("rerun_steps") >= 18
    return run


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[] if (name, precision) in QUICK else [pytest.mark.slow])
        for name in RECIPES
        for precision in PRECISIONS
    ],
)
def test_on_one_process(name, precision):
    keeps_promises(RECIPES[name], precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_under_ddp(name, precision):
    recipe = RECIPES[name]
    options = under("ddp", strategy=lambda: DDPStrategy(find_unused_parameters=issubclass(recipe, Gan)))
    run = keeps_promises(recipe, rank=1, precision=precision, **options)
    expect([one[2] for one in blamed(run)], [1, 1])
