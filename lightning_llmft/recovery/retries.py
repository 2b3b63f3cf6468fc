"""A step that raises. Faults often show that way: as a failed NaN check, a bad index or an illegal address."""

from collections import deque

from lightning_llmft.engine.events import Retried
from lightning_llmft.engine.monitor import Attempt
from lightning_llmft.engine.policy import Trouble
from lightning_llmft.errors import UnrecoverableFault
from lightning_llmft.recovery.inquiry import SKIP_WINDOW, StepInquiry
from lightning_llmft.recovery.verdict import Evidence

# So many errors that show no sign of a fault are got over within ``SKIP_WINDOW`` steps. The next one stands.
_MOST_UNEXPLAINED = 3


class Retries(StepInquiry):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._unexplained: deque[int] = deque(maxlen=_MOST_UNEXPLAINED)

    def retry_pass(self, error: Exception) -> Attempt | None:
        step = self._log.current
        assert step is not None
        self._incidents.start_clock()
        self.snapshots.finish_copies()
        self._attributes.learn()
        first, found_before = self._monitor.observe(), self._incidents.count
        self._consensus.damage += first.changed
        step.micro_batches[-1].error = error
        try:
            self.review()
            is_explained = self._incidents.count > found_before
            self._find_start_of_step()
            with self._executor.excursion():
                attempt = self._replay.run_again()
        except Trouble:
            if not self._health.is_good:
                raise
            return None
        finally:
            step.micro_batches[-1].error = None
        if self._executor.has_raised_again:
            self._consensus.damage += attempt.changed
            return None
        if not is_explained and (ranks := self._ranks_with_struck_output(first.stats, attempt.stats)):
            self._attribution.note_ranks(ranks)
            self._conclude(step.number, f"the pass raised {error!r}", Evidence(one_differs=True))
        elif not self._get_over(step.number, error, is_explained):
            return None
        if len(attempt.stats.losses) < len(step.micro_batches) - sum(bool(one.dropped) for one in step.micro_batches):
            self._log.note_dropped()
        return attempt

    def retry_update(self, error: Exception) -> bool:
        step = self._log.current
        assert step is not None
        self._incidents.start_clock()
        self._return_to_verdict(error)
        if not self._has_patience(step.number):
            return False
        try:
            with self._executor.excursion():
                assert step.own_values is not None
                step.own_values.put_back()
                self._executor.watch_update()
                self._executor.window(rewind=True, update=True)
        except Trouble:
            self._return_to_verdict(error)
            return False
        return self._get_over(step.number, error, is_explained=False)

    def _return_to_verdict(self, error: Exception) -> None:
        """Takes back what the update has written."""
        step, self._repairing = self._present_step(), f"the update raised {error!r}"
        self._health.damage()
        outcome = self._rollback.run(None, [])
        if outcome.evidence.state_is_wrong or not self._health.is_good:
            self._conclude(step, self._repairing, outcome.evidence, outcome)
        self._repairing = ""

    def _has_patience(self, step: int) -> bool:
        return sum(earlier > step - SKIP_WINDOW for earlier in self._unexplained) < _MOST_UNEXPLAINED

    def _get_over(self, step: int, error: Exception, is_explained: bool) -> bool:
        if not (is_explained or self._has_patience(step)):
            return False
        message = f"step {step}: it raised {error!r}, and passed when it was tried again."
        if not is_explained:
            self._unexplained.append(step)
            message += " No device is blamed, since code can do that too."
        self._sink.event(Retried(repr(error), message=message))
        return True

    def salvage(self, error: BaseException) -> None:
        if not self._collectives.is_alone:
            return
        log, message = self._log, f"step {self._present_step()}: the device answers no more, after {error!r}."
        if snapshot := self.snapshots.restore_on_host():
            if steps := log.since(snapshot.step) + ([log.current] if log.current else []):
                self._python_state.restore(steps[0].micro_batches[0].python_state, without_device=True)
            self._health.rewind()
            self._health.arrive()
        raise UnrecoverableFault(*self._save_last_good(message)) from error
