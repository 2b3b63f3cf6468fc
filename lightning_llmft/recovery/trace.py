"""Comparing two runs through the same past steps."""

import math
from dataclasses import dataclass, field

import numpy as np

from lightning_llmft.engine.updates import UpdateResult
from lightning_llmft.engine.verifier import StateChecksums, differing
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.stats import Sizes, StepStats
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.recovery.step_log import Step

# A little below what raises an alarm: a share of the loss, a factor on any statistic, and one on a state tensor.
_WORSE_LOSS, _WORSE_OVERALL, _WORSE_TENSOR = 0.2, 4.0, 16.0


@dataclass
class Trace:
    """What a run through past steps gave. It ends early at a step that damages the state or turns non-finite.

    Each comparison is a collective, and gives the same answer on every rank.
    """

    collectives: Collectives
    results: list[tuple[StepStats, StateChecksums]] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    turned_non_finite: bool = False
    start: StateChecksums | None = None
    updates: list[Pending[UpdateResult]] = field(default_factory=list)

    @classmethod
    def recorded(cls, collectives: Collectives, steps: list[Step]) -> "Trace":
        return cls(collectives, [(step.stats, step.checksums) for step in steps if step.stats and step.checksums])

    def differs_here(self, other: "Trace", index: int) -> bool:
        """On this rank alone."""
        return bool(differing(self.results[index][1].sums.result(), other.results[index][1].sums.result()))

    def first_difference(self, other: "Trace") -> int | None:
        indices = range(min(len(self.results), len(other.results)))
        return self.collectives.least(next((index for index in indices if self.differs_here(other, index)), None))

    def first_excess(self, other: "Trace", factor: float) -> int | None:
        indices = range(min(len(self.results), len(other.results)))
        return self.collectives.least(
            next((i for i in indices if self._excess(other, i, by_tensor=False) > factor), None)
        )

    def excess_over(self, other: "Trace", index: int) -> float:
        """By what factor this trace's magnitudes exceed the other's at one step. Faults that matter inflate."""
        return max(self.collectives.gather(self._excess(other, index, by_tensor=True)))

    def is_worse_than(self, other: "Trace") -> bool:
        """Whether this trace shows damage that the other does not, as opposed to merely other bits."""
        return self.collectives.any(any(self._is_worse_at(other, index) for index in range(len(self.results))))

    def _is_worse_at(self, other: "Trace", index: int) -> bool:
        mine, theirs = self.results[index], other.results[index]
        loss, other_loss = mine[0].loss or 0.0, theirs[0].loss or 0.0
        return (
            loss - other_loss > _WORSE_LOSS * abs(other_loss)
            or self._excess(other, index, by_tensor=False) > _WORSE_OVERALL
            or _excess(mine[1].sizes.result(), theirs[1].sizes.result(), by_tensor=True) > _WORSE_TENSOR
        )

    def _excess(self, other: "Trace", index: int, *, by_tensor: bool) -> float:
        mine, theirs = (_sizes(*trace.results[index]) for trace in (self, other))
        return _excess(mine, theirs, by_tensor=by_tensor)


def _excess(mine: Sizes, theirs: Sizes, *, by_tensor: bool) -> float:
    factors = [1.0]
    for statistic, series in mine.items():
        own, others = (np.nan_to_num(s.values, nan=math.inf, posinf=math.inf) for s in (series, theirs[statistic]))
        if not by_tensor or series.names != theirs[statistic].names:
            own, others = own.max(initial=0, keepdims=True), others.max(initial=0, keepdims=True)
        larger = (own > others) & (others > 0)
        factors.append((own[larger] / others[larger]).max(initial=1))
    return float(max(factors))


def _sizes(stats: StepStats, checksums: StateChecksums) -> Sizes:
    return stats.sizes | checksums.sizes.result()
