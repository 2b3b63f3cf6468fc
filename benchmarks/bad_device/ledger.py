"""Which steps of a run are wrong, each judged on its own.

Comparing with a clean run would let the first unrepaired fault spoil every later step. So each step is compared with
what healthy hardware makes of the state that this very step began with. A rollback or a look-back may run a step
several times. The execution that counts is the one from which the run's final state descends.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from benchmarks.bad_device.training import Recipe, Training
from lightning_llmft import Fault, FaultInjector


def digest(tensors: Iterable[Tensor]) -> int:
    return xxhash.xxh3_64_intdigest(torch.cat([one.detach().flatten().float() for one in tensors]).numpy())


@dataclass
class Update:
    """Digests of the state before and after it, and of its gradient. ``start`` is the former, if it needs judging."""

    before: int
    gradient: int
    after: int = 0
    start: list[Tensor] | None = field(default=None, compare=False)


class Ledger:
    """Records every update of ``training``, also those that run again. Make it before the first step."""

    def __init__(self, training: Training) -> None:
        self.updates: dict[int, list[Update]] = defaultdict(list)
        self._training = training
        self._logged = 0
        self._open: Update | None = None
        training.optimizer.register_step_pre_hook(self._before)

    def _before(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._open is None:  # only now does it come after the injector's hook
            optimizer.register_step_post_hook(self._after)
        state = self._training.state()
        gradient = digest(weight.grad for weight in self._training.weights if weight.grad is not None)
        self._open = Update(digest(state), gradient, start=[one.clone() for one in state])

    def _after(self, *_: Any) -> None:
        training, update = self._training, self._open
        step, logged = training.guard.step if training.guard else training.steps - 1, training.log_size()
        update.after = digest(training.state())
        if step == training.steps - 1:
            # Every flip is logged, so a step that logged nothing ran on healthy hardware.
            update.start, self._logged = update.start if logged > self._logged else None, logged
        if update not in self.updates[step]:
            self.updates[step].append(update)

    def wrong_steps(self, recipe: Recipe) -> set[int]:
        """Those with a wrong gradient or update, and those before which the stored state was changed for good."""
        wrong, wanted = set(self._training.crashes), digest(self._training.state())
        with Training(recipe) as healthy:
            its_ledger = Ledger(healthy)
            for step in sorted(self.updates, reverse=True):
                ancestors = [update for update in self.updates[step] if update.after == wanted]
                if not ancestors:
                    wrong.add(step + 1)
                kept = (ancestors or self.updates[step])[-1]
                if kept.start is not None:
                    _load(healthy, kept.start, step)
                    healthy.step()
                    if its_ledger.updates[step][-1] != kept:
                        wrong.add(step)
                wanted = kept.before
        return wrong


def _load(training: Training, state: list[Tensor], step: int) -> None:
    if len(state) == len(training.weights):
        training.optimizer.state.clear()
    elif not training.optimizer.state:
        training.run(1)
    for own, given in zip(training.state(), state, strict=True):
        own.copy_(given)
    training.steps = step


def harmful_steps(recipe: Recipe, faults: Sequence[Fault], steps: int, seed: int = 0) -> set[int]:
    """Where a fault changes the gradient or the state at all. An unprotected run is put right after each."""
    recipe, harmful, due = replace(recipe, noise=None), set(), {fault.step for fault in faults}
    with Training(recipe) as clean, Training(recipe, [FaultInjector(faults, seed=seed)]) as struck:
        ledgers = Ledger(clean), Ledger(struck)
        for step in range(steps):
            if step not in due:
                struck.step()
                ledgers[1].updates.clear()
                continue
            _load(clean, struck.state(), step)
            clean.step()
            struck.step()
            if ledgers[0].updates.pop(step)[-1] != ledgers[1].updates.pop(step)[-1]:
                harmful.add(step)
                _load(struck, clean.state(), step + 1)
    return harmful | struck.crashes


class Repairs(NamedTuple):
    """Steps with a fault that mattered, and those of them that the run did not put right."""

    harmful: set[int]
    left: set[int]
    stop: str | None
    crashes: int

    @property
    def repaired(self) -> int:
        return len(self.harmful - self.left)


def count_repairs(
    recipe: Recipe, faults: Sequence[Fault], callbacks: Sequence[Any], steps: int, seed: int = 0
) -> Repairs:
    """Faults after a stop count as left."""
    harmful = harmful_steps(recipe, faults, steps, seed)
    with Training(recipe, [FaultInjector(faults, seed=seed), *callbacks]) as training:
        ledger = Ledger(training)
        training.run(steps).verify()
    left = ledger.wrong_steps(recipe) | {step for step in harmful if step not in ledger.updates}
    return Repairs(harmful | left, left, training.stop, len(training.crashes))
