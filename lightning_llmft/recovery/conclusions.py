"""What follows from evidence: an incident, then a probation or a stop."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from lightning_llmft.engine.events import RecoveryOff
from lightning_llmft.engine.policy import AlarmPolicy, StepDown, Trouble, Unrepeatable, unrepeatable
from lightning_llmft.errors import LLMFTWarning, UnrecoverableFault, UnrepeatableStep
from lightning_llmft.pytorch.devices import is_lost
from lightning_llmft.records import Action, Grade, Verdict
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.incidents import Incidents
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.state import PythonState
from lightning_llmft.recovery.requests import Requests, recipes_difference
from lightning_llmft.recovery.rollback import Outcome, Rollback
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.verdict import Evidence, decide
from lightning_llmft.text import listed


class RecoveryOptions(NamedTuple):
    """See ``DualRecovery``."""

    audit_every: int | None
    probation: int
    max_skips: int
    warn_only: bool


@dataclass(eq=False)
class Conclusions(AlarmPolicy):
    """The lowest of ``RecoveryPolicy``'s layers. Each knows only those below it."""

    _options: RecoveryOptions
    _python_state: PythonState
    _attributes: AttributeWatch
    _log: StepLog
    snapshots: Snapshots
    _executor: Executor
    _rollback: Rollback
    _incidents: Incidents
    _fallback: Callable[[], AlarmPolicy]

    def __post_init__(self) -> None:
        self._collectives, self._sampling = self._loop.collectives, self._monitor.sampling
        self._repairing = ""
        # Of the current probation: whether it has had a second fault or a wrong operator, and its look-back.
        self._errs_often = self._has_looked_back = self._owes_look_back = False

    def _conclude(
        self, step: int, reason: str, evidence: Evidence, outcome: Outcome | None = None, ranks: list[int] | None = None
    ) -> None:
        """``ranks`` are at fault, if that is known apart from the other evidence."""
        # A callback's flag is how people make a fault of their own strike once. That is no news after a repair.
        doubtful = decide(evidence)[0] == Verdict.PERSISTENT or (outcome and outcome.unexplained is not None)
        unregistered = self._unregistered() if doubtful else self._executor.moved_generators
        may_be_drawn = evidence.rerun_is_faulty and self._collectives.any(self._executor.has_drawn_from_variable)
        if evidence.no_two_agree or evidence.two_results_repeat or may_be_drawn:
            self._refuse_if_recipe_varies(outcome)
        incident = self._incidents.reach(
            step,
            reason,
            evidence,
            outcome,
            unregistered,
            ranks,
            0 if self._sampling.is_on_probation else self._options.probation,
        )
        self._sink.incident(incident)
        if incident.evidence == Grade.PROOF and (files := self._attribution.files):
            files.leave(step, reason, self._incidents.places, of_operator=ranks is not None)
        if incident.action == Action.STOP:
            if not evidence.state_is_finite:
                self._health.damage()
                outcome = replace(outcome or Outcome(), start=None)
            self._give_up(incident.message, outcome, persistent=incident.verdict == Verdict.PERSISTENT)
        if incident.evidence != Grade.NONE and self._options.probation:
            is_new = self._start_probation()
            self._errs_often |= not is_new or ranks is not None
            self._owes_look_back = not self._has_looked_back

    def _refuse_if_recipe_varies(self, outcome: Outcome | None) -> None:
        """Attempts that all differ blame a device only if the recipe asked the same of it each time."""
        if moved := self._executor.moved_generators:
            cause = f"it draws from a private generator, {listed(moved)}"
        elif not (cause := self._trace_difference(outcome)):
            return
        refusal = Unrepeatable(f"{cause}. Register what it reads there with DualRecovery(track=[...])")
        message = unrepeatable(self._loop.step, refusal)
        if self._options.warn_only:
            self._give_up(message, outcome)
        self._return_to_good_state(outcome)
        raise UnrepeatableStep(*self._save_last_good(message))

    def _trace_difference(self, outcome: Outcome | None) -> str:
        step = self._log.current if self._health.is_good else outcome.varied if outcome else None
        if step is None or self._collectives.any(step.has_edits_within):
            return ""
        traces = [Requests(self._loop.state.index().storages) for _ in range(2)]
        with self._executor.excursion():
            for trace in traces:
                self._executor.run_within(trace, step)
        found = self._collectives.gather(recipes_difference(*traces))
        return "" if None in found else next(filter(None, found), "")

    def give_up(self, cause: Unrepeatable | Trouble) -> NoReturn:
        collectives, step = self._collectives, self._present_step()
        is_harmless = isinstance(cause, Trouble) and self._health.is_good
        if is_harmless or not collectives.is_alone or is_lost(collectives.device):  # other ranks may never come
            super().give_up(cause)
        self._return_to_good_state(None)
        if isinstance(cause, Unrepeatable):
            raise UnrepeatableStep(*self._save_last_good(unrepeatable(step, cause))) from None
        found = f"{self._repairing}, and " if self._repairing else ""
        message = f"step {step}: {found}running earlier steps again raised {cause.error!r}."
        raise UnrecoverableFault(*self._save_last_good(message)) from cause.error

    def _present_step(self) -> int:
        """The loop's own counter may be rewound."""
        log = self._log
        return log.current.number if log.current else log.past[-1].number + 1 if log.past else self._loop.step

    def _give_up(self, message: str, outcome: Outcome | None, *, persistent: bool = False) -> NoReturn:
        if not self._options.warn_only:
            self._return_to_good_state(outcome)
            self._stop(message, persistent=persistent)
        self._rollback.return_to_present()
        message += ' Going on with detection alone, because `on_unrecoverable` is "warn".'
        self._sink.event(RecoveryOff(message))
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        raise StepDown(self._fallback())

    def _return_to_good_state(self, outcome: Outcome | None) -> None:
        """Leaves tensors, counters and the scheduler at the start of a step, ready to be saved."""
        log = self._log
        steps = [log.current] if log.current else []
        if self._health.is_good and steps and steps[0].has_updated:
            self._health.damage()
        if self._health.is_good:
            if steps and steps[0].own_values:
                steps[0].own_values.put_back()
        elif snapshot := self._rollback.restore(outcome.start if outcome else None):
            steps = log.since(snapshot.step) + steps
            # A stuck bit does not take the restored value. Of whole replicas, only rank 0's is saved.
            is_saved = self._collectives.rank == 0 or not self._loop.parallelism.has_whole_replicas
            is_whole = self._collectives.all(not is_saved or self.snapshots.is_live(snapshot))
            self._health.arrive() if is_whole else self._health.damage()
        else:
            return
        if steps:
            self._python_state.restore(steps[0].micro_batches[0].python_state)

    def _start_probation(self) -> bool:
        if is_new := not self._sampling.is_on_probation:
            self._errs_often = self._has_looked_back = False
        self._sampling.start_probation(self._options.probation)
        return is_new

    def _unregistered(self) -> list[str]:
        return self._executor.moved_generators + self._attributes.not_rewound
