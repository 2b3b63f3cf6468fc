"""Habits of ordinary recipes that a second run of a step could get wrong."""

import argparse
import functools
import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tests.habits.recipes import WIDTH, Recipe
from tests.support import once

# State out of sight.


class CountsWithItertools(Recipe):
    def __init__(self):
        super().__init__()
        self.ticker = itertools.count()

    def loss(self, inputs, targets, step):
        return _scaled(super().loss(inputs, targets, step), 1.0 if next(self.ticker) < 7 else 0.5)


class CountsInItsClass(Recipe):
    calls = 0

    def __init__(self):
        super().__init__()
        CountsInItsClass.calls = 0

    def hidden(self, inputs, step):
        CountsInItsClass.calls += 1
        return super().hidden(inputs, step) * (1 + self.calls / 50)


tokens_seen = 0


class CountsInAGlobal(Recipe):
    def __init__(self):
        global tokens_seen
        super().__init__()
        tokens_seen = 0

    def hidden(self, inputs, step):
        global tokens_seen
        tokens_seen += len(inputs)
        return super().hidden(inputs, step) * (1.0 if tokens_seen < 26 else 0.9)


@dataclass(slots=True)
class Ramp:
    value: float = 1.0


class CountsInSlotsWithinATuple(Recipe):
    def __init__(self):
        super().__init__()
        self.ramps = Ramp(), [1.0]

    def hidden(self, inputs, step):
        if step >= 3:
            self.ramps[0].value *= 0.99
            self.ramps[1][0] *= 1.02
        return super().hidden(inputs, step) * self.ramps[0].value * self.ramps[1][0]


class CountsInANamespaceAndAnArray(Recipe):
    def __init__(self):
        super().__init__()
        self.args, self.seen = argparse.Namespace(calls=0), np.zeros(100_000)

    def hidden(self, inputs, step):
        self.args.calls += 1
        self.seen[step] += 1
        return super().hidden(inputs, step) * (0.9 if self.args.calls > 6 else 1) * (0.9 if self.seen.sum() > 7 else 1)


class AveragesManyTensors(Recipe):
    def __init__(self):
        super().__init__()
        self.shadow = [torch.zeros(WIDTH) for _ in range(70)]

    def hidden(self, inputs, step):
        self.shadow[-1].lerp_(self.head.weight.detach()[0], 0.1)
        return super().hidden(inputs, step) + self.shadow[-1] * (step > 5)


class AveragesThroughDataBetweenSteps(Recipe):
    def __init__(self):
        super().__init__()
        self.anchor = torch.zeros(WIDTH)

    def hidden(self, inputs, step):
        return super().hidden(inputs, step) + self.anchor

    def between_steps(self, step):
        self.anchor.data.lerp_(self.head.weight.detach()[0], 0.1)
        super().between_steps(step)


class CachesADraw(Recipe):
    def __init__(self):
        super().__init__()
        self.offset = functools.cache(lambda: torch.rand(1).item())

    def loss(self, inputs, targets, step):
        loss = super().loss(inputs, targets, step)
        return _scaled(loss, 1 + self.offset())


class DrawsLate(Recipe):
    def __init__(self):
        super().__init__()
        self.noise = torch.Generator().manual_seed(1)
        self.draws = {"numpy": np.random.default_rng(2), "python": random.Random(3)}

    def hidden(self, inputs, step):
        hidden = super().hidden(inputs, step)
        if step >= 2:
            hidden = hidden + 0.1 * torch.randn(hidden.shape, generator=self.noise)
        if step >= 5:
            hidden = hidden * (1 + self.draws["numpy"].random() / 9 + self.draws["python"].random() / 9)
        return hidden


class ReadsAnIterator(Recipe):
    refused_for = "factors"

    def __init__(self):
        super().__init__()
        self.factors = itertools.cycle([1.0] * 7 + [0.5] * 6)

    def hidden(self, inputs, step):
        return super().hidden(inputs, step) * (next(self.factors) if step >= 3 else 1.0)


jitter = random.Random()


class DrawsFromAGlobal(Recipe):
    refused_for = "catalogue.py"

    def __init__(self):
        super().__init__()
        jitter.seed(0)

    def hidden(self, inputs, step):
        return super().hidden(inputs, step) * (1 + jitter.random() if step >= 3 else 1.0)


# Optimizers.


class Several(torch.optim.Optimizer):
    def __init__(self, parts):
        self.parts, groups = parts, [group for one in parts.values() for group in one.param_groups]
        super().__init__([weight for group in groups for weight in group["params"]], {})
        self.param_groups = groups

    def step(self, closure=None):
        loss = closure() if closure else None
        for one in self.parts.values():
            one.step()
        return loss

    def add_param_group(self, group):
        if "lr" not in group:
            return super().add_param_group(group)
        self.parts["rest"].add_param_group(group)
        return self.param_groups.append(group)

    def state_dict(self):
        return {name: one.state_dict() for name, one in self.parts.items()}

    def load_state_dict(self, state):
        pass  # Accelerate loads what it has just read


class WrapsOptimizers(Recipe):
    def make_optimizer(self):
        matrix = self.body[0].weight
        rest = [weight for weight in self.parameters() if weight is not matrix and weight.requires_grad]
        return Several({"matrix": torch.optim.SGD([matrix], 0.1, 0.9), "rest": torch.optim.AdamW(rest, 1e-2)})


class StepsAnotherOptimizer(Recipe):
    """As for a Lagrange multiplier."""

    def __init__(self):
        super().__init__()
        multiplier = torch.ones((), requires_grad=True)
        self.dual = {"optimizer": torch.optim.Adam([multiplier], 0.05)}

    def hidden(self, inputs, step):
        hidden, optimizer = super().hidden(inputs, step), self.dual["optimizer"]
        multiplier = optimizer.param_groups[0]["params"][0]
        if step >= 2:
            multiplier.grad = hidden.detach().mean()
            optimizer.step()
        return hidden * multiplier.item()


class UpdatesInBackward(Recipe):
    refused_for = "during the backward pass"

    def make_optimizer(self):
        own = torch.optim.SGD([self.head.bias], 0.1)

        def update(_):
            own.step()
            own.zero_grad()

        self.head.bias.register_post_accumulate_grad_hook(update)
        return super().make_optimizer()


# Shared memory.


class MasksViews(Recipe):
    def collate(self, tokens):
        return tokens[:, :-1], tokens[:, 1:]

    def hidden(self, inputs, step):
        inputs[:, 1 + step % 5] = 0
        return super().hidden(inputs, step)


class MasksArrays(MasksViews):
    def collate(self, tokens):
        array = tokens.numpy()
        return array[:, :-1], torch.from_numpy(array[:, 1:])


class SharesABuffer(Recipe):
    def __init__(self):
        super().__init__()
        self.register_buffer("averages", torch.zeros(2, WIDTH))
        self.register_buffer("fast", self.averages[0])
        self.slow = self.averages[1]

    def hidden(self, inputs, step):
        hidden = super().hidden(inputs, step)
        self.fast.lerp_(hidden.detach().mean((0, 1)), 0.5)
        self.slow.lerp_(self.fast, 0.1)
        return hidden - self.averages.sum(0)


class SharesAnAttribute(Recipe):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(2, WIDTH)
        self.row = self.table[1]

    def hidden(self, inputs, step):
        self.row.mul_(0.99)
        return super().hidden(inputs, step) * self.table.mean(0)


# Structure.


class SwapsAModule(Recipe):
    def hidden(self, inputs, step):
        if step == 5:
            self.body[1] = nn.LeakyReLU(0.1)
        return super().hidden(inputs, step)


class SwapsAModuleBetweenSteps(Recipe):
    def between_steps(self, step):
        if step == 4:
            self.body[2] = nn.Dropout(0.3)
        super().between_steps(step)


class GrowsInAStep(Recipe):
    def hidden(self, inputs, step):
        if step == 5 and not hasattr(self, "adapter"):
            self.adapter = nn.Linear(WIDTH, WIDTH)
            self.optimizer.add_param_group({"params": list(self.adapter.parameters()), "lr": 1e-3})
        hidden = super().hidden(inputs, step)
        return hidden + self.adapter(hidden) if hasattr(self, "adapter") else hidden


class GrowsBetweenSteps(Recipe):
    def between_steps(self, step):
        if step == 2:
            self.body.append(layer := nn.Linear(WIDTH, WIDTH))
            self.optimizer.add_param_group({"params": list(layer.parameters()), "lr": 1e-3})
        super().between_steps(step)


class RegistersABufferLate(Recipe):
    def hidden(self, inputs, step):
        hidden = super().hidden(inputs, step)
        if step >= 5 and not hasattr(self, "centre"):
            self.register_buffer("centre", hidden.detach().mean((0, 1)))
        return hidden - self.centre if step >= 5 else hidden


class FreezesInAStep(Recipe):
    def hidden(self, inputs, step):
        self.embed.requires_grad_(not 3 <= step < 7)
        return super().hidden(inputs, step)


class HooksAGradientLate(Recipe):
    def between_steps(self, step):
        if step == 3:
            self.head.weight.register_hook(lambda gradient: gradient / 2)
        super().between_steps(step)


class NormalisesAWeightLate(Recipe):
    def between_steps(self, step):
        if step == 5:
            nn.utils.parametrize.register_parametrization(self.body[0], "weight", nn.Tanh())
        super().between_steps(step)


# Edits.


class ShrinksNowAndThen(Recipe):
    def hidden(self, inputs, step):
        if step % 3 == 2:
            self.embed.weight.data.mul_(0.9)
        return super().hidden(inputs, step)


class KeepsRunningStatistics(Recipe):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def hidden(self, inputs, step):
        return self.norm(super().hidden(inputs, step).mT).mT


# Guards of its own.


class DropsABatchForMemory(Recipe):
    def __init__(self):
        super().__init__()
        self.is_short = once()

    def loss(self, inputs, targets, step):
        try:
            if step == 5 and self.is_short():
                raise torch.OutOfMemoryError
            return super().loss(inputs, targets, step)
        except torch.OutOfMemoryError:
            return self.no_loss()


class DropsNaN(Recipe):
    def loss(self, inputs, targets, step):
        loss = super().loss(inputs, targets, step)
        return loss if loss is not None and loss.isfinite() else self.no_loss()


class RaisesOnNaN(Recipe):
    def hidden(self, inputs, step):
        if not (hidden := super().hidden(inputs, step)).isfinite().all():
            raise FloatingPointError("the hidden state is not finite")
        return hidden


def _scaled(loss, factor):
    return None if loss is None else loss * factor


HABITS = [kind for kind in list(globals().values()) if isinstance(kind, type) and Recipe in kind.__mro__[1:]]
