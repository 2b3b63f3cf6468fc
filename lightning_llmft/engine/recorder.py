"""Keeping the journal and the snapshots up to date while the run goes forward."""

from typing import Any

from lightning_llmft.engine.attributes import AttributeWatch
from lightning_llmft.engine.council import Findings
from lightning_llmft.engine.journal import Journal, MicroBatch, Step
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.seal import PARAMETER_GROUPS, Values
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.io.phases import phase
from lightning_llmft.measure.checksum import Checksums, checksums
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.side_state import NOTHING, SideStateKeeper
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.text import listed

# Retained batches may take this much, or as much as a snapshot, before the next snapshot is taken early.
_JOURNAL_BYTES = 256_000_000


class Recorder:
    """Ranks run steps again together, so they need the same snapshots. Each takes one when it sees fit, and at
    their next meeting it is confirmed if all did. If not, it is dropped, and all take one at the next step.

    Attributes:
        examined_before: Steps before this one were run again and found good.
        cut_off: Whether earlier steps can no longer be run into the present, so that a snapshot starts afresh.
        is_unconfirmed: Whether the newest snapshot waits for that meeting.
        cuts_off: Whether that snapshot starts afresh.
    """

    def __init__(
        self,
        monitor: Monitor,
        journal: Journal,
        snapshots: Snapshots,
        side: SideStateKeeper,
        attributes: AttributeWatch,
        every: int,
    ) -> None:
        self._loop, self._sink, self._guard = monitor.loop, monitor.sink, monitor.guard
        self._journal = journal
        self._snapshots = snapshots
        self._side = side
        self._attributes = attributes
        self._every = every
        self.examined_before = 0
        self._retained = 0
        self.cut_off = self.is_unconfirmed = self.cuts_off = self._is_asked_for = False
        self._gradients_before_gap: Checksums | None = None

    def is_snapshot_due(self) -> bool:
        if self._journal.current is not None:
            return False
        if self.cut_off or self._is_asked_for or not self._snapshots.kept:
            return True
        newest = self._snapshots.kept[-1].step
        too_much = self._retained > max(_JOURNAL_BYTES, self._snapshots.size)
        return too_much or self._loop.step - newest >= self._every or newest < self.examined_before - 1

    def snapshot(self) -> None:
        # A copy that overlaps the pass may catch a fault in it, which matters only if no older one stays.
        overlap = bool(self._snapshots.kept) and not self.cut_off
        with phase("snapshot"):
            self._snapshots.take(self._loop.step, self._guard.sums, self._guard.self_updating if overlap else None)
        self.cuts_off = self._attributes.note_snapshot() or self.cut_off
        self.is_unconfirmed, self.cut_off, self._is_asked_for = True, False, False
        self._sink.count("snapshots")
        if self._loop.collectives.is_alone:
            self._journal.edits = []
            self._confirm(self.cuts_off)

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
        journal, snapshots = self._journal, self._snapshots
        if cut_off and len(snapshots.kept) > 1:
            snapshots.drop(snapshots.kept[0])
        journal.past = journal.since(snapshots.kept[0].step)
        if journal.current:
            journal.current.micro_batches[0].edits = []
        self._retained, self.is_unconfirmed, self.cuts_off = 0, False, False

    def begin_micro_batch(self, batch: Any, context: Any, label: str, adds_to_gradients: bool) -> None:
        journal = self._journal
        gradients, self._gradients_before_gap = self._gradients_before_gap, None
        if adds_to_gradients and gradients is not None and gradients != self._gradient_sums():
            raise UnsupportedSetup(
                f"Something changed the gradients between two micro-batches of step {self._loop.step}, where "
                "DualRecovery cannot repeat it. Move that code to `on_after_backward` or `on_before_optimizer_step`, "
                "or under Guard to `before_update`."
            )
        if journal.current is None:
            own_values = Values(self._guard.state, self._guard.self_updating, on_host=False)
            journal.current = Step(self._loop.step, own_values=own_values)
        side = self._side.capture()
        set_in_gap = self._side.differences(journal.cells_at_gap, side.cells)
        recorded = MicroBatch(RetainedBatch(batch), context, label, side, set_in_gap, journal.edits)
        journal.current.micro_batches.append(recorded)
        journal.edits, journal.running = [], True
        self._attributes.begin_micro_batch()

    def end_micro_batch(self, ends_step: bool) -> None:
        journal = self._journal
        self._snapshots.finish_copies()
        self._attributes.end_micro_batch()
        journal.running, journal.cells_at_gap = False, self._side.read_cells(NOTHING)
        if ends_step:
            step, journal.current = journal.current, None
            assert step is not None
            step.seal, step.own_values = self._guard.seal, None
            journal.past.append(step)
            self._retained += step.size
            self.cut_off |= step.has_edits or bool(self._attributes.late) or self._attributes.hooks_changed

    def open_gap(self) -> None:
        self._attributes.open_gap()
        if self._journal.current is not None:
            self._gradients_before_gap = self._gradient_sums()

    def note_gap(self, edits: list[str], *, rollback_follows: bool) -> None:
        """Makes sure that no rollback undoes what user code did in the gap."""
        self.cut_off |= self._attributes.close_gap() or bool(edits)
        if edits and (rollback_follows or self._journal.current is not None):
            values = Values(self._guard.state, edits, on_host=True)
            if self._journal.current is not None and (PARAMETER_GROUPS in edits or len(values.copies) < len(edits)):
                raise UnsupportedSetup(
                    f"Something added or removed {listed(edits)} in the middle of the accumulation window of step "
                    f"{self._loop.step}, which DualRecovery cannot repeat. Make that change between optimizer steps."
                )
            self._journal.edits.append(values)

    def _gradient_sums(self) -> Checksums:
        return checksums(self._loop.state.gradients()).result()
