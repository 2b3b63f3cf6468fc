"""Rows that count faults: how many were repaired, or blamed on the device."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.bad_device.ledger import count_repairs, harmful_steps
from benchmarks.bad_device.results import Line, Results, Sizes, share_line
from benchmarks.bad_device.training import Recipe, Training, protection
from lightning_llmft import Fault, FaultInjector

# The first steps are checked more closely than later ones, which would flatter the result.
FIRST_FAULT = 12


def spaced_faults(count: int, every: int = 2, **fields: Any) -> tuple[list[Fault], int]:
    """The faults, and the steps of their run."""
    steps = FIRST_FAULT + every * count
    return [Fault(step=step, site="operator", **fields) for step in range(FIRST_FAULT, steps, every)], steps


def _repaired(
    recipe: Recipe, count: int, fields: dict[str, Any], options: dict[str, Any], seed: int = 0
) -> tuple[Any, ...]:
    faults, steps = spaced_faults(count, **fields)
    repairs = count_repairs(recipe, faults, protection(**options), steps, seed)
    return repairs.repaired, len(repairs.harmful), repairs.stop, repairs.crashes


def defaults(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Defaults, a fault in every third step, on --trials devices: much depends on when the first fault is found."""
    runs = [results.of(_repaired, recipe, sizes.scaled(99), {"every": 3}, {}, seed) for seed in range(sizes.trials)]
    repaired, totals, stops, _ = zip(*runs, strict=True)
    done = f"repaired ({', '.join(f'{one}/{total}' for one, total in zip(repaired, totals, strict=True))})"
    stop = next(filter(None, stops), None)
    yield share_line("Defaults, a fault in every third step", sum(repaired), sum(totals), done, 0.95, stop)


def recompute(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Forward faults under activation checkpointing, with probation off."""
    # The head and the loss are not recomputed, and in a shallower model they would be much of the pass.
    recipe = replace(recipe, checkpointing=True, layers=max(recipe.layers, 4))
    settings = sizes.scaled(60), {"direction": "forward"}, {"probation": 0}
    repaired, total, stop, crashes = results.of(_repaired, recipe, *settings)
    done = "repaired" + f"; {crashes} raised CheckpointError" * bool(crashes)
    yield share_line(
        f"Checkpointing, {recipe.layers} layers, forward faults, no probation", repaired, total, done, 0.9, stop
    )


def blamed(recipe: Recipe, count: int, options: dict[str, Any]) -> tuple[Any, ...]:
    """Harmful faults that were blamed, all harmful ones, steps blamed without a fault, and the stop."""
    faults, steps = spaced_faults(count)
    harmful = harmful_steps(recipe, faults, steps)
    with Training(recipe, [FaultInjector(faults), *protection(**options)]) as training:
        found = {incident.step for incident in training.run(steps).blames}
    return len(found & harmful), len(harmful), len(found - {fault.step for fault in faults}), training.stop


def noisy(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """The strongest setting, in bf16 under noise."""
    recipe = replace(recipe, precision="bf16-mixed", noise="all passes")
    found, total, wrongly, stop = results.of(blamed, recipe, sizes.scaled(50), {"budget": math.inf, "audit_every": 1})
    yield share_line("Strongest setting, bf16, noise", found, total, "blamed", 0.98, stop)
    yield Line("Its steps without a fault", f"{wrongly} blamed", "0", not wrongly)


def _repaired_updates(recipe: Recipe, count: int) -> tuple[Any, ...]:
    bits = (22, "exponent")  # the top mantissa bit of fp32
    faults = [Fault(step=FIRST_FAULT + 5 * one, site="update", bits=bits[one % 2]) for one in range(count)]
    # Without probation, which the first repair would start, each fault has to be found by itself.
    repairs = count_repairs(recipe, faults, protection(probation=0), FIRST_FAULT + 5 * count)
    return repairs.repaired, len(repairs.harmful), repairs.stop


def update(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """One wrong element written by AdamW."""
    repaired, total, stop = results.of(_repaired_updates, recipe, sizes.scaled(15))
    yield share_line("One wrong element from AdamW, no probation", repaired, total, "repaired", 14 / 15, stop)
