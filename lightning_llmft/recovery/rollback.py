"""Restoring a snapshot and running up to the present, until the result can be trusted."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import permutations

import torch
from torch import Tensor

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.events import CheckpointWrong, SnapshotDamaged
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.policy import Trouble
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.verifier import StateVerifier, differing
from lightning_llmft.measure.copies import TensorCopies
from lightning_llmft.measure.index import Slot
from lightning_llmft.measure.scan import Checksums
from lightning_llmft.pytorch.bits import differ_by_single_bits, real_values
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import version_of
from lightning_llmft.recovery.checkpoints import SavedCheckpoints
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.snapshots import Snapshot, Snapshots
from lightning_llmft.recovery.step_log import Step, StepLog
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.trace import Trace
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, MOST_ROLLBACKS_IN_A_ROW, Evidence
from lightning_llmft.recovery.wrong_updates import Proof, UpdateReview
from lightning_llmft.text import listed

# However the faults fall, one step gets no more restores than this.
_MOST_RESTORES = 12
# From the same state, a pass that is this much larger than another is the faulty one.
_INFLATED = 2.0
# Noise compounds over steps, so on a noisy device only an absurd difference counts.
_INFLATED_DESPITE_NOISE = 1e3


@dataclass
class Outcome:
    """Attributes:
    start: The snapshot that was restored last.
    wrong_since: The first step whose recorded result turned out to be wrong.
    attempt: The new pass over the open window.
    unexplained: The first step that came out differently, where its recorded result shows no damage.
    varied: The first step that differed from its record in the last run.
    own: Tensors that proved to be changed by the recipe itself.
    spoilt_edits: Tensors that user code edited after they went wrong.
    was_found_late: Whether steps ran on the damage, which explains why they come out differently.
    is_look_back: Whether the device is known to err, which explains that too.
    """

    evidence: Evidence = field(default_factory=Evidence)
    start: Snapshot | None = None
    steps: int = 0
    wrong_since: int | None = None
    unexplained: int | None = None
    attempt: Attempt | None = None
    varied: Step | None = None
    own: list[str] = field(default_factory=list)
    spoilt_edits: list[str] = field(default_factory=list)
    replicas_disagreed: bool = False
    was_found_late: bool = False
    is_look_back: bool = False


@dataclass(eq=False)
class Rollback:
    _loop: Loop
    _sink: Sink
    _verifier: StateVerifier
    _health: Health
    _monitor: Monitor
    _attribution: FaultAttribution
    _log: StepLog
    _snapshots: Snapshots
    _executor: Executor
    _tolerance: ReplayTolerance
    _checkpoints: SavedCheckpoints
    updates: UpdateReview

    def __post_init__(self) -> None:
        self._collectives = self._loop.collectives
        self.in_a_row: Counter[str] = Counter()
        self._struck_in_step: set[str] = set()
        self._restores = 0
        # Edits that this rank has taken from healthy replicas.
        self.mended: list[str] = []

    def end_step(self) -> None:
        """A step in which a tensor stayed whole ends its series of rollbacks."""
        self.in_a_row = Counter({name: self.in_a_row[name] for name in self._struck_in_step})
        self._struck_in_step, self._restores, self.mended = set(), 0, []

    def run(self, start: Snapshot | None, damaged: list[str]) -> Outcome:
        """Rolls back to ``start``, or to the newest snapshot. The state is good again only on success."""
        outcome = Outcome(Evidence(state_is_wrong=bool(damaged)), start)
        if damaged:
            self._health.damage()
            outcome.was_found_late = self._collectives.any(self._verifier.found_late.intersection(damaged))
        with self._executor.excursion():
            self._repeat(outcome, damaged)
        return outcome

    def examine(self, start: Snapshot | None) -> Outcome:
        """Like ``run``, when nothing proves a fault. The present is replaced only by something better."""
        current = self._log.current
        if self._tolerance.is_present or self._collectives.any(self._log.edits or (current and current.has_edits)):
            return self.run(start, [])
        outcome = Outcome(start=start)
        with self._snapshots.spare(self._loop.step) as present, self._executor.excursion():
            self._repeat(outcome, [], present)
        return outcome

    def look_back(self, start: Snapshot, *, errs_often: bool) -> Outcome | None:
        """Runs the steps since ``start`` again, checked, for the faults that went unseen. ``None`` if it cannot tell.

        A difference from the very first step on is taken for state that is not rewound. Unless the device
        ``errs_often``, the present is not given up without a copy to return to, nor where steps cannot be compared.
        """
        current, outcome = self._log.current, Outcome(start=start, is_look_back=True)
        has_edits = self._collectives.any(self._log.edits or (current and current.has_edits))
        if has_edits or (self._tolerance.is_present and not errs_often):
            return None
        with self._snapshots.spare(self._loop.step) as present:
            if not (present or errs_often):
                return None
            with self._executor.excursion():
                self._repeat(outcome, [], present)
                has_failed = outcome.evidence.no_two_agree or outcome.evidence.rerun_is_faulty
                if has_failed and present and self._go_back_to(present, outcome):
                    outcome.evidence, outcome.unexplained = Evidence(), start.step
        return outcome

    def _repeat(self, outcome: Outcome, damaged: list[str], present: Snapshot | None = None) -> None:
        others: list[Trace | None] = []  # passes that differ from the record; None for a visibly faulty one
        while True:
            self.in_a_row.update(damaged)
            self._struck_in_step.update(damaged)
            worst = max((self.in_a_row[name] for name in damaged), default=0)
            if worst > MOST_ROLLBACKS_IN_A_ROW:
                return _note(outcome, rollbacks_in_a_row=worst)
            if len(others) >= MOST_ATTEMPTS - 1 or self._restores >= _MOST_RESTORES:
                faulty = bool(others) and not any(others)
                return _note(outcome, rerun_is_faulty=faulty, no_two_agree=not faulty)
            sums_when_damaged = self._verifier.sums.by_name()
            if (start := self.restore(outcome.start)) is None:
                outcome.start = None
                return _note(outcome, state_is_restorable=False, state_is_wrong=not self._health.is_good)
            if start is not outcome.start:
                outcome.start, others = start, []
            steps = self._log.since(start.step)
            outcome.steps = len(steps)
            if damaged or others or outcome.is_look_back:  # a device that has erred may do so again meanwhile
                self._executor.check_operators()
            trace = self._run_past(start, steps)
            if trace.damaged:
                damaged = trace.damaged
                _note(outcome, state_is_wrong=True)
                continue
            proof = self.updates.proof_in(steps, trace)
            self._attribution.note_ranks(proof.ranks if proof else [])
            self._find_culprit(steps, trace)
            if not self._is_confirmed(outcome, steps, trace, others, proof):
                damaged = []
                continue
            record = Trace.recorded(self._collectives, steps)
            index = None if self._tolerance.is_present else trace.first_difference(record)
            if outcome.is_look_back and self._tolerance.is_present and self._starts_otherwise(steps, trace):
                index = 0
            is_unseen_fault = outcome.is_look_back and index and not trace.is_worse_than(record)
            if proof:
                index, outcome.evidence = proof.at if index is None else index, replace(outcome.evidence, is_proof=True)
            elif index is not None and not (outcome.was_found_late or is_unseen_fault or record.is_worse_than(trace)):
                outcome.unexplained = steps[index].number
                if present and not outcome.evidence.state_is_wrong and self._go_back_to(present, outcome):
                    return None
            if index is not None and (spoilt := self._spoilt_edits(outcome, steps, trace)):
                outcome.spoilt_edits, outcome.wrong_since = spoilt, steps[index].number
                return _note(outcome, state_is_wrong=True, state_is_restorable=False)
            self._adopt_results(outcome, steps, trace, proof)
            damaged = self._redo_window(outcome, damaged, sums_when_damaged)
            if not damaged:
                self._health.arrive()
                return None
            _note(outcome, state_is_wrong=True)

    def _run_past(self, start: Snapshot, steps: list[Step]) -> Trace:
        try:
            return self._executor.past(steps)
        except Trouble as trouble:
            self._executor.excuse(trouble)
            if self._snapshots.restore(start):
                raise
        return self._executor.past(steps)

    def _starts_otherwise(self, steps: list[Step], trace: Trace) -> bool:
        """Noise has had no step to compound in when the first loss is computed."""
        first = steps[0].stats if steps else None
        return self._collectives.any(first and not self._tolerance.are_same_losses(first, trace.results[0][0]))

    def _find_culprit(self, steps: list[Step], trace: Trace) -> None:
        """Only the first step that differs can tell: the reduce has spread the fault by the next."""
        record, tolerance = Trace.recorded(self._collectives, steps), self._tolerance.value
        if self._tolerance.is_present:
            absurd = (one.first_excess(other, _INFLATED_DESPITE_NOISE) for one, other in permutations((trace, record)))
            index = min((index for index in absurd if index is not None), default=None)
        else:
            index = trace.first_difference(record)
        # Noise compounds, so past the first step it would pass for a fault.
        if index is not None and not (tolerance and index):
            readings = trace.results[index][0], record.results[index][0]
            self._attribution.compare(*readings, tolerance, state=trace.differs_here(record, index))

    def _spoilt_edits(self, outcome: Outcome, steps: list[Step], trace: Trace) -> list[str]:
        """Ranks learn of a wrong update only after the user code that follows it, whose edits may have kept it."""
        if self._collectives.is_alone and not outcome.was_found_late:
            return []
        recorded = steps[-1].checksums
        assert recorded is not None
        wrong = differing(recorded.sums.result(), trace.results[-1][1].sums.result())
        edited = (name for _, values in self._log.open_edits() for name in values.copies)
        return self._collectives.union(name for name in edited if name in wrong and name not in self.mended)

    def _go_back_to(self, present: Snapshot, outcome: Outcome) -> bool:
        if self._snapshots.restore(present):
            return False
        self._executor.put_back_python_state()
        current = self._log.current
        if current and current.own_values:
            current.own_values.put_back()
        self._verifier.accept()
        if current:
            outcome.attempt = self._executor.window(rewind=True)
        self._health.arrive()
        return True

    def return_to_present(self) -> None:
        """After a failed rollback: runs up to the present once more, and takes whatever comes out."""
        if self._executor.is_stranded:
            with self._executor.excursion():
                if start := self.restore(None):
                    steps = self._log.since(start.step)
                    self._executor.past(steps, to_the_end=True)
                    if self._log.current is not None:
                        self._executor.window(rewind=not steps)
                self._health.overrule()

    def restore(self, preferred: Snapshot | None) -> Snapshot | None:
        """Restores the preferred snapshot, or else the newest one that is intact."""
        for snapshot in sorted(self._snapshots.kept, key=lambda kept: (kept is not preferred, -kept.step)):
            if damaged := self._snapshots.restore(snapshot):
                message = f"the snapshot of step {snapshot.step} is damaged in {listed(damaged)}, and was dropped."
                self._sink.event(SnapshotDamaged(snapshot.step, damaged, message=message))
                self._snapshots.drop(snapshot)
                continue
            self._health.rewind()
            self._restores += 1
            return snapshot
        return None

    def _is_confirmed(
        self, outcome: Outcome, steps: list[Step], trace: Trace, others: list[Trace | None], proof: Proof | None
    ) -> bool:
        """Whether to believe ``trace``. If not, it joins ``others``."""
        record = Trace.recorded(self._collectives, steps)
        if trace.turned_non_finite or self.updates.is_faulty(steps, trace):
            others.append(None)
            return False
        if self._tolerance.is_present:
            if trace.first_excess(record, _INFLATED_DESPITE_NOISE) is not None:
                others.append(None)
                return False
            return True
        if (index := trace.first_difference(record)) is None:
            return True
        outcome.varied = steps[index]
        now, then = trace.excess_over(record, index), record.excess_over(trace, index)
        from_the_start = index == 0 and not outcome.was_found_late and not (proof and proof.at == 0)
        if now > max(then, _INFLATED) and from_the_start:
            # A stuck fault repeats itself, so agreement between two passes would prove nothing.
            others.append(None)
            return False
        if not any(other and trace.first_difference(other) is None for other in others):
            others.append(trace)
            return len(others) == MOST_ATTEMPTS - 1 and self._is_noise(record, others)
        if outcome.is_look_back:
            return True
        oldest = self._snapshots.kept[0]
        if from_the_start and then <= _INFLATED and outcome.start is not oldest:
            # A mild stuck fault also differs from the first step on. It will do so from any snapshot.
            outcome.start, others[:] = oldest, [None]
            return False
        if from_the_start and then <= _INFLATED and None in others:
            others[:] = [None] * MOST_ATTEMPTS
            return False
        return True

    def _is_noise(self, record: Trace, others: list[Trace | None]) -> bool:
        """An accelerator that repeated the self-test by luck, or has a noisy update, shows it here."""
        plausible = all(other and other.first_excess(record, _INFLATED_DESPITE_NOISE) is None for other in others)
        return plausible and self._tolerance.admit_unmeasured()

    def _adopt_results(self, outcome: Outcome, steps: list[Step], trace: Trace, proof: Proof | None) -> None:
        record = Trace.recorded(self._collectives, steps)
        index = (
            record.first_excess(trace, _INFLATED_DESPITE_NOISE)
            if self._tolerance.is_present
            else trace.first_difference(record)
        )
        if proof and index is None:
            index = proof.at
        if index is not None:
            outcome.wrong_since = steps[index].number
            _note(outcome, state_is_wrong=True)
            self._monitor.forget_since(outcome.wrong_since)
            for path, message in self._checkpoints.disown_since(outcome.wrong_since):
                self._sink.event(CheckpointWrong(str(path), message=message))
        if index is not None or self._tolerance.is_present:
            for step, (stats, checksums) in zip(steps, trace.results, strict=True):
                step.stats, step.checksums = stats, checksums
            newest = self._snapshots.kept[-1]
            if newest is not outcome.start and (index is None or newest.step > steps[index].number):
                self._snapshots.drop(newest)

    def _redo_window(self, outcome: Outcome, suspects: list[str], earlier: Checksums) -> list[str]:
        """Returns what is damaged again. A change that repeats and looks like arithmetic is the recipe's own."""
        if self._log.current is None:
            return []
        if outcome.evidence.state_is_wrong:
            self._log.current.forget_drops()
        state = self._loop.state
        before = TensorCopies(state, suspects, on_host=True).copies
        marks = {name: (slot.tensor, version_of(slot.tensor)) for name, slot in state.slots().items()}
        start_values = TensorCopies(state, [*suspects, *self._verifier.self_updating], on_host=True)
        sums_before = self._verifier.sums.by_name()
        attempt = self._executor.window(rewind=not outcome.steps)
        slots, now = state.slots(), self._verifier.sums.by_name()
        own = self._collectives.union(
            name
            for name in attempt.changed
            if name in suspects
            and (self._collectives.is_alone or now.get(name) != sums_before.get(name))
            and _is_own_change(
                slots.get(name),
                before.get(name),
                marks.get(name),
                repeats=self._tolerance.is_present
                or not self._tolerance.is_measured
                or now.get(name) == earlier.get(name),
            )
        )
        if own:
            self._verifier.adopt(own)
            self._log.current.own_values = start_values
            self._struck_in_step.difference_update(own)
            outcome.own += own
        outcome.attempt = Attempt(attempt.stats, [])
        return [name for name in attempt.changed if name not in own]


def _note(outcome: Outcome, **findings: object) -> None:
    outcome.evidence = replace(outcome.evidence, **findings)  # type: ignore[arg-type]


def _is_own_change(slot: Slot | None, before: Tensor | None, mark: tuple[Tensor, int] | None, repeats: bool) -> bool:
    if slot is None or before is None or mark is None:
        return True  # hardware neither creates nor removes tensors
    after = local(slot.tensor).detach()
    if slot.kind == "buffer":
        is_counter = after.numel() == 1 or not after.is_floating_point()
        seen_by_torch = slot.tensor is not mark[0] or version_of(slot.tensor) != mark[1]
        return is_counter or seen_by_torch or not differ_by_single_bits(before, after)
    largest_before, largest_after = (float(real_values(t).abs().max().to(torch.float64)) for t in (before, after))
    return repeats and largest_after <= 16 * max(largest_before, 1.0) and not differ_by_single_bits(before, after)
