"""The verdicts on a step whose own code applies its updates, as under Lightning's manual optimization.

That code holds results of the attempt that it belongs to, so it is left before anything runs again. Once the verdict is
in, the step runs one last time, and goes on from where it was left if it gets there with the gradients that were kept.
An update that has been applied meanwhile is taken back from a snapshot.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from lightning_llmft.engine.events import Outvoted
from lightning_llmft.engine.monitor import Attempt
from lightning_llmft.engine.policy import StepDown
from lightning_llmft.engine.stages import Interrupted, Stages, merged
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.recovery.carried import Carried
from lightning_llmft.recovery.fingerprint import Fingerprint
from lightning_llmft.recovery.inquiry import Inquiry
from lightning_llmft.recovery.retries import Retries
from lightning_llmft.recovery.rollback import Outcome
from lightning_llmft.recovery.step_log import Stage, Step
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, Evidence

_FOR_A_REPLAY = "earlier steps were run again for a replay"


class _Kept(NamedTuple):
    stage: Stage
    fingerprint: Fingerprint
    put_back_generators: Callable[[], None]


class Stagewise(Retries):
    """Attributes:
    is_within: Whether the step's code is waiting for the verdict, as opposed to having been left.
    last_batch: A copy of the open window's, for its last run.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_within = False
        self.last_batch: Any = None
        self._kept: _Kept | None = None
        self._mismatches, self._reason = 0, _FOR_A_REPLAY
        self._put_back_late: Callable[[], None] | None = None

    @property
    def stages(self) -> Stages:
        return self._executor.stages

    @property
    def _step(self) -> Step:
        assert self._log.current is not None
        return self._log.current

    @property
    def _is_staged(self) -> bool:
        return self._log.current is not None and self._log.current.carried is not None

    # The live step.

    def begin_stages(self, carried: Carried) -> None:
        self._step.carried, self._kept, self._mismatches, self._reason = carried, None, 0, _FOR_A_REPLAY

    def pass_judged_stage(self, number: int) -> bool:
        """Returns whether the stage had its verdict before the step was left."""
        if number >= len(self._step.stages):
            return False
        self._consensus.damage += self._executor.pass_stage(self._step, number).changed
        return True

    def note_update(self) -> None:
        self._step.has_updated = True

    def end_stages(self, updates: int) -> StepStats | None:
        """Returns the statistics of the gradients that were applied."""
        step, self._stride = self._step, updates
        assert step.carried is not None
        step.carried.end_step(starts_at_snapshot=self._has_snapshot)
        step.stats, step.has_updated = merged([stage.stats for stage in step.stages]), False
        applied = [stage.stats for stage in step.stages if not stage.is_left_out]
        return step.stats if len(applied) == len(step.stages) else merged(applied) if applied else None

    def judge(self, attempt: Attempt) -> StepStats | None:
        if not self._is_staged:
            return super().judge(attempt)
        step, kept, self._kept = self._step, self._kept, None
        if put_back_late := self._put_back_late if self.is_within else None:
            self._put_back_late = None
            put_back_late()
        if kept and self._is_as_kept(attempt, kept):
            stage = kept.stage
            kept.put_back_generators()
            if stage.is_skipped:
                self._executor.discard_stage(step, stage)
        else:
            self._is_disputed = kept is not None
            super().judge(attempt)
            assert step.stats is not None
            stage = Stage(step.stats, step.skipped, step.is_left_to_scaler)
            step.skipped = step.is_left_to_scaler = self._is_disputed = False
        if self.is_within:
            step.stages.append(stage)
            self._mismatches = 0
        else:
            assert step.fingerprint is not None
            self._kept = _Kept(stage, step.fingerprint, self._executor.note_generators())
        step.fingerprint = None
        return None if stage.is_left_out else stage.stats

    def _is_as_kept(self, attempt: Attempt, kept: _Kept) -> bool:
        if self._collectives.any(attempt.changed or self._consensus.damage):
            return False
        found = self._executor.fingerprint(self._step, attempt.stats)
        if self._tolerance.agreements(found, [kept.fingerprint])[0]:
            return True
        self._mismatches += 1
        if self._mismatches >= MOST_ATTEMPTS:
            self._conclude(self._loop.step, "its last run differed from its replays", Evidence(no_two_agree=True))
        return False

    def _make_way(self, inquiry: Inquiry) -> None:
        if self._is_staged and self.is_within:
            self._step.fingerprint = self._executor.fingerprint(self._step, inquiry.attempt.stats)
            self._paused, alarm = inquiry, inquiry.findings.alarm
            self._reason = alarm.reason if alarm else _FOR_A_REPLAY
            raise Interrupted

    # Running it again.

    def lead_up(self) -> None:
        """Runs the open window up to its last micro-batch, which the loop then runs on ``last_batch``."""
        self._find_start_of_step()
        present, late = self._python_state.capture(), self._attributes.late

        def put_back_late() -> None:
            for cell in self._python_state.unchanged(late):
                cell.write(present.cells.get(cell))

        self._put_back_late = put_back_late if late else None
        if self.stages.are_several and not self.has_updated and self._is_audit_due():
            self._executor.at_start_of_window = self._take_snapshot  # the later stages will run again too
        while changed := self._go_to_last():
            self._repair(changed)

    def _go_to_last(self) -> list[str]:
        with self._executor.excursion():
            changed = self._replay.run_again(self._executor.lead_up).changed
        last = self._step.micro_batches[-1]
        self._python_state.restore(last.python_state, within_window=True)
        self.last_batch = last.batch.fresh_copy()
        return changed

    @property
    def _has_snapshot(self) -> bool:
        return any(snapshot.step == self._step.number for snapshot in self.snapshots.kept)

    def _find_start_of_step(self) -> None:
        super()._find_start_of_step()
        if self.has_updated and not self._has_snapshot:
            self._return_to_start()

    def _return_to_start(self) -> Attempt | None:
        """Only a rollback leads back past an update. A snapshot on the way spares the attempts another."""
        self._health.damage()
        self._executor.at_start_of_window = self._take_snapshot
        try:
            return self._examine_from(None, self._step.number, self._reason).attempt
        finally:
            self._executor.at_start_of_window = None

    def _take_snapshot(self) -> None:
        if self._has_snapshot:
            return
        self._verifier.accept()
        try:
            self.snapshots.take(self._step.number, self._verifier.sums.by_name())
            self._sink.count("snapshots")
        except (OSError, UnsupportedSetup):
            pass  # each attempt starts from the older one
        if not self._collectives.all(self._has_snapshot) and self._has_snapshot:
            self.snapshots.drop(self.snapshots.kept[-1])
        self._log.past = self._log.since(self.snapshots.kept[0].step)

    def _replace_incomparable(self, inquiry: Inquiry) -> bool:
        """Noise compounds on the way from a snapshot, so no replay would agree with the first attempt."""
        if not (self.has_updated and self._tolerance.is_present) or self._has_snapshot:
            return False
        first, alarm = self._step.fingerprint, inquiry.findings.alarm
        inquiry.attempt = self._return_to_start() or inquiry.attempt
        assert first is not None and self._step.fingerprint is not None
        is_far = first.is_far_from(self._step.fingerprint)
        if alarm and alarm.severe and self._collectives.any(is_far):
            inquiry.found_fault = True
            self._attribution.note_ranks([] if alarm.rank is None else [alarm.rank])
            self._conclude(inquiry.step, alarm.reason, Evidence(one_differs=True))
        else:
            message = f"step {inquiry.step} ran again from a snapshot, where noise leaves no way to compare it."
            self._sink.event(Outvoted(message=message))
        return True

    def retry_pass(self, error: Exception) -> Attempt | None:
        if self.has_updated:
            self._verifier.accept()  # the update is no damage, and a snapshot will take it back
        return super().retry_pass(error)

    def _give_up(self, message: str, outcome: Outcome | None, *, persistent: bool = False) -> NoReturn:
        try:
            super()._give_up(message, outcome, persistent=persistent)
        except StepDown:
            if self._is_staged and self._log.running and not self.is_within:  # the step has yet to be finished
                self._step.has_updated &= bool(self.snapshots.kept)
                self._go_to_last()
            raise
