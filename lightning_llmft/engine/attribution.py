"""Which rank a fault struck, and which of its devices. Naming none is better than naming a healthy one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from lightning_llmft.engine.evidence import EvidenceKeeper
from lightning_llmft.engine.ports import Loop
from lightning_llmft.measure.operator_checks import WrongResult
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.collectives import Place
from lightning_llmft.pytorch.devices import name_of
from lightning_llmft.pytorch.offloading import computing_devices
from lightning_llmft.records import Mismatch

# A value that is off by this factor was struck, or comes straight from one that was.
_GROSS = 2.0
# Between the devices of a place, where the evidence does not say which of them erred.
_OR = "|"


class _Difference(NamedTuple):
    """What differs on one rank between two attempts, from cause to effect."""

    own_work: bool
    first_gross: float
    reduced: bool
    state: bool


class FaultAttribution:
    """Keeps the first evidence since the last verdict, since later evidence shows a fault that has spread.

    Attributes:
        wrongly_updated, mismatches: What this rank brought to the last meeting.
        files: Keeps the evidence of proven faults, if that is wanted.
    """

    def __init__(self, loop: Loop, files: EvidenceKeeper | None = None) -> None:
        self._loop, self._collectives, self.files = loop, loop.collectives, files
        self._damaged: dict[str, list[int]] = {}
        self._differing: list[int] = []
        self.wrongly_updated: Sequence[str] = ()
        self.mismatches: Sequence[Mismatch] = ()
        self._operators: set[torch.device] = set()

    def note_operators(self, results: Sequence[WrongResult]) -> None:
        self._operators = {result.device for result in results}
        if self.files:
            self.files.choose(results)

    @contextmanager
    def repairing(self, names: Sequence[str] = ()) -> Iterator[None]:
        """Around a repair of the state and its verdict, so that the evidence can show what was wrong.

        ``names`` are damaged on this rank, beside what the last meeting found.
        """
        if not self.files:
            yield
            return
        own = (name for name, ranks in self._damaged.items() if self._collectives.rank in ranks)
        self.files.hold_damaged([*names, *own, *self.wrongly_updated])
        try:
            yield
        finally:
            self.files.release()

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

    def places(self, innocent: Iterable[str] = (), *, of_operators: bool = False) -> list[Place]:
        """For each rank, where the fault was if it was that rank's. A collective."""
        collectives = self._collectives
        computing = computing_devices(self._loop.state.model, collectives.device)
        devices = (self._operators if of_operators else self._shown_to_err(computing, set(innocent))) or computing
        host, own = collectives.places()[collectives.rank]
        names = sorted(own if device == collectives.device else name_of(device) for device in devices)
        return collectives.gather(Place(host, _OR.join(names)))

    def _shown_to_err(self, computing: set[torch.device], innocent: set[str]) -> set[torch.device]:
        rank = self._collectives.rank
        if damaged := [name for name, ranks in self._damaged.items() if rank in ranks and name not in innocent]:
            return self._devices_of(damaged)
        if updated := self._devices_of(self.wrongly_updated):
            return updated & computing or updated  # step counters lie on the host
        # Later products may be wrong because the first was. An offloaded weight is multiplied elsewhere.
        layers, slots = [one.layer for one in self.mismatches[:1]], self._loop.state.latest_index.slots
        return self._devices_of([name for name in slots if name.rpartition(".")[0] in layers]) & computing

    def _devices_of(self, names: Sequence[str]) -> set[torch.device]:
        """Empty unless all are known."""
        index = self._loop.state.latest_index
        if not index.slots.keys() >= set(names):
            return set()
        slots = (index.slots[name] for name in names)
        # A paged tensor claims to be on the CPU.
        homes = (index.slots.get(one.owner or "", one) if getattr(one.tensor, "is_paged", 0) else one for one in slots)
        return {slot.tensor.device for slot in homes}

    def clear(self) -> None:
        self._damaged, self._differing, self._operators = {}, [], set()
        self.wrongly_updated, self.mismatches = (), ()


def is_one_device(place: Place) -> bool:
    return _OR not in place.device


def described(place: Place, rank: int) -> str:
    which = "device" if is_one_device(place) else "one of the devices"
    return f"host {place.host}, rank {rank}, {which} {place.device.replace(_OR, ', ')}"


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
