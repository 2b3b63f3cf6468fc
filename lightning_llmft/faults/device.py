"""A device that errs inside operators, beneath whatever checks them."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_llmft.faults.fault import DIRECTIONS, OPERATOR_SHARES
from lightning_llmft.faults.strike import Strike
from lightning_llmft.pytorch import operators
from lightning_llmft.pytorch.bits import words

# Intercepting is slow, so only this many passes are counted for their own sake. Struck ones are counted anyway.
_FIRST_COUNTED, _REMEMBERED = 4, 16
_PLUMBING = (operators.__name__, "torch._", "torch.functional")
_SPARED = (
    "torch.optim.",
    *(f"lightning_llmft.{part}." for part in ("abft", "engine", "faults", "measure", "pytorch", "recovery")),
)

# Operators by direction and family.
Census = Counter[tuple[str, str]]


@dataclass
class _Aim:
    """Where a strike falls in this pass. ``clean`` is what the operator should have given, once it is struck."""

    strike: Strike
    group: tuple[str, str] | None = None
    position: int = 0
    clean: tuple[str, Tensor] | None = None
    is_done: bool = False


class BadDevice:
    """Strikes operators between ``begin_pass`` and ``end_pass``.

    Nobody knows a pass's operators before it has run. So a strike is aimed at the n-th of a family, with n drawn
    below the least count of recent passes, and at the first while no pass has been counted.

    Args:
        flip: Corrupts a result, records that under a name, and returns whether it changed.
    """

    def __init__(self, flip: Callable[[Strike, Tensor, str], bool]) -> None:
        self._flip = flip
        self._recent: deque[Census] = deque(maxlen=_REMEMBERED)
        self._census: Census = Counter()
        self._calls: Counter[tuple[str, str]] = Counter()
        self._aims: list[_Aim] = []
        self._stop: Callable[[], None] | None = None
        self._latest = 0
        self._is_live = self._in_forward = self._has_turned = False

    def begin_pass(self, strikes: Sequence[Strike], *, is_live: bool) -> None:
        """Only live passes are counted, so that a protected run is struck where a bare one is."""
        self._aims = [_Aim(strike) for strike in strikes if strike.is_here]
        if not (self._aims or (is_live and len(self._recent) < _FIRST_COUNTED)):
            return
        self._census, self._calls = Counter(), Counter()
        self._is_live, self._in_forward, self._has_turned = is_live, True, False
        for aim in self._aims:
            fault = aim.strike.fault
            # A model may have no attention, and a strike that waits for it must be free to fall back on the backward.
            likely = [one for one in OPERATOR_SHARES if one != "attention" or fault.operator or not fault.direction]
            guess = Counter((direction, family) for direction in DIRECTIONS for family in likely)
            _draw(aim, self._least_counts() or guess, DIRECTIONS)
        self._stop = operators.intercept(self._layer, as_hardware=True)

    def end_forward(self) -> None:
        self._in_forward = False

    def end_pass(self) -> None:
        if self._stop and self._is_live:
            self._recent.append(self._census)
        self.disarm()

    def disarm(self) -> None:
        if self._stop:
            self._stop()
        self._stop, self._aims = None, []

    def _least_counts(self) -> Census:
        groups = {group for census in self._recent for group in census}
        return Counter({group: min(census[group] for census in self._recent if group in census) for group in groups})

    def _turn_to_backward(self) -> None:
        """What the forward pass had no operator for, or what was aimed by guess, is aimed again."""
        self._has_turned = True
        known = self._least_counts() or Counter({("backward", family): 1 for _, family in self._census})
        for aim in self._aims:
            if not (aim.is_done or (self._recent and aim.group and aim.group[0] == "backward")):
                _draw(aim, known, ["backward"])

    def _layer(
        self, operator: operators.Operator, args: Sequence[Any], kwargs: Mapping[str, Any], execute: Callable[[], Any]
    ) -> Any:
        output, in_backward = execute(), torch._C._current_graph_task_id() != -1
        if not (in_backward or self._in_forward):
            return output
        if not (results := operator.results(output, args, kwargs)) or _is_spared():
            return output
        # What a check runs again is no new operator of the pass.
        is_new, self._latest = self._latest != operators.call_number(), operators.call_number()
        for aim in self._aims:
            if aim.clean and aim.clean[0] == operator.name and _same(aim.clean[1], result := _chosen(aim, results)):
                self._flip(aim.strike, result, aim.strike.target)
        if is_new:
            self._meet(operator, results, "backward" if in_backward else "forward")
        return output

    def _meet(self, operator: operators.Operator, results: list[Tensor], direction: str) -> None:
        if direction == "backward" and not self._has_turned:
            self._turn_to_backward()
        group, call = (direction, operator.family), (direction, operator.name)
        position, name = self._census[group], f"{direction} {operator.name} #{self._calls[call]}"
        self._census[group] += 1
        self._calls[call] += 1
        for aim in self._aims:
            strike = aim.strike
            is_hit = strike.target == name if strike.target else aim.group == group and position >= aim.position
            if aim.is_done or not is_hit:
                continue
            result = _chosen(aim, results)
            clean = (operator.name, words(result).clone()) if strike.fault.kind == "permanent" else None
            # Zeros that fall on zeros are no error, so the strike then moves on to the next operator.
            if self._flip(strike, result, name):
                aim.is_done, aim.clean, strike.target = True, clean, name


def _draw(aim: _Aim, census: Census, directions: Sequence[str]) -> None:
    fault, draw = aim.strike.fault, aim.strike.draw("operator")
    groups = sorted(
        (direction, family)
        for direction, family in census
        if direction in directions and fault.direction in (None, direction) and fault.operator in (None, family)
    )
    if groups:
        sharers = Counter(family for _, family in groups)
        (aim.group,) = draw.choices(groups, [OPERATOR_SHARES[family] / sharers[family] for _, family in groups])
        aim.position = int(draw.random() * census[aim.group])


def _chosen(aim: _Aim, results: list[Tensor]) -> Tensor:
    return aim.strike.draw("result").choices(results, [result.numel() for result in results])[0]


def _same(clean: Tensor, result: Tensor) -> bool:
    """Whether this is the same computation again, in a check or in a recomputation."""
    now = words(result)
    return (now.dtype, now.device) == (clean.dtype, clean.device) and torch.equal(now, clean)


def _is_spared() -> bool:
    """Whether our own measuring code called the operator, or an optimizer. Both run in the middle of a pass."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not operators._through_layers.__code__:
        frame = frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_SPARED)
