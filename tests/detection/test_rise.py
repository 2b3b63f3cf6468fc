import csv

import numpy as np
import pytest

from lightning_llmft.detection.rise import RiseWatch
from tests.support import SHARED_DATA


def alarms(points):
    watch = RiseWatch()
    return [step for step, loss in points if watch.observe(step, loss)]


def real_curve(name):
    if not (path := SHARED_DATA / "logs" / f"{name}.csv").exists():
        pytest.skip("the public training curves are not beside this checkout")
    with path.open(newline="") as file:
        points = [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file) if row["loss"]]
    assert len(points) > 10
    return points


@pytest.mark.parametrize(
    "name", ["gpt2_124m_healthy", "gpt2_124m_hard_batches", "gpt3_15b_healthy", "qwen_3b_lora_healthy"]
)
def test_silent_on_real_healthy_runs(name):
    assert alarms(real_curve(name)) == []


def test_fires_on_the_large_mixtral_spike():
    fired = alarms(real_curve("mixtral_8x7b_spikes"))
    assert 4055 in fired
    assert all(2425 <= step <= 2440 for step in fired if step != 4055)  # a smaller, real spike


def test_fires_on_a_real_diverged_run():
    assert 20 <= alarms(real_curve("qwen_3b_lora_diverged"))[0] <= 40


def flat(count=400):
    return 3 + 0.05 * np.random.default_rng(0).standard_normal(count)


def test_hard_batches_are_no_rise():
    losses = flat()
    losses[[100, 102, 250]] = [9, 9, np.nan]
    assert alarms(enumerate(losses)) == []


def test_a_step_up_is_one_alarm():
    losses = flat()
    losses[100:] += 2
    assert alarms(enumerate(losses)) == [101]


def test_a_slow_climb_fires():
    assert 150 < alarms(enumerate(flat() + np.maximum(0, np.arange(400) - 100) * 0.005))[0] < 300


@pytest.mark.parametrize(
    ("losses", "is_centred"),
    [
        ([3e-9, 0.002, 0.004], True),
        ([0.1, -0.1, 0.05, -0.02], True),
        ([2.0] * 9 + [-2.0] + [2.0] * 9, False),
        ([2 - step / 7.5 for step in range(30)], False),
    ],
    ids=["advantages cancel", "both signs", "one flipped sign", "a likelihood passes 0"],
)
def test_only_a_loss_around_zero_stays_unjudged(losses, is_centred):
    watch, resumed = RiseWatch(), RiseWatch()
    for step, loss in enumerate(losses):
        watch.objective.observe(step, loss, 1.0)
    resumed.load_state_dict(watch.state_dict())
    assert watch.objective.observe(200, losses[-1], 1.0) == resumed.objective.is_centred == is_centred
