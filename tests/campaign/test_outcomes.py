import math

import numpy as np
import pytest
from scipy.stats import binomtest

from lightning_llmft.campaign.outcomes import Band, Course
from lightning_llmft.reports.page import Share

STEPS = np.arange(100)


def clean(seed):
    noise = np.random.default_rng(seed).standard_normal(101)
    return Course(losses=list(3 + 0.05 * noise[1:]), held_out=3 + 0.01 * noise[0], movement={"w": 1.0})


def judged(excess=0.0, held_out=0.0, higher_is_better=False, **fields):
    twin = clean(0)
    course = Course(losses=list(twin.losses + excess * np.ones(100)), held_out=twin.held_out + held_out, **fields)
    return Band(twin, [clean(seed) for seed in range(1, 6)], higher_is_better=higher_is_better).judge(course)


@pytest.mark.parametrize(
    ("outcome", "course"),
    [
        ("masked", {"excess": 0.01, "held_out": 0.005}),
        ("masked", {"excess": -1.0, "held_out": -1.0}),
        ("masked", {"held_out": 1.0, "higher_is_better": True}),
        ("spike", {"excess": 2 * 0.7**STEPS}),
        ("spike", {"excess": np.where(STEPS == 0, math.nan, 0)}),
        ("spike", {"excess": np.where((STEPS > 20) & (STEPS < 50), 0.1, 0)}),
        ("slow_degradation", {"excess": STEPS / 200, "held_out": 0.5}),
        ("sharp_degradation", {"excess": 0.5, "held_out": 0.5}),
        ("sharp_degradation", {"excess": np.where(STEPS > 60, 4.0, 0), "held_out": 4.0}),
        ("sharp_degradation", {"excess": np.where(STEPS == 0, math.inf, 0.5)}),
        ("latent_damage", {"held_out": 0.2}),
        ("latent_damage", {"held_out": -0.2, "higher_is_better": True}),
        ("latent_damage", {"movement": {"w": 0.01}}),
        ("divergence", {"finite": False}),
        ("divergence", {"held_out": math.nan}),
        ("divergence", {"excess": np.where(STEPS > 95, math.nan, 0)}),
        ("divergence", {"excess": 1e30}),
        ("divergence", {"excess": STEPS / 10}),
    ],
)
def test_each_rule(outcome, course):
    assert judged(**course) == outcome


def test_a_recipe_without_randomness_still_has_a_band():
    band = Band(clean(0), [clean(0), clean(0)], higher_is_better=False)
    assert band.judge(Course(losses=[loss + 1e-6 for loss in clean(0).losses], held_out=clean(0).held_out)) == "masked"


@pytest.mark.parametrize(("count", "total"), [(0, 10), (3, 7), (999, 1000), (1, 1)])
def test_intervals_are_wilsons(count, total):
    expected = binomtest(count, total).proportion_ci(method="wilson")
    assert Share(count, total).interval == pytest.approx(tuple(expected), abs=1e-6)
