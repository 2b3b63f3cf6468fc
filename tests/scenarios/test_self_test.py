"""Set-ups that do not repeat bit for bit, and set-ups that cannot be recovered at all."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from lightning_llmft import ConfigurationError, DualRecovery, Fault, FaultDetector, FaultInjector, UnsupportedSetup
from tests.support import TinyLM, assert_same, events, fit, gradient_fault, recover, weight_fault

pytestmark = pytest.mark.slow

GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda g: float(torch.rand((), generator=g))),
    "python": (lambda: random.Random(1), lambda g: g.random()),
    "numpy": (lambda: np.random.default_rng(1), lambda g: g.random()),
}


def drawing(kind, strength=1.0):
    make, draw = GENERATORS[kind]

    class Drawing(TinyLM):
        def __init__(self):
            super().__init__()
            self.private = make()

        def loss(self, batch):
            return super().loss(batch) * (1 + strength * draw(self.private))

    return Drawing


@pytest.mark.parametrize("strength", [1.0, 1e-4, 0.0])
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_private_generator_is_named(kind, strength):
    with pytest.raises(UnsupportedSetup, match=r"self-test.*private generator, private.*track="):
        fit([DualRecovery()], drawing(kind, strength))


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_registered_generator_recovers_exactly(kind):
    run = recover([gradient_fault(5), weight_fault(12)], DualRecovery(track=["private"]), make_model=drawing(kind))
    assert len(run.faults) == 2


def test_a_generator_that_the_module_does_not_hold():
    generator = torch.Generator()

    class Model(TinyLM):
        def __init__(self):
            super().__init__()
            generator.manual_seed(1)

        def loss(self, batch):
            return super().loss(batch) * (1 + torch.rand((), generator=generator))

    with pytest.raises(UnsupportedSetup, match="likely cause is unregistered state"):
        fit([DualRecovery()], Model)
    recover([weight_fault(5)], DualRecovery(track=[generator]), make_model=Model, steps=7)


def test_an_optimizer_with_a_private_generator():
    class Langevin(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights, lr=0.1)
            self.private = torch.Generator().manual_seed(1)

        def step(self, closure):
            loss = super().step(closure)
            for weight in self.param_groups[0]["params"]:
                weight.data += 1e-3 * torch.randn(weight.shape, generator=self.private)
            return loss

    class Model(TinyLM):
        def optimizer(self):
            self.langevin = Langevin(self.parameters())
            return self.langevin

    with pytest.raises(UnsupportedSetup, match=r"optimizer step cannot be repeated.*optimizer\.private"):
        fit([DualRecovery()], Model)
    recover([weight_fault(5)], DualRecovery(track=["langevin.private"]), make_model=Model, steps=7)


@pytest.mark.parametrize(("item", "problem"), [("privte", "no attribute 'privte'"), (3, "does not change in place")])
def test_what_cannot_be_tracked(item, problem):
    with pytest.raises(ConfigurationError, match=problem):
        fit([DualRecovery(track=[item])])


class Experts(nn.Module):
    """Top-2 routing over 3-D weights, on a module that is not a leaf."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 6)
        self.experts = nn.Parameter(torch.randn(6, 32, 32) / 8)

    def forward(self, hidden):
        weights, chosen = self.router(hidden).softmax(-1).topk(2)
        outputs = torch.einsum("bti,eio->bteo", hidden, self.experts)
        picked = outputs.gather(2, chosen[..., None].expand(-1, -1, -1, 32))
        return hidden + (weights[..., None] * picked).sum(2)


def noisy(routing):
    source = torch.Generator().manual_seed(2)  # the device's own noise: nothing rewinds it

    class Noisy(TinyLM):
        def __init__(self):
            super().__init__()
            if routing:
                self.blocks.append(Experts())
            for weight in self.parameters():
                weight.register_hook(lambda grad: grad * (1 + 1e-4 * torch.randn(grad.shape, generator=source)))

    return Noisy


@pytest.mark.parametrize("routing", [False, True])
def test_noise_is_no_fault(routing):
    run = fit([DualRecovery(audit_every=1)], noisy(routing), steps=60)
    assert run.faults == []
    (test,) = (event for event in events() if event["event"] == "self_test")
    assert 1e-4 < test["tolerance"] < 1e-2


@pytest.mark.parametrize("routing", [False, True])
def test_recovery_within_noise(routing):
    faults = [
        gradient_fault(20),
        weight_fault(75, bits=30),
        Fault(step=78, site="update", parameter="head.weight", bits=30),
    ]
    options = {"make_model": noisy(routing), "steps": 85}
    run = fit([FaultInjector(faults), DualRecovery(snapshot_every=100)], **options)
    assert run.faults == [
        (20, "transient", "replay"),
        (75, "corrupt_state", "rollback"),
        (78, "corrupt_state", "rollback"),
    ]
    clean, damaged, loss = (
        float(each.trainer.callback_metrics["loss_step"])
        for each in (fit(**options), fit([FaultInjector(faults)], **options), run)
    )
    assert loss == pytest.approx(clean, rel=0.02)
    assert damaged != pytest.approx(clean, rel=0.5)


class Manual(TinyLM):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()
        self.head.weight.data.clamp_(-0.17, 0.17)


class QuasiNewton(TinyLM):
    def optimizer(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=2)


class SAM(torch.optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


def with_optimizer(kind):
    return type("Model", (TinyLM,), {"optimizer": lambda self: kind(self.parameters(), lr=0.1)})


class OwnFetching(TinyLM):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Lazy(TinyLM):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(48)


@pytest.mark.parametrize(
    ("model", "name", "advice"),
    [
        (QuasiNewton, "LBFGS", "AdamW"),
        (with_optimizer(SAM), "SAM", "AdamW"),
        (with_optimizer(type("TwoLooks", (SAM,), {})), "TwoLooks", "AdamW"),
        (OwnFetching, "dataloader_iter", "batch, batch_idx"),
        (Lazy, "lazy modules", "one forward pass"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|dataloader_iter|uninitialized)")
def test_refused_by_name_while_detection_works(model, name, advice):
    with pytest.raises(UnsupportedSetup, match=f"{name}.*{advice}.*FaultDetector alone works"):
        fit([DualRecovery()], model)
    assert_detection_works(model)


def test_detection_alone_under_manual_optimization():
    assert_detection_works(Manual)


def assert_detection_works(model):
    healthy = fit([FaultDetector()], model, steps=6)
    assert_same(healthy, fit([], model, steps=6))
    assert healthy.alarms == []
    run = fit([FaultInjector([weight_fault(3), gradient_fault(5)]), FaultDetector()], model, steps=6)
    assert {(3, "checksum"), (5, "statistics")} <= {(alarm.step, alarm.kind) for alarm in run.alarms}
