"""When snapshots are taken, and how the ranks come to hold the same ones."""

import warnings
from dataclasses import dataclass

from lightning_llmft.engine.consensus import Findings
from lightning_llmft.engine.events import EarlySnapshots
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.io.phases import phase
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.step_log import StepLog

# Retained batches may take this much, or as much as a snapshot, before the next snapshot is taken early.
_RETAINED_BYTES = 256_000_000
# While no snapshot can be written, they may take this many times as much.
_OVERDRAFT = 2
# So many early snapshots in a row are the recipe's habit.
_HABIT = 5


@dataclass(eq=False)
class SnapshotSchedule:
    """Ranks run steps again together, so they need the same snapshots. Each takes one when it sees fit, and at
    their next meeting it is confirmed if all did. If not, it is dropped, and all take one at the next step.

    Attributes:
        examined_before: Steps before this one were run again and found good.
        cut_off: Whether earlier steps can no longer be run into the present, so that a snapshot starts afresh.
        is_unconfirmed: Whether the newest snapshot waits for that meeting.
        cuts_off: Whether that snapshot starts afresh.
    """

    _loop: Loop
    _sink: Sink
    _verifier: StateVerifier
    _log: StepLog
    _snapshots: Snapshots
    _attributes: AttributeWatch
    _every: int

    def __post_init__(self) -> None:
        self.examined_before = 0
        self._retained = self._early_in_a_row = 0
        self._has_told_habit = False
        self.cut_off = self.is_unconfirmed = self.cuts_off = self._is_asked_for = self._is_put_off = False

    def is_due(self) -> bool:
        if self._log.current is not None:
            return False
        # Earlier steps would run with modules and parameter groups that are not theirs, or make those anew.
        kept = self._snapshots.kept
        self.cut_off |= bool(kept) and not kept[-1].layout.is_like(self._loop.state.latest_index.layout)
        if self.cut_off or self._is_asked_for or not kept:
            return True
        newest = self._snapshots.kept[-1].step
        too_much = self._retained > self._most_retained
        return too_much or self._loop.step - newest >= self._every or newest < self.examined_before - 1

    def take(self) -> None:
        # A copy that overlaps the pass may catch a fault in it, which matters only if no older one stays.
        overlap = bool(self._snapshots.kept) and not self.cut_off
        with phase("snapshot"):
            sums, own = self._verifier.sums.by_name(), self._verifier.self_updating
            self._snapshots.take(self._loop.step, sums, own if overlap else None)
        self._note_if_early()
        self.cuts_off = self._attributes.note_snapshot() or self.cut_off
        self.is_unconfirmed, self.cut_off, self._is_asked_for, self._is_put_off = True, False, False, False
        self._sink.count("snapshots")
        if self._loop.collectives.is_alone:
            self._log.edits = []
            self._confirm(self.cuts_off)

    def _note_if_early(self) -> None:
        kept, is_full = self._snapshots.kept, self._retained > self._most_retained
        is_early = len(kept) > 1 and 2 * (kept[-1].step - kept[-2].step) <= self._every and (self.cut_off or is_full)
        self._early_in_a_row = self._early_in_a_row + 1 if is_early else 0
        if self._early_in_a_row < _HABIT or self._has_told_habit:
            return
        if not self.cut_off:
            cause = "the batches since the last one take too much memory"
        elif self._attributes.hooks_changed:
            cause = "the recipe keeps adding or removing hooks"
        else:
            cause = "the recipe keeps changing the state or the model in ways that cannot be run again"
        self._has_told_habit = True
        message = f"step {self._loop.step}: snapshots come more often than every {self._every} steps, because {cause}."
        self._sink.event(EarlySnapshots(message=message))

    def put_off(self, error: OSError) -> bool:
        """After ``take`` has failed. Returns whether the older snapshot can serve until the next try."""
        if self.cut_off or not self._snapshots.kept or self._retained > self._most_retained * _OVERDRAFT:
            return False
        if not self._is_put_off:
            message = f"{error} The snapshot of step {self._snapshots.kept[-1].step} serves until another fits."
            warnings.warn(f"step {self._loop.step}: {message}", LLMFTWarning, stacklevel=2)
        self._is_put_off = self._is_asked_for = True
        return True

    @property
    def _most_retained(self) -> int:
        return max(_RETAINED_BYTES, self._snapshots.size)

    def settle(self, findings: Findings) -> None:
        kept = self._snapshots.kept
        if not findings.snapshots:
            return None
        doubtful = (findings.diverged or findings.late) and len(kept) > 1
        if findings.snapshots == self._loop.collectives.size and not doubtful:
            return self._confirm(findings.cut_off)
        if self.is_unconfirmed:
            self._snapshots.drop(kept[-1])
        # Those that took one have given up their oldest for it.
        if len(kept) > 1:
            self._snapshots.drop(kept[0])
        self.cut_off |= self.cuts_off
        self.is_unconfirmed, self.cuts_off, self._is_asked_for = False, False, True
        return None

    def _confirm(self, cut_off: bool) -> None:
        log, snapshots = self._log, self._snapshots
        if cut_off and len(snapshots.kept) > 1:
            snapshots.drop(snapshots.kept[0])
        log.past = log.since(snapshots.kept[0].step)
        if log.current:
            log.current.micro_batches[0].edits = []
        self._retained, self.is_unconfirmed, self.cuts_off = 0, False, False

    def end_step(self) -> None:
        step = self._log.past[-1]
        self._retained += step.size
        self.cut_off |= step.has_edits or bool(self._attributes.late) or self._attributes.hooks_changed
