import numpy as np
import pytest
import torch
from torch import nn

from lightning_llmft.detection.balance import WHOLE_MODEL, Balance
from lightning_llmft.detection.history import History
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import Series
from lightning_llmft.pytorch.parallelism import Parallelism

NAMES = tuple(f"layers.{block}.{role}" for block in range(3) for role in ("norm", "up", "down", "free"))


def lawful(generator, names=NAMES):
    """In each block, the first slope is the sum of the next two. Batches differ a hundredfold."""
    slopes = generator.standard_normal((len(names) // 4, 4)) * 10 ** generator.uniform(-1, 1)
    slopes[:, 0] = slopes[:, 1] + slopes[:, 2]
    return Series(names, slopes.flatten())


class Learned:
    def __init__(self, steps, names=NAMES):
        self.history, self.generator = History(64, ["imbalance"]), np.random.default_rng(0)
        self.balance = Balance(64, self.history)
        for step in range(steps):
            self.balance.add(step, lawful(self.generator, names))

    def compare(self, slopes):
        series = self.balance.imbalance(slopes)
        return series, self.history.compare({"imbalance": series})


def learned(steps, names=NAMES):
    return (balance := Learned(steps, names)), balance.generator


def over_record(balance, slopes):
    series, deviation = balance.compare(slopes)
    return dict(zip(series.names, deviation.over_record, strict=True))


def test_a_broken_law_stands_out_in_its_block_and_a_hard_batch_does_not():
    balance, generator = learned(40)
    slopes = lawful(generator)
    assert max(over_record(balance, Series(NAMES, 1e4 * slopes.values)).values()) < 0.5
    slopes.values[NAMES.index("layers.1.up")] *= 1.05
    assert {name for name, excess in over_record(balance, slopes).items() if excess > 1} == {"layers.1", WHOLE_MODEL}


def test_it_says_nothing_until_it_has_seen_enough():
    balance, generator = learned(11)
    assert np.isnan(balance.compare(lawful(generator))[1].z).all()


def test_laws_are_found_among_more_experts_than_steps():
    names = tuple(f"layers.0.experts.{expert}.{role}" for expert in range(50) for role in ("a", "b", "c", "d"))
    balance, generator = learned(20, names)
    slopes = lawful(generator, names)
    slopes.values[1] *= 2
    assert over_record(balance, slopes)["layers.0"] > 1


def test_no_gradients_and_absurd_ones_are_no_error():
    balance, _ = learned(20)
    assert np.isnan(balance.compare(Series((), np.zeros(0)))[1].z).all()
    assert np.isfinite(balance.compare(Series(NAMES, np.full(len(NAMES), np.inf)))[1].z).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_slope_is_the_derivative_by_the_tensors_scale(sparse):
    model, tokens = (
        nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Tanh(), nn.Linear(4, 1)),
        torch.tensor([1, 5, 1]),
    )
    scale = torch.ones((), requires_grad=True)
    [expected] = torch.autograd.grad(model[1:](scale * model[0](tokens)).sum(), scale)
    (8 * model(tokens).sum()).backward()
    optimizers = [torch.optim.SGD(model.parameters())]
    slopes = Probes(TrainingState(model, lambda: optimizers), Parallelism(model)).read(torch.tensor(8.0)).slopes
    assert slopes.by_name()["0.weight"] == pytest.approx(expected.item(), rel=1e-4)
