"""Compares activation checkpointing's second forward pass with the first.

Only the first tensor that differs is judged. All after it is its echo, such as a token routed to another expert.
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.measure.outputs import OutputProbes
from lightning_llmft.measure.passes import RegionPass
from lightning_llmft.measure.row_sums import is_plain_product
from lightning_llmft.measure.scan import Rows
from lightning_llmft.measure.stats import Difference
from lightning_llmft.pytorch import checkpointing
from lightning_llmft.pytorch.graphs import next_node_number, routes_after_scatter
from lightning_llmft.pytorch.products import fp32_precision

# Round-off stays within this many times a type's epsilon, and within the floor, since sums cancel.
_MARGIN, _FLOOR = 8.0, 1e-4
# What the scan's own sums, in single precision, may be off by.
_SUMMING = 1e-5
# Row sums never agree to the bit. Beyond this share of round-off's bound they are worth a replay.
_ROW_SUM_DOUBT = 0.4
# A region that differs at one tensor in this many attempts in a row does so by itself.
_IN_A_ROW = 4
# So does one with this many differences that prove nothing, at one tensor, within the window of attempts.
_DOUBTS, _WINDOW = 3, 100


class _Grade(IntEnum):
    ROUND_OFF = 1
    EXPLAINED = 2  # beyond round-off, but the recipe may have caused it
    BEYOND = 3


class _Place(NamedTuple):
    """A tensor of a region: the output of ``layer``, or one that no layer returned."""

    number: int
    layer: str | None


class Notice(NamedTuple):
    """Regions that are no longer compared, or with ``is_noise`` only beyond round-off."""

    regions: list[str]
    is_noise: bool


@dataclass(eq=False)
class _Region:
    """Or one product, whose row sums are checked.

    Attributes:
        is_trusted: Whether it has repeated itself once. Until then a difference says nothing about the device.
        routes_noise: Whether a router reads a scatter-add's result. None until its graph has been seen.
    """

    name: str
    is_product: bool = False
    is_trusted: bool = False
    is_compared: bool = True
    routes_noise: bool | None = None
    in_a_row: dict[_Place | None, int] = field(default_factory=dict)
    doubts: dict[_Place, list[int]] = field(default_factory=dict)
    noisy: set[_Place] = field(default_factory=set)


class _First(RegionPass):
    """Attributes:
    draws: Whether it drew random numbers that the second pass does not get again.
    """

    region: _Region | None = None
    device: torch.device
    draws = False


class Recomputation:
    """``stateful`` names the tensors that the recipe changes within a pass, and may grow.

    Attributes:
        can_run_again: Whether an attempt with a ``CheckpointError`` will be replaced, so that it need not be raised.
        errors: Those that were not raised since ``clear``, by region.
    """

    def __init__(self, outputs: OutputProbes, stateful: Collection[str]) -> None:
        self._outputs, self._stateful = outputs, stateful
        self._regions: dict[tuple[str, ...], _Region] = {}
        self._pairs: list[tuple[_First, RegionPass]] = []
        self._attempts = 0
        self.can_run_again = False
        self.errors: dict[str, str] = {}
        self._notices: list[Notice] = []
        self._remove: Callable[[], None] | None = None

    def attach(self) -> None:
        self._remove = self._remove or checkpointing.install()
        checkpointing.watchers.append(self)

    def detach(self) -> None:
        checkpointing.watchers.remove(self)

    def clear(self) -> None:
        self._pairs, self.errors = [], {}

    def close(self) -> None:
        if self._remove:
            self._remove()
            self._remove = None

    # The passes.

    @torch.compiler.disable
    def begin_first(self, call: checkpointing.Call) -> RegionPass:
        generators = _generator_states(call)
        on_end = functools.partial(self._end_first, call, generators, next_node_number())
        return _First(self._outputs, self._outputs.running, on_end, stops_early=call.stops_early)

    def _end_first(
        self, call: checkpointing.Call, generators: list[object], since: int, first: Any, tensors: list[Tensor]
    ) -> None:
        key = (first.names[0], first.names[-1]) if first.names else (_function_name(call.function),)
        if (region := self._regions.get(key)) is None:
            region = self._regions[key] = _Region(_region_name(key[0], key[-1]))
        first.region, first.device = region, tensors[-1].device if tensors else torch.device("cpu")
        first.draws = generators != _generator_states(call)
        if torch.amp.is_autocast_available(kind := first.device.type) and torch.is_autocast_enabled(kind):
            first.dtypes.add(torch.get_autocast_dtype(kind))
        if call.stops_early and first.saves:
            for layer in first.tail:
                if layer.is_last_product is None:
                    layer.is_last_product = is_plain_product(layer.module)
                    self._outputs.probe_base_of(layer)
        if region.routes_noise is None and first.saves:
            region.routes_noise = routes_after_scatter(tensors, since)

    @torch.compiler.disable
    def begin_second(self, first: _First) -> RegionPass:
        on_end = functools.partial(self._end_second, first, next_node_number())
        return RegionPass(self._outputs, self._outputs.running, on_end, first=first)

    def _end_second(self, first: _First, since: int, second: RegionPass, tensors: list[Tensor]) -> None:
        if first.region is None:  # the first pass is still running, and has asked for a gradient
            return
        if first.region.routes_noise is None:
            first.region.routes_noise = routes_after_scatter(tensors, since)
        self._pairs.append((first, second))

    def forgives(self, first: _First, error: str) -> bool:
        if self.can_run_again and first.region:
            self.errors[first.region.name] = error
            return True
        return False

    # The comparison.

    def read(self) -> tuple[Difference, ...]:
        """Of all passes since ``clear``, which count as one attempt."""
        voided = tuple(Difference(region, None, False, False, error) for region, error in self.errors.items())
        if not self._pairs:
            return voided
        found: dict[_Region, dict[_Place, _Grade]] = defaultdict(dict)
        compared = [(first, self._compare(first, first.rows(), second)) for first, second in self._pairs]
        # A region within one that differs may get other inputs for its second pass.
        differing = {first for first, outcome in compared if outcome}
        for first, own in compared:
            assert first.region is not None
            is_judged = first.region.is_compared and first.outer not in differing
            for region, outcome in [(first.region, own)] * is_judged + self._check_products(first, first.rows()):
                places = found[region]
                if outcome:
                    places[outcome[0]] = max(outcome[1], places.get(outcome[0], outcome[1]))
        self._pairs, self._attempts = [], self._attempts + 1
        return *(one for region, places in found.items() for one in self._judge(region, places)), *voided

    def _compare(self, first: _First, rows: Rows, second: RegionPass) -> tuple[_Place, _Grade] | None:
        again, count, reached = second.rows(), len(first.names), len(second.names)
        sums = rows.checksums.tolist()
        if sums[:reached] + sums[count : count + len(first.others)] == again.checksums.tolist():
            return None
        for mine, theirs in zip(_in_order(first), _in_order(second), strict=False):
            place = _Place(*mine)
            if mine[1] != theirs[1]:  # other operators ran
                return place, _Grade.EXPLAINED
            at, other = mine[0], theirs[0]
            if rows.measurable[at] and again.measurable[other] and sums[at] != again.checksums[other]:
                if _is_round_off(rows, at, again, other, _round_off(first)):
                    return place, _Grade.ROUND_OFF
                return place, _Grade.EXPLAINED if self._may_be_the_recipe(first) else _Grade.BEYOND
        return None

    def _may_be_the_recipe(self, first: _First) -> bool:
        assert first.region is not None
        owners = {name.rpartition(".")[0] for name in self._stateful}
        keeps_state = first.region.name in owners or not owners.isdisjoint(first.names)
        return keeps_state or first.draws or bool(first.region.routes_noise)

    def _check_products(self, first: _First, rows: Rows) -> list[tuple[_Region, tuple[_Place, _Grade] | None]]:
        outcomes: list[tuple[_Region, tuple[_Place, _Grade] | None]] = []
        peaks = rows.peaks[len(first.names) + len(first.others) :].tolist()
        for name, error, norm in zip(first.products, peaks[::2], peaks[1::2], strict=True):
            if (region := self._regions.get(key := ("", name, ""))) is None:
                region = self._regions[key] = _Region(name, is_product=True)
            bound = _round_off(first) * norm
            # A sum may overflow where its terms do not.
            is_off = _ROW_SUM_DOUBT * bound < error < math.inf
            grade = _Grade.BEYOND if error > bound else _Grade.ROUND_OFF
            if region.is_compared:
                outcomes.append((region, (_Place(0, name), grade) if is_off else None))
        return outcomes

    def _judge(self, region: _Region, places: dict[_Place, _Grade]) -> list[Difference]:
        was_trusted = region.is_trusted
        large = [place if was_trusted else None for place, grade in places.items() if grade > _Grade.ROUND_OFF]
        region.in_a_row = {place: region.in_a_row.get(place, 0) + 1 for place in large}
        region.is_trusted |= not large
        if not places:
            return []
        if max(region.in_a_row.values(), default=0) >= _IN_A_ROW:
            return self._stop_comparing(region)
        differences = []
        for place, grade in places.items():
            if grade is _Grade.ROUND_OFF and place in region.noisy:
                continue
            if grade is not _Grade.BEYOND and self._is_habit(region, place):
                if grade is _Grade.EXPLAINED:
                    return self._stop_comparing(region)
                if not region.noisy:
                    self._announce(region, is_noise=True)
                region.noisy.add(place)
            elif was_trusted:
                differences.append(Difference(region.name, place.layer, region.is_product, grade is _Grade.BEYOND))
        return differences

    def _is_habit(self, region: _Region, place: _Place) -> bool:
        recent = [attempt for attempt in region.doubts.get(place, ()) if attempt > self._attempts - _WINDOW]
        region.doubts[place] = [*recent, self._attempts]
        return len(recent) + 1 >= _DOUBTS

    def _stop_comparing(self, region: _Region) -> list[Difference]:
        region.is_compared = False
        self._announce(region, is_noise=False)
        return []

    def _announce(self, region: _Region, *, is_noise: bool) -> None:
        if not (notices := [notice for notice in self._notices if notice.is_noise == is_noise]):
            self._notices += (notices := [Notice([], is_noise)])
        if region.name not in notices[0].regions:
            notices[0].regions.append(region.name)

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def regions(self) -> tuple[list[str], list[str]]:
        """Those that are compared, and those that no longer are."""
        regions = [region for region in self._regions.values() if not region.is_product]
        return [one.name for one in regions if one.is_compared], [one.name for one in regions if not one.is_compared]

    def is_compared(self, name: str) -> bool:
        return all(region.is_compared for region in self._regions.values() if region.name == name)

    def stop_comparing(self, names: Collection[str]) -> None:
        for region in self._regions.values():
            if region.name in names and region.is_compared:
                self._stop_comparing(region)


def _in_order(one: RegionPass) -> list[tuple[int, str | None]]:
    """Each tensor's row, and the layer that returned it, in the order in which they were computed."""
    count = len(one.names)
    outputs = [((at, 1), at, name) for at, name in enumerate(one.names)]
    others = [((before, 0), count + at, None) for at, before in enumerate(one.others)]
    return [(at, name) for _, at, name in sorted([*outputs, *others], key=lambda entry: entry[:2])]


def _round_off(first: _First) -> float:
    """By the coarsest type in the region, since noise keeps its size in a cast."""
    shortened = {"tf32": [torch.float16], "bf16": [torch.bfloat16]}.get(fp32_precision(first.device), [])
    return _bound(frozenset([*first.dtypes, *shortened]))


@functools.cache
def _bound(dtypes: Iterable[torch.dtype]) -> float:
    return max([_FLOOR, *(_MARGIN * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])


def _is_round_off(rows: Rows, at: int, again: Rows, other: int, bound: float) -> bool:
    """Whether errors in the last bits of every element explain the sum, the sum of squares and the peak."""
    mine = [float(column[at]) for column in (rows.sums, rows.squares, rows.peaks)]
    theirs = [float(column[other]) for column in (again.sums, again.squares, again.peaks)]
    if not (math.isfinite(mine[1]) and math.isfinite(theirs[1])):
        return math.isfinite(mine[1]) == math.isfinite(theirs[1])
    squares, peak = max(mine[1], theirs[1]), max(mine[2], theirs[2])
    norm = math.sqrt(squares)
    # Independent errors add up as a norm does.
    allowed = bound * norm + _SUMMING * abs(mine[0]), bound * norm * peak + _SUMMING * squares, bound * peak
    return all(abs(one - two) <= most for one, two, most in zip(mine, theirs, allowed, strict=True))


def _generator_states(call: checkpointing.Call) -> list[object]:
    """Of those that the second pass does not get back."""
    if call.restores_generators:
        return [random.getstate()]
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    with checkpointing.unrecorded():
        return [random.getstate(), *(np.from_dlpack(state).tobytes() for state in states)]


def _function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]


def _region_name(first: str, last: str) -> str:
    """The module that holds the region's first and last layer, unless that is a list of more."""
    paths = first.split("."), last.split(".")
    depth = sum(1 for _ in takewhile(bool, map(str.__eq__, *paths)))
    if depth == len(paths[1]) or (depth and not paths[1][depth].isdigit()):
        return ".".join(paths[1][:depth])
    return " to ".join(".".join(path[: depth + 1]) for path in paths)
