"""Gradients that outlast a step, where the recipe clears them when it likes. No snapshot holds those."""

import weakref
from itertools import compress
from operator import attrgetter, not_
from typing import NamedTuple

from torch import Tensor

from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import versions_of

_Mark = tuple[int, int]


def _marks(gradients: list[Tensor]) -> list[_Mark]:
    return list(zip(map(id, gradients), versions_of(gradients), strict=True))


class Cleared(NamedTuple):
    """Weights whose gradients code between two micro-batches has dropped or zeroed, as before validation."""

    dropped: list[Tensor]
    zeroed: list[Tensor]


class Leftovers:
    """What is known of the gradients without reading any."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        # With the tensors, so that their ids are not used again.
        self._zeros: dict[object, tuple[list[Tensor], list[_Mark]]] = {}
        self._left: tuple[list[Tensor], list[_Mark]] = [], []

    def present(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._state.latest_index.gradients()[1:]

    def note_zeroed(self, by: object, weights: list[Tensor]) -> None:
        gradients = [one for one in map(attrgetter("grad"), weights) if one is not None]
        self._zeros[by] = gradients, _marks(gradients)

    def forget_zeroed(self, by: object) -> None:
        self._zeros.pop(by, None)

    def are_zero(self, gradients: list[Tensor]) -> list[bool]:
        known = set().union(*(marks for _, marks in self._zeros.values()))
        return list(map(known.__contains__, _marks(gradients))) if known else [False] * len(gradients)

    def has_gradients(self) -> bool:
        return not all(self.are_zero(self.present()[1]))

    def end_micro_batch(self) -> None:
        weights, gradients = self.present()
        self._left = weights, _marks(gradients)
        self.forget_zeroed(self)

    def changes(self) -> tuple[Cleared | None, bool]:
        """Since the last micro-batch: what was cleared, and whether any gradient was changed in another way."""
        (weights, gradients), (had, marks) = self.present(), self._left
        if (now := _marks(gradients)) == marks:
            return None, False
        old, is_zero = set(marks), self.are_zero(gradients)
        is_edited = not old.issuperset(compress(now, map(not_, is_zero)))
        zeroed = [weight for weight, mark in compress(zip(weights, now, strict=True), is_zero) if mark not in old]
        return Cleared([weight for weight in had if weight.grad is None], zeroed), is_edited

    def clear(self, cleared: Cleared) -> None:
        for weight in cleared.dropped:
            weight.grad = None
        _zero(cleared.zeroed)
        self.note_zeroed(self, cleared.zeroed)


class Carried:
    """What a window's first backward pass finds of earlier windows' gradients. Most recipes have cleared them all.

    Attributes:
        flows: Whether the steps before have just run again, and so have made those gradients anew.
        is_edited: Whether code between the steps has changed them, which does not run again.
    """

    def __init__(self, leftovers: Leftovers, step: int, *, is_edited: bool) -> None:
        self._leftovers, self.step, self.is_edited = leftovers, step, is_edited
        self.flows = self._is_due = self._is_recorded = False
        self._references: list[weakref.ref[Tensor]] = []
        self._marks: list[_Mark] = []
        self._zeros: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._copies: list[Tensor] = []

    @property
    def size(self) -> int:
        return sum(local(copy).nbytes for copy in self._copies if not copy.is_sparse)

    def begin(self) -> None:
        """Each time that the window does."""
        self._is_due = True
        if not self._is_recorded:
            gradients = self._leftovers.present()[1]
            # Weakly, or clearing them would free no memory.
            self._references, self._marks = list(map(weakref.ref, gradients)), _marks(gradients)

    def before_use(self, *, by_update: bool) -> None:
        if not self._is_due:
            return None
        self._is_due = False
        if not self._is_recorded:
            return self._record(by_update)
        _zero(self._zeros)
        if self.flows and not self.is_edited and all(weight.grad is not None for weight in self._weights):
            gradients = zip(map(attrgetter("grad"), self._weights), self._copies, strict=True)
            self._copies = [gradient.detach().to(old.device, copy=True) for gradient, old in gradients]
            return None
        for weight, copy in zip(self._weights, self._copies, strict=True):
            weight.grad = copy.to(weight.device, copy=True)
        return None

    def _record(self, by_update: bool) -> None:
        self._is_recorded, (weights, gradients) = True, self._leftovers.present()
        if not gradients:
            return
        old = set(map(id, map(weakref.ref.__call__, self._references)))
        is_old = list(map(old.__contains__, map(id, gradients)))
        weights, gradients = list(compress(weights, is_old)), list(compress(gradients, is_old))
        is_zero = self._leftovers.are_zero(gradients)
        self._zeros, self._weights = list(compress(weights, is_zero)), list(compress(weights, map(not_, is_zero)))
        gradients = list(compress(gradients, map(not_, is_zero)))
        if by_update and not set(self._marks).issuperset(_marks(gradients)):
            raise UnsupportedSetup(
                f"In step {self.step}, something other than `manual_backward` wrote into gradients of an earlier "
                "step, which DualRecovery cannot repeat. Use `self.manual_backward`, or `zero_grad(set_to_none=True)`."
            )
        self._copies = list(map(Tensor.clone, map(Tensor.detach, gradients)))

    def end_step(self, *, starts_at_snapshot: bool) -> None:
        if starts_at_snapshot or self.is_edited:
            self._copies = [copy.cpu() for copy in self._copies]
        else:
            self._weights, self._copies = [], []
        self._references, self._marks = [], []


def _zero(weights: list[Tensor]) -> None:
    for weight in weights:
        if weight.grad is not None:
            weight.grad.detach().zero_()
