"""Rows that wait for a bad device to be named: for the first incident that blames it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.bad_device.ledger import Ledger
from benchmarks.bad_device.results import Line, Results, Sizes
from benchmarks.bad_device.training import Recipe, Training, protection
from lightning_llmft import Fault, FaultInjector

HEALTHY_STEPS = 20
# After the first blame, the run goes on for this long at most, unless the device is excluded earlier.
_STEPS_FOR_EXCLUSION = 20


class Trial(NamedTuple):
    """``named`` counts steps from the one at which the device went bad, that one included."""

    named: int | None
    waited: int
    is_excluded: bool
    faults: int
    left: int
    bound: int | None


def _trial(
    recipe: Recipe, rate: float, start: int, is_mild: bool, options: dict[str, Any], patience: int, seed: int
) -> Trial:
    error = {"shape": "run", "corruption": lambda values, _: values * 1.25} if is_mild else {}
    injector = FaultInjector([Fault(site="operator", rate=rate, step=start, **error)], seed=seed)
    with Training(recipe, [injector, *protection(**options)]) as training:
        ledger = Ledger(training)
        training.run(start)
        while not (training.blames or training.stop) and training.steps < start + patience:
            training.step()
        waited, is_named = training.steps - start, bool(training.blames)
        # Blame before the first fault is false, and must not pass for a quick find.
        is_named = is_named and bool(injector.flips) and training.blames[0].step >= injector.flips[0].step

        def is_excluded() -> bool:
            return any(strike["exclude"] for strike in training.records("strikes"))

        for _ in range(_STEPS_FOR_EXCLUSION * is_named):
            if not is_excluded():
                training.run(1)
        training.verify()
        excluded, bound = is_excluded(), training.stated_bound()
        struck = {event["step"] for event in training.records("events") if event["event"] == "flip"}
    return Trial(waited if is_named else None, waited, excluded, len(struck), len(ledger.wrong_steps(recipe)), bound)


def _trials(results: Results, recipe: Recipe, count: int, *settings: Any) -> list[Trial]:
    return [Trial(*results.of(_trial, recipe, *settings, seed)) for seed in range(count)]


def _summary(trials: list[Trial]) -> str:
    steps = sorted(trial.named or math.inf for trial in trials)
    never = f"over {max(trial.waited for trial in trials):,}"
    middle, late = (steps[math.ceil(share * len(steps)) - 1] for share in (0.5, 0.95))
    middle, late = (never if one == math.inf else f"{one:,}" for one in (middle, late))
    return (
        f"{sum(bool(one.named) for one in trials)} of {len(trials)} named, {sum(one.is_excluded for one in trials)} "
        f"excluded; steps: median {middle}, 95th percentile {late}; {sum(one.left for one in trials)} wrong steps "
        f"left of {sum(one.faults for one in trials)} struck"
    )


def _within_bound(label: str, trials: list[Trial]) -> Line:
    """Missed if so many trials are late that a true 95% would give that less than once in 20 times."""
    bounds = [trial.bound or 0 for trial in trials]
    timely = sum(0 < (trial.named or 0) <= bound for trial, bound in zip(trials, bounds, strict=True))
    undecided = sum(not trial.named and trial.waited < bound for trial, bound in zip(trials, bounds, strict=True))
    count, late = len(trials), len(trials) - timely - undecided
    chance = sum(math.comb(count, more) * 0.05**more * 0.95 ** (count - more) for more in range(late, count + 1))
    result = f"{_summary(trials)}; {timely} within the bound of {min(bounds):,} to {max(bounds):,}"
    result += f", {undecided} out of patience before it" * bool(undecided)
    is_missed = late == count or chance < 0.05
    return Line(label, result, "95% within the bound", False if is_missed else None if undecided else True)


def mild(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Four elements off by 25% in 2% of steps, with the defaults and with --budget."""
    label = "Four elements off by 25% in 2% of steps"
    for name, options in (("defaults", {}), (f"budget={sizes.budget:g}", {"budget": sizes.budget})):
        trials = _trials(results, recipe, sizes.trials, 0.02, HEALTHY_STEPS, True, options, sizes.patience)
        yield _within_bound(f"{label}, {name}", trials)


def always(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """A device that is wrong in every pass from step 0, with audit_every=1."""
    trials = _trials(results, recipe, sizes.trials, 1, 0, False, {"audit_every": 1}, min(sizes.patience, 100))
    is_met = all(trial.named for trial in trials)
    yield Line("Wrong in every pass from step 0, audit_every=1", _summary(trials), "named", is_met)


def named(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Steps until named and faults left at --budget, for firing rates of 0.3 and 0.02."""
    for rate in (0.3, 0.02):
        yield from _at_rate(recipe, sizes, results, rate)


def rare(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """The same for a rate of 0.002. Give it a --patience of 20000 or more."""
    yield from _at_rate(recipe, sizes, results, 0.002)


def _at_rate(recipe: Recipe, sizes: Sizes, results: Results, rate: float) -> Iterator[Line]:
    for start in (HEALTHY_STEPS, 0):
        trials = _trials(results, recipe, sizes.trials, rate, start, False, {"budget": sizes.budget}, sizes.patience)
        yield Line(f"p={rate:g} from step {start}, budget={sizes.budget:g}", _summary(trials))


def bound(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """The stated bound at --budget, for a device that errs in 1% of steps. Give it 20 --trials or more."""
    settings = 0.01, HEALTHY_STEPS, False, {"budget": sizes.budget}, 10 * sizes.patience
    yield _within_bound(f"p=0.01, budget={sizes.budget:g}", _trials(results, recipe, sizes.trials, *settings))
