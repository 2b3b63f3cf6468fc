"""What a second run says about an update that looked wrong. It needs no bits to repeat, so noise does not matter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_llmft.detection.jumps import find_jump
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.measure.stats import Series
from lightning_llmft.records import Alarm
from lightning_llmft.recovery.snapshots import Snapshot, Snapshots
from lightning_llmft.recovery.step_log import Step
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.trace import Trace

if TYPE_CHECKING:
    from lightning_llmft.recovery.rollback import Outcome

# A fault that comes and goes may strike one second run in the same place.
_RUNS_BEFORE_EXCUSE = 2


class Proof(NamedTuple):
    """The place of a wrong update among the steps, and the ranks that made it."""

    at: int
    ranks: list[int]


@dataclass(eq=False)
class UpdateReview:
    """Each method is a collective, and gives the same answer on every rank."""

    _loop: Loop
    _sink: Sink
    _check: UpdateCheck
    _tolerance: ReplayTolerance

    def __post_init__(self) -> None:
        # By step, the tensors that failed their check the first time, and so may do that again on a healthy device.
        self._failed: dict[int, list[str]] = {}

    def follow_up(
        self, alarm: Alarm, snapshots: Snapshots, examine: Callable[[Snapshot], "Outcome"]
    ) -> "Outcome | None":
        """``examine`` runs the steps since a snapshot again, and reports a fault that this proves."""
        outcome, start = None, _start_for(alarm.step, snapshots)
        self._sink.alarm(alarm, show=start is None)
        for _ in range(_RUNS_BEFORE_EXCUSE):
            if (start := _start_for(alarm.step, snapshots)) is None:
                return outcome
            if (outcome := examine(start)).wrong_since is not None or outcome.start is None:
                return outcome
        failure = self._check.failure
        self._check.forget()
        names = self._loop.collectives.union(failure.result.wrong if failure else [])
        self._check.excuse(names, "each time that the step ran again: the cause is the recipe, not the hardware")
        return outcome

    def proof_in(self, steps: list[Step], trace: Trace) -> Proof | None:
        """Whether the last update failed its check, or made a jump, and did not do so in ``trace``."""
        is_proven = bool(steps) and len(trace.results) == len(steps) and self._is_healed(steps, trace)
        if not self._loop.collectives.any(is_proven):
            return None
        return Proof(len(steps) - 1, np.flatnonzero(self._loop.collectives.gather(is_proven)).tolist())

    def _is_healed(self, steps: list[Step], trace: Trace) -> bool:
        if (failure := self._check.failure) and failure.step == steps[-1].number:
            again = trace.updates[-1].result()
            is_comparable = again.is_whole and again.was_thorough >= failure.result.was_thorough
            return is_comparable and not set(failure.result.wrong).issubset(again.wrong + again.edited)
        # Where steps repeat bit for bit, their checksums say more.
        return self._tolerance.is_present and self._jumped_once(steps, trace)

    def _jumped_once(self, steps: list[Step], trace: Trace) -> bool:
        """Whether the record is a jump both from the step before it and from what the second run gave."""
        last, earlier = steps[-1], steps[-2].checksums if len(steps) > 1 else trace.start
        if not (last.stats and last.checksums and earlier):
            return False
        before, again = earlier.sizes.result(), trace.results[-1][1].sizes.result()
        larger = {
            key: Series(series.names, np.maximum(series.values, before[key].aligned(series.names)))
            for key, series in again.items()
        }
        rates = (float(group["lr"]) for group in self._loop.state.parameter_groups() if group.get("lr") is not None)
        recorded = last.checksums.sizes.result()
        return find_jump(last.number, larger, recorded, last.stats.applied, max(rates, default=1.0)) is not None

    def is_faulty(self, steps: list[Step], trace: Trace) -> bool:
        """Whether an update that passed its check the first time fails it in ``trace``."""
        if failure := self._check.failure:
            self._failed[failure.step] = failure.result.wrong
        is_faulty = False
        for step, pending in zip(steps, trace.updates, strict=False):
            again = pending.result()
            is_faulty |= not set(again.wrong).issubset(self._failed.get(step.number, []) + again.untried)
        return self._loop.collectives.any(is_faulty)


def _start_for(step: int, snapshots: Snapshots) -> Snapshot | None:
    """With a healthy step before ``step`` if possible: a stuck fault spoils that too, and the recipe does not."""
    usable = [snapshot for snapshot in snapshots.kept if snapshot.step <= step]
    return max(usable, key=lambda snapshot: (snapshot.step < step, snapshot.step), default=None)
