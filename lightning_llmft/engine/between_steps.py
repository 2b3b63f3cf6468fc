"""Telling the user's edits from faults, by what ran when the state changed."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.detection.jumps import find_jump
from lightning_llmft.engine.consensus import Consensus
from lightning_llmft.engine.events import Edit, EditOnOtherRanks, UntracedWrites
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.verifier import StateChecksums, StateVerifier
from lightning_llmft.engine.write_trace import PARAMETER_GROUPS
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import Checksums, checksum
from lightning_llmft.measure.stats import Series
from lightning_llmft.pytorch.bits import bit_field, bit_mask, words
from lightning_llmft.pytorch.shards import are_plain, local
from lightning_llmft.records import Alarm
from lightning_llmft.text import counted, listed


class Opening(Enum):
    """What was known of the state when user code began to run."""

    UNSCANNED = auto()  # within a window: only what the code touches can be its edit
    AFTER_UPDATE = auto()  # any change is an edit, and the scan that finds it need not be awaited
    VERIFIED = auto()  # any change is an edit, and is looked for at once


class Changes(NamedTuple):
    edits: list[str]
    damage: list[str]


@dataclass(eq=False)
class BetweenSteps:
    """Follows the user code that runs between two micro-batches. What it changes is an edit, and is kept.

    Attributes:
        opening: ``None`` unless such code may have run since the last pass.
    """

    _loop: Loop
    _sink: Sink
    _verifier: StateVerifier
    _consensus: Consensus

    def __post_init__(self) -> None:
        self.opening: Opening | None = None
        self._unread: tuple[Pending[list[str]], Pending[Series]] | None = None
        self._told: set[str] = set()
        self._has_told_cost = False

    def open(self, opening: Opening) -> None:
        self.opening = opening
        self._verifier.trace_access(is_unscanned=opening is Opening.UNSCANNED)
        if self._verifier.stays_wary and not self._has_told_cost:
            self._has_told_cost = True
            message = (
                f"step {self._loop.step}: the recipe keeps a view of a tensor of the state, or writes to one without a "
                "trace. So all of the state is scanned around each run of code between steps, which takes longer."
            )
            self._sink.event(UntracedWrites(message=message))

    def close(self, touched: list[str]) -> Changes:
        """Scans all of the state, and waits for the result."""
        verifier, opening, self.opening = self._verifier, self.opening, None
        before, unread = verifier.sums, verifier.unread
        changed = verifier.start_comparison(complete=True).result()
        unverified = changed if opening is Opening.UNSCANNED else [name for name in changed if name in unread]
        wrong = verifier.wrong_at_access
        now = verifier.sums.by_name() if wrong else {}
        # What was wrong when the code asked for it, and has changed again, is both damaged and edited.
        older = set(unverified).difference(touched).union(name for name in wrong if wrong[name] == now.get(name))
        edits, flips = self._sort([name for name in changed if name not in older], before, touched)
        damage = [name for name in changed if (name in older or name in wrong) and name not in verifier.self_updating]
        return Changes(edits + [PARAMETER_GROUPS] * (PARAMETER_GROUPS in touched), flips + damage)

    def close_untouched(self) -> None:
        """Without a wait. Only a kernel of the user's own can have edited the state; ``read_late`` will tell."""
        if self.opening is Opening.AFTER_UPDATE:
            before = self._verifier.accepted.sums
            self._unread = self._verifier.start_comparison(complete=False), before
        self.opening = None

    def read_late(self) -> Changes:
        if self._unread is None:
            return Changes([], [])
        (changed, before), self._unread = self._unread, None
        return self._sort(changed.result(), before.result(), ())

    def _sort(self, changed: list[str], before: Series, touched: Collection[str]) -> Changes:
        sums = before.by_name() if changed else {}
        flips = [name for name in changed if self._is_flip(name, sums)]
        if edits := [name for name in changed if name not in flips]:
            self._verifier.grow_wary(for_good=not set(touched).issuperset(edits))
        return Changes(edits, flips)

    def _is_flip(self, name: str, before: Checksums) -> bool:
        """Whether a change while user code ran is one of the few that cannot be an edit."""
        if name not in before or (slot := self._loop.state.latest_index.slots.get(name)) is None:
            return False
        tensor = local(slot.tensor).detach()
        is_dense = are_plain([tensor]) and tensor.layout == torch.strided
        if not (is_dense and tensor.is_floating_point() and tensor.element_size() > 1):
            return False
        if _is_top_bit_flip(tensor, before[name]):
            return True
        # Nobody writes NaN into a weight on purpose. Minus infinity masks a logit, and buffers may hold anything.
        was_finite = not any(name in one.non_finite() for one in self._verifier.accepted.sizes.result().values())
        return slot.kind != "buffer" and was_finite and bool((tensor.isnan() | tensor.isposinf()).any())

    def keep(self, edits: list[str], before: StateChecksums) -> None:
        """Reports the edits, and takes the state with them for the right one."""
        step, self._consensus.has_edits = self._loop.step, True
        self._sink.count("edits")
        # An edit of the same tensors at every step is worth one line.
        new = [name for name in edits if name not in self._told]
        self._told.update(new)
        message = f"step {step}: code between steps changed {listed(new)}. Such edits are kept." if new else None
        self._sink.event(Edit(edits[:20], len(edits), message=message))
        after, no_gradients = self._verifier.accept(), Series((), np.zeros(0))
        if jump := find_jump(step, before.sizes.result(), after.sizes.result(), no_gradients, learning_rate=1.0):
            self.announce(jump)

    def note_others_edits(self) -> None:
        """Rank 0 reports for all, and may hold no part of what was edited."""
        if (ranks := self._consensus.editing_ranks) and not self._consensus.has_edits:
            message = f"step {self._loop.step}: code between steps changed the state of {counted(ranks, 'other rank')}."
            self._sink.count("edits")
            self._sink.event(EditOnOtherRanks([], 0, ranks, message=None if "" in self._told else message))
            self._told.add("")

    def announce(self, jump: Alarm) -> None:
        reason = f"{jump.reason}. That happened while user code ran, so it counts as an edit and is kept"
        self._consensus.announce(replace(jump, reason=reason))


def _is_top_bit_flip(tensor: Tensor, old_checksum: int) -> bool:
    """Whether clearing the top exponent bit of the absurd elements gives the old tensor back, bit for bit."""
    absurd = ~(tensor.abs() < torch.finfo(tensor.dtype).max ** 0.4)
    if not absurd.any():
        return False
    mended = tensor.clone()
    words(mended)[absurd] &= ~bit_mask(bit_field("exponent", tensor.dtype)[-1], tensor.dtype)
    return checksum(mended) == old_checksum
