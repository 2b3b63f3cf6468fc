"""Which steps have every operator checked: a sample within the budget, and all while a device is on probation."""

import math
import random
import time
from collections import deque
from collections.abc import Callable
from statistics import median

from lightning_llmft.detection_bound import DOUBT, FIRING_RATE, JITTER, steps_to_find
from lightning_llmft.engine.events import ProbationOver, Sampled, Unchecked
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.text import listed

# What a check adds to a step, in steps: assumed until it is measured, and the least that timing noise may make of it.
_ASSUMED_COST, _LEAST_COST = 8.0, 0.5
_STEPS_TO_COMPARE = 32
_NEAR_MISSES = 3


class Sampling:
    """The ranks wait for each other, so all check the same steps.

    Attributes:
        cost: This rank's estimate of what a check adds, in steps.
        agreed_cost: The mean over the ranks, as of their last meeting.
        is_checked: Whether the open step is.
        replays: Whether a checked step is also replayed, for the kernels that no check sees.
        probation_until: The first step after the probation.
        near_misses_left: How many more steps are replayed for coming close to an alarm.
        survey: Is called after the first step, and after each sampled one.
    """

    def __init__(self, loop: Loop, sink: Sink, checks: OperatorChecks, budget: float) -> None:
        self._loop, self._sink, self._checks, self._budget = loop, sink, checks, budget
        self.cost = self.agreed_cost = _ASSUMED_COST
        self.probation_until = self.near_misses_left = self._step = 0
        self._is_open = self.is_checked = self.replays = False
        self.survey: Callable[[], None] = lambda: None
        self._began: float | None = None
        self._last_check: int | None = None
        self._patience = 1.0
        self._passes: deque[float] = deque(maxlen=_STEPS_TO_COMPARE)
        self._steps: deque[float] = deque(maxlen=_STEPS_TO_COMPARE)
        self._unpriced: float | None = None
        self._costs: deque[float] = deque(maxlen=3)
        self._told_interval = self._told_too_large = self._told_unseen = 0

    @property
    def is_on_probation(self) -> bool:
        return self._loop.step < self.probation_until

    @property
    def interval(self) -> int:
        return max(1, math.ceil(self.agreed_cost / self._budget))

    @property
    def bound(self) -> int | None:
        """Steps within which a bad device is found."""
        return steps_to_find(self.interval) if self._budget and self._checks.is_possible else None

    def check_next(self) -> None:
        self._last_check = None

    def allow_near_misses(self) -> None:
        """A device that is bad from the start spoils the history, so that its faults stand out less."""
        self.near_misses_left = _NEAR_MISSES if self._budget else 0

    def described(self) -> str:
        if not self._budget:
            return "No operators are sampled, because `budget` is 0."
        if not self._checks.is_possible:
            return (
                "The model is compiled, so its operators are not checked. DualRecovery replays sampled steps instead."
            )
        steps = "every step" if self.interval == 1 else f"1 of every {self.interval:,} steps"
        return (
            f"Every operator runs twice in {steps}, so a device that errs in {FIRING_RATE:.0%} "
            f"of steps is found within {self.bound:,} steps ({1 - DOUBT:.0%} confidence)."
        )

    def begin_micro_batch(self) -> None:
        if self._is_open:
            return
        now, step = time.perf_counter(), self._loop.step
        if self._began is not None and (self._step == self._last_check or not (self._steps or self.is_checked)):
            self.survey()
        if self._began is not None and not self.is_checked:
            self._steps.append(now - self._began)
        self._is_open, self._began = True, now
        # With several optimizers, a step advances the counter by more than 1.
        previous, self._step = self._step, step
        if previous < self.probation_until <= step and self.probation_until:
            self._sink.event(ProbationOver(message=f"step {step}: the probation is over."))
        self._checks.is_on = self.is_checked = step < self.probation_until or self._is_due(step)

    def _is_due(self, step: int) -> bool:
        if not self._budget:
            return False
        if self._last_check is not None and step - self._last_check < int(self._patience * self.interval):
            return False
        # The first step is checked before the budget has paid for it.
        debt = self._last_check is None and self.interval > 1
        self._last_check, self._patience = step, 1 + debt + JITTER * random.Random(step).random()
        return True

    def end_passes(self) -> None:
        """The step's passes are over, and the device has finished them."""
        if not self._is_open or self._began is None:
            return
        self._is_open, seconds = False, time.perf_counter() - self._began
        if not self.is_checked:
            self._passes.append(seconds)
        elif not self.is_on_probation:
            self._unpriced = seconds
        if self._unpriced is not None and len(self._steps) >= _STEPS_TO_COMPARE:
            passes, step = median(self._passes), median(self._steps)
            # The update is applied to copies too, which takes at most twice the rest of the step.
            cost, self._unpriced = (self._unpriced - passes + 2 * max(step - passes, 0)) / step, None
            # The first step also warms up every kernel.
            self._costs.append(max(cost if self._costs else min(cost, _ASSUMED_COST), _LEAST_COST))
            self.cost = median(self._costs) + self.replays
        if self.is_checked:
            self._tell_gaps()

    def _tell_gaps(self) -> None:
        too_large, unseen, step = sorted(self._checks.too_large), sorted(self._checks.unseen), self._loop.step
        if len(too_large) > self._told_too_large:
            message = f"step {step}: there was no memory to check some calls of {listed(too_large)}."
            self._sink.event(Unchecked(too_large, message=message))
        if len(unseen) > self._told_unseen:
            message = (
                f"step {step}: the operator checks may not see the kernels of {listed(unseen)}. DualRecovery replays "
                "sampled steps for those."
            )
            self._sink.event(Unchecked(unseen, message=message))
        self._told_too_large, self._told_unseen = len(too_large), len(unseen)

    def agree(self, cost: float) -> None:
        if cost == self.agreed_cost or not self._budget:
            return
        self.agreed_cost = cost
        if (bound := self.bound) and not self._told_interval / 1.25 <= self.interval <= self._told_interval * 1.25:
            message = f"step {self._loop.step}: a check costs as much as {cost:.1f} steps. {self.described()}"
            self._sink.event(Sampled(self.interval, bound, message=None if self._told_interval else message))
            self._told_interval = self.interval

    def start_probation(self, steps: int) -> None:
        """Or prolongs it."""
        self.probation_until, self._checks.is_on = self._loop.step + 1 + steps, True
