"""A fault that comes and goes can give one wrong result twice, and so win a vote."""

import math

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from lightning_llmft import DualRecovery, Fault, FaultInjector, UnrecoverableFault
from tests.support import TinyLM, bits, fit, gradient_fault, recover, same_weights

STOPS = r"two different results, each more than once.*persistent"


def verdicts_of_a_clean_stop(faults, step):
    recovery = DualRecovery()
    with pytest.raises(UnrecoverableFault, match=STOPS) as stop:
        fit([FaultInjector(faults), recovery])
    saved = torch.load(stop.value.checkpoint, weights_only=True)
    assert bits(saved["state_dict"]) == bits(fit(steps=step).model.state_dict())
    return [item.verdict for item in recovery.incidents if item.step == step]


@pytest.mark.parametrize(
    ("earlier", "wrong_attempts"),
    [([], [0, 1]), ([], [0, 2]), ([], [0, 2, 4]), ([15], [0, 1]), ([15], [1, 2]), ([15], [0, 1, 3, 5])],
)
def test_a_wrong_result_that_wins_a_vote_is_not_blamed_on_the_data(earlier, wrong_attempts):
    faults = [gradient_fault(step) for step in earlier]
    faults += [gradient_fault(18, attempt=attempt, element=5) for attempt in wrong_attempts]
    assert "reproducible" not in verdicts_of_a_clean_stop(faults, 18)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "place",
    [
        {"site": "weight_grad", "parameter": "head.weight"},
        {"site": "activation", "module": "blocks.0.mlp"},
        {"site": "activation_grad", "module": "blocks.1.mlp.0"},
        {"site": "matmul", "module": "blocks.0.mlp.2"},
    ],
    ids=lambda place: place["site"],
)
def test_an_intermittent_fault_stops_the_run_at_a_good_state(place, seed):
    fault = Fault(step=16, kind="intermittent", corruption=lambda values, _: values * 0 + 500, **place)
    assert not same_weights(fit([FaultInjector([fault], seed=seed)], steps=17), fit(steps=17))
    with pytest.raises(UnrecoverableFault, match="the fault is persistent") as stop:
        fit([FaultInjector([fault], seed=seed), DualRecovery()], steps=40)
    saved = torch.load(stop.value.checkpoint, weights_only=True)
    assert bits(saved["state_dict"]) == bits(fit(steps=saved["global_step"]).model.state_dict())


class HardStep(TinyLM):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1e4 if self.global_step == 18 else 1)


@pytest.mark.parametrize("struck_attempts", [[], [0], [1], [3], [3, 6]])
def test_a_hard_step_on_probation_is_kept_whatever_strikes_its_replays_once(struck_attempts):
    faults = [gradient_fault(18, attempt=attempt, element=attempt) for attempt in struck_attempts]
    run = recover([gradient_fault(15), *faults], make_model=HardStep, steps=20)
    assert len(run.flips) == 1 + len(faults)
    at_the_step = {(verdict, action) for step, verdict, action in run.incidents if step == 18}
    assert (("transient", "replay") if faults else ("reproducible", "continue")) in at_the_step


def nan_fault(step, attempt=0, element=5, **options):
    place = {"site": "activation", "module": "blocks.0.mlp", "element": element}
    return Fault(step=step, attempt=attempt, corruption=lambda values, _: values * math.nan, **place, **options)


@pytest.mark.parametrize("wrong_attempts", [[0, 2], [1, 2]])
def test_a_mild_result_that_wins_a_vote_is_not_called_a_repair(wrong_attempts):
    place = {"site": "weight_grad", "parameter": "blocks.1.mlp.0.weight", "element": 5, "count": 20}
    faults = [
        Fault(step=18, attempt=one, corruption=lambda values, _: values * 1.25, **place) for one in wrong_attempts
    ]
    assert verdicts_of_a_clean_stop([gradient_fault(15), *faults], 18) == ["persistent"]


def test_a_wrong_result_that_outvotes_another_wrong_one():
    faults = [gradient_fault(18), nan_fault(18, 1), nan_fault(18, 2)]
    assert verdicts_of_a_clean_stop(faults, 18) == ["transient", "persistent"]


@pytest.mark.parametrize("attempts", [[0, 1], [0, *range(2, 12)]])
def test_a_nan_that_wins_a_vote_is_not_skipped(attempts):
    assert verdicts_of_a_clean_stop([nan_fault(18, one) for one in attempts], 18) == ["persistent"]


class BadBatch(TinyLM):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (math.nan if self.global_step == 14 else 1)


def test_nan_that_goes_when_earlier_steps_run_again_is_reported():
    run = fit([FaultInjector([nan_fault(18, 0), nan_fault(18, 1)]), DualRecovery()], BadBatch, steps=20)
    assert (14, "reproducible", "skip") in run.incidents
    assert run.faults == [(18, "transient", "replay")]
    assert same_weights(run, fit([DualRecovery()], BadBatch, steps=20))


def test_unrelated_faults_that_both_give_nan_are_not_one_result():
    run = recover([nan_fault(18, 0), nan_fault(18, 4, element=9)], make_model=HardStep, steps=20)
    assert len(run.flips) == 2
    assert {verdict for _, verdict, _ in run.faults} == {"transient"}


def noisy(base, tail=()):
    """In step 18, one small gradient is off by the factors of ``tail``, a pass each."""
    source, factors = torch.Generator().manual_seed(2), list(tail)

    def blur(gradient):
        with _disable_current_modes():  # the device's noise is no operator of the recipe
            return gradient * (1 + 1e-4 * torch.randn(gradient.shape, generator=source))

    class Noisy(base):
        def __init__(self):
            super().__init__()
            for weight in self.parameters():
                weight.register_hook(blur)
            self.head.bias.register_hook(
                lambda one: one * (factors.pop(0) if self.global_step == 18 and factors else 1)
            )

    return Noisy, factors


@pytest.mark.parametrize("seed", range(3))
def test_under_noise_an_intermittent_nan_is_not_blamed_on_the_data(seed):
    recovery = DualRecovery()
    with pytest.raises(UnrecoverableFault, match="persistent"):
        fit([FaultInjector([nan_fault(18, kind="intermittent")], seed=seed), recovery], noisy(TinyLM)[0], steps=40)
    assert "skip" not in [item.action for item in recovery.incidents]


def test_further_votes_blame_no_device_for_the_tail_of_its_noise():
    model, left = noisy(HardStep, tail=[1, 1, 1.01, 1, 1.01, 1.01, 1])
    assert fit([DualRecovery()], model, steps=20).faults == []
    assert not left
