"""Which rank a fault struck. Naming none is better than naming a healthy one."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lightning_llmft.engine.ports import Loop
from lightning_llmft.measure.stats import StepStats

# A value that is off by this factor was struck, or comes straight from one that was.
_GROSS = 2.0


class _Difference(NamedTuple):
    """What differs on one rank between two attempts, from cause to effect."""

    own_work: bool
    first_gross: float
    reduced: bool
    state: bool


class FaultAttribution:
    """Keeps the first evidence since the last verdict, since later evidence shows a fault that has spread."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._collectives = loop, loop.collectives
        self._damaged: dict[str, list[int]] = {}
        self._differing: list[int] = []

    def note_damage(self, ranks_by_name: dict[str, list[int]]) -> None:
        self._damaged = ranks_by_name | self._damaged

    def share_damage(self, names: list[str]) -> list[str]:
        """The tensors that any rank found damaged."""
        found = by_name(self._collectives.gather(names)) if self._collectives.any(names) else {}
        self.note_damage(found)
        return list(found)

    def note_ranks(self, ranks: list[int]) -> None:
        self._differing = self._differing or ranks

    def compare(
        self, one: StepStats, other: StepStats, tolerance: float, *, gradients_differ: bool = False, state: bool = False
    ) -> None:
        """Two attempts at the same step. The flags say whether this rank's checksums differed between them."""
        if self._collectives.is_alone:
            return
        own_work, gross = own_work_differs(one, other, tolerance), np.flatnonzero(_ratios(one, other) > _GROSS)
        reduced = gradients_differ or not (tolerance or _same(one.applied.values, other.applied.values))
        found = self._collectives.gather(_Difference(own_work, gross[0] if len(gross) else math.inf, reduced, state))
        if len(ranks := [rank for rank, one in enumerate(found) if one.own_work]) > 1:
            # Tensor-parallel ranks pass a fault on within the pass, so only who saw it first stands out.
            first = min(one.first_gross for one in found)
            ranks = [rank for rank in ranks if found[rank].first_gross == first]
        elif not ranks and any(one.reduced for one in found):
            # A shard's gradient holds every rank's terms, so its owner may be healthy.
            shared = self._loop.parallelism.reduces_gradients and not self._loop.parallelism.has_whole_replicas
            ranks = [] if shared else [rank for rank, one in enumerate(found) if one.reduced]
        elif not ranks:
            ranks = [rank for rank, one in enumerate(found) if one.state]
        self.note_ranks(ranks if len(ranks) == 1 else [])

    def peek(self, innocent: Iterable[str] = ()) -> list[int]:
        """The ranks at fault, leaving out damage to the tensors ``innocent``."""
        excused = set(innocent)
        damaged = {rank for name, ranks in self._damaged.items() if name not in excused for rank in ranks}
        return [0] if self._collectives.is_alone else sorted(damaged) or self._differing

    def clear(self) -> None:
        self._damaged, self._differing = {}, []


def by_name(names_by_rank: list[list[str]]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for rank, names in enumerate(names_by_rank):
        for name in names:
            found.setdefault(name, []).append(rank)
    return found


def own_work_differs(one: StepStats, other: StepStats, tolerance: float) -> bool:
    return bool((_ratios(one, other) > 1 + tolerance).any()) or (not tolerance and _small_difference(one, other))


def is_inflated(one: StepStats, other: StepStats, factor: float) -> bool:
    mine, theirs = _pairs(one, other).T
    return bool((mine / factor > theirs).any())


def _in_order(stats: StepStats) -> dict[tuple[str, str], float]:
    """What a rank computed itself, in the order of the pass."""
    sizes = stats.sizes
    values = {("output_max", name): value for name, value in sizes["output_max"].by_name().items()}
    values |= {("loss", str(index)): abs(loss) for index, loss in enumerate(stats.losses)}
    norms, peaks = sizes["grad_norm"].by_name(), sizes["grad_max"].by_name()
    # Some gradients, such as a key projection's bias, are nothing but round-off.
    floor = 1e-3 * float(np.nan_to_num(np.median(sizes["grad_norm"].values))) if norms else 0.0
    for name in stats.arrivals or reversed(list(norms)):
        values |= {("grad_norm", name): norms[name] + floor, ("grad_max", name): peaks[name] + floor}
    return values


def _pairs(one: StepStats, other: StepStats) -> np.ndarray:
    mine, theirs = _in_order(one), _in_order(other)
    pairs = np.array([(mine.get(key, 0.0), theirs.get(key, 0.0)) for key in mine | theirs]).reshape(-1, 2)
    return np.nan_to_num(pairs, nan=math.inf, posinf=math.inf)


def _ratios(one: StepStats, other: StepStats) -> np.ndarray:
    pairs = _pairs(one, other)
    with np.errstate(all="ignore"):
        return np.where(pairs[:, 0] == pairs[:, 1], 1.0, pairs.max(axis=1) / pairs.min(axis=1))


def _small_difference(one: StepStats, other: StepStats) -> bool:
    sums_differ = one.own_sums is not None and other.own_sums is not None and one.own_sums != other.own_sums
    return sums_differ or not _same(one.slopes.values, other.slopes.values)


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=True)
