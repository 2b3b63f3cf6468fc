"""Rows for comparison: sdcguard on the same faults, and TrainSDC's protocol."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest import mock

from benchmarks.bad_device.healthy import false_blames
from benchmarks.bad_device.ledger import harmful_steps
from benchmarks.bad_device.repairs import FIRST_FAULT, blamed, spaced_faults
from benchmarks.bad_device.results import Line, Results, Sizes
from benchmarks.bad_device.training import Recipe, Training, protection, seconds_in_turns
from lightning_llmft import Fault, FaultInjector
from lightning_llmft.faults import device

_THEIRS = {"sdcguard, every=20": 20, "sdcguard, every=1": 1}
_OURS = {"Ours, defaults": {}, "Ours, budget=inf": {"budget": math.inf}}


class UnderSdcguard(Training):
    """As its README shows."""

    def __init__(self, recipe: Recipe, every: int, callbacks: Any = ()) -> None:
        from sdcguard import SDCGuard

        super().__init__(recipe, callbacks)
        self._checker = SDCGuard(every=every).protect(self.network)

    def step(self) -> None:
        with self._checker.on_step(self.steps):
            super().step()

    @property
    def alerts(self) -> set[int]:
        return {event.step for event in self._checker.log.events}


def _in_their_check() -> bool:
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_linear_check":
        frame = frame.f_back
    return frame is not None


def _alerts(recipe: Recipe, count: int, every: int) -> tuple[int, int]:
    faults, steps = spaced_faults(count)
    harmful, is_ours = harmful_steps(recipe, faults, steps), device._is_spared
    # Its checks are spared as ours are, or they would draw faults away from the model.
    with (
        mock.patch.object(device, "_is_spared", lambda: is_ours() or _in_their_check()),
        UnderSdcguard(recipe, every, [FaultInjector(faults)]) as training,
    ):
        return len(training.run(steps).alerts & harmful), len(harmful)


def _false_alerts(recipe: Recipe, steps: int, every: int) -> int:
    with UnderSdcguard(recipe, every) as training:
        return len(training.run(steps).alerts)


def _step_ratios(recipe: Recipe, steps: int) -> list[float]:
    runs = [Training(recipe), *(UnderSdcguard(recipe, every) for every in _THEIRS.values())]
    runs += [Training(recipe, protection(**options)) for options in _OURS.values()]
    with ExitStack() as exits:
        bare, *others = map(sum, seconds_in_turns([exits.enter_context(run).run(5) for run in runs], steps))
    return [seconds / bare for seconds in others]


def sdcguard(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Found, falsely blamed and cost beside sdcguard, in bf16 and with the same draws of faults."""
    if not find_spec("sdcguard"):
        yield Line("sdcguard", "not run: pip install sdcguard", "installed", False)
        return
    count, steps = sizes.scaled(30), sizes.scaled(40)
    recipe = replace(recipe, precision="bf16-mixed")  # it checks no fp32 products
    noisy = replace(recipe, noise="all passes")
    for label, ratio in zip([*_THEIRS, *_OURS], results.of(_step_ratios, recipe, steps), strict=True):
        if label in _THEIRS:
            found, total = results.of(_alerts, recipe, count, _THEIRS[label])
            wrongly = results.of(_false_alerts, noisy, steps, _THEIRS[label])
        else:
            found, total, *_ = results.of(blamed, recipe, count, _OURS[label])
            wrongly = results.of(false_blames, noisy, steps, _OURS[label])[1]
        result = f"{found} of {total} found; {wrongly} of {steps} noisy steps blamed; {ratio:.2f}× a bare step"
        yield Line(label, result)


def _perplexity(recipe: Recipe, count: int, elements: int, is_protected: bool) -> tuple[float, str | None]:
    steps = FIRST_FAULT + 10 * count
    error = {"site": "operator", "operator": "product", "count": elements, "bits": "any", "bit_count": 4}
    faults = [Fault(step=step, **error) for step in range(FIRST_FAULT, steps, 10)] if elements else []
    with Training(recipe, [FaultInjector(faults), *(protection() if is_protected else [])]) as training:
        training.run(steps).verify()
    return training.perplexity(), training.stop


def trainsdc(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Four random bits in 10 or 100,000 elements, bf16: here in one product of every tenth step, or all it has."""
    run = replace(recipe, precision="bf16-mixed"), sizes.scaled(6)
    clean, _ = results.of(_perplexity, *run, 0, False)
    for elements in (10, 100_000):
        (bare, _), (protected, stop) = (results.of(_perplexity, *run, elements, one) for one in (False, True))
        rises = [f"{one - clean:+.4g}" if math.isfinite(one) else "diverged" for one in (bare, protected)]
        result = f"perplexity {clean:.4g}; unprotected {rises[0]}, defaults {rises[1]}"
        yield Line(f"TrainSDC's protocol, {elements:,} elements", result + f"; stopped: {stop}" * bool(stop))
