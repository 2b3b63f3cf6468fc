"""What a clean step asks of an accelerator. There each operator is a launch, and each wait empties the queue."""

import functools
from dataclasses import replace

import pytest
from lightning.pytorch import Callback
from transformers import TrainerCallback

from benchmarks.counts import LARGE_OUTPUTS, LAYERS, added, most_operators, most_waits, weights_of
from benchmarks.setups import HOST_BOUND, Setup

each_setup = pytest.mark.parametrize(
    "setup", [HOST_BOUND["lightning"], pytest.param(HOST_BOUND["trl"], marks=pytest.mark.slow)], ids=HOST_BOUND
)


@functools.cache
def operators(setup):
    return most_operators(added(setup, steps=2))


class BetweenBatches(Callback):
    def on_train_batch_end(self, *_):
        pass


class BetweenSteps(TrainerCallback):
    def on_step_end(self, *_, **__):
        pass

    def on_substep_end(self, *_, **__):
        pass


def test_the_model_has_the_weights_of_llama_3_8b():
    assert weights_of(Setup(layers=LAYERS)) == 291


@each_setup
@pytest.mark.parametrize("size", [{}, pytest.param(LARGE_OUTPUTS, marks=pytest.mark.slow)], ids=["small", "large"])
def test_under_500_operators_are_added_to_a_micro_batch(setup, size):
    found = operators(replace(setup, layers=LAYERS, **size))
    assert 0 < found.total() < 500 * setup.accumulation, found


@each_setup
def test_a_deeper_model_gets_no_operator_for_each_weight(setup):
    deep, shallow = replace(setup, layers=LAYERS), replace(setup, layers=2)
    more = operators(deep) - operators(shallow)
    # A single operator for one of a layer's weights would reach this.
    assert more.total() < deep.layers - shallow.layers, more


@each_setup
@pytest.mark.parametrize("size", [{}, pytest.param(LARGE_OUTPUTS, marks=pytest.mark.slow)], ids=["small", "large"])
def test_more_weights_in_the_same_layers_add_no_operator(setup, size):
    plain = replace(setup, layers=2, **size)
    biased = replace(plain, biases=True)
    assert weights_of(biased) > weights_of(plain)
    assert operators(biased) == operators(plain)


@pytest.mark.parametrize("accumulation", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("framework", "user_code", "allowed"),
    [
        ("lightning", [], 1),
        ("lightning", [BetweenBatches], 2),
        ("trainer", [], 1),
        ("trainer", [BetweenSteps], 2),
        ("trl", [], 2),  # a subclass is user code
    ],
    ids=["lightning", "lightning with a callback", "trainer", "trainer with a callback", "trl"],
)
def test_the_waits_in_a_step(framework, user_code, allowed, accumulation):
    setup = Setup(framework=framework, layers=2, accumulation=accumulation, lora_rank=8 * (framework == "trl"))
    # Long enough for a step that logs, and for the detector's model to begin scoring.
    waits = most_waits(added(setup, steps=12, others=[kind() for kind in user_code]))
    assert 1 <= waits.total() <= allowed, waits
