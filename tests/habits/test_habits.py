"""Each recipe ends with the clean bits or a refusal that names the cause, and no healthy device is blamed."""

import os
import random
from pathlib import Path

import pytest
import torch

from lightning_llmft import Fault, UnsupportedSetup
from tests.habits import catalogue
from tests.habits.recipes import LOOPS, STEPS, damages, mixed, protect
from tests.support import events

pytestmark = pytest.mark.usefixtures("logs_in_one_folder")
RECIPES = int(os.environ.get("LLMFT_RANDOM_RECIPES", 12))
ONCE_WRONG = (173, 304, 691, 842, 1364, 1985)
FAULTS = {
    "weight": {"site": "weight", "parameter": "head.weight", "bits": 22},
    "moment": {"site": "optimizer_state", "parameter": "head.weight", "bits": 22},
    "gradient": {"site": "weight_grad", "parameter": "head.weight", "corruption": lambda values, _: values + 1e30},
    "activation": {"site": "activation", "module": "embed", "corruption": lambda values, _: values * torch.nan},
}


def check(loop, habits, faults, accumulation=1, **options):
    """Returns whether it was refused."""
    kind, causes = mixed(*habits), [habit.refused_for for habit in habits if habit.refused_for]
    try:
        outcome = protect(loop, kind, faults, accumulation, **options)
    except UnsupportedSetup as refusal:
        if not any(cause in str(refusal) for cause in causes):
            raise
        blamed, is_refused = [one["step"] for one in events() if one.get("evidence", "none") != "none"], True
    else:
        assert not outcome.differences
        blamed, is_refused = outcome.blamed_steps, False
    assert set(blamed) <= {fault.step for fault in faults}
    assert faults or not Path("llmft-strikes.jsonl").exists()
    return is_refused


def cases():
    """The quick tests take the loops in turn."""
    for number, habit in enumerate(catalogue.HABITS):
        for place, loop in enumerate(LOOPS):
            marks = [pytest.mark.slow] * (number % len(LOOPS) != place)
            yield pytest.param(loop, habit, id=f"{loop}-{habit.__name__}", marks=marks)


@pytest.mark.parametrize(("loop", "habit"), list(cases()))
def test_audits_are_harmless(loop, habit):
    assert check(loop, [habit], [], 2, audit_every=1) == bool(habit.refused_for)


@pytest.mark.parametrize(("loop", "habit"), list(cases()))
def test_a_rollback_is_exact(loop, habit):
    faults = [Fault(step=7, **FAULTS["weight"])]
    assert check(loop, [habit], faults, snapshot_every=50, probation=0) == bool(habit.refused_for)
    assert damages(loop, habit, faults)


@pytest.mark.parametrize("seed", sorted({*range(RECIPES), *ONCE_WRONG}))
def test_a_random_recipe(seed):
    draw = random.Random(seed)
    # Few are refused, or the others would seldom get to the end.
    pool = [habit for habit in catalogue.HABITS if not habit.refused_for or draw.random() < 0.3]
    habits = draw.sample(pool, draw.randint(1, 4))
    habits = [habit for habit in habits if not any(other is not habit and issubclass(other, habit) for other in habits)]
    faults = [Fault(step=draw.randrange(1, STEPS), **FAULTS[draw.choice(list(FAULTS))])] * (draw.random() < 0.7)
    options = {
        "audit_every": draw.choice([None, None, 1, 3]),
        "snapshot_every": draw.choice([2, 4, 50]),
        "probation": draw.choice([0, 2]),
    }
    loop, accumulation = draw.choice(list(LOOPS)), draw.choice([1, 1, 2])
    print(loop, [habit.__name__ for habit in habits], *faults, accumulation, options)
    check(loop, habits, faults, accumulation, **options)
