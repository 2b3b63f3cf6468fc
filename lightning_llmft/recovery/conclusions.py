"""What follows from evidence: an incident, then a probation or a stop."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from lightning_llmft.engine.events import RecoveryOff
from lightning_llmft.engine.policy import AlarmPolicy, StepDown
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.records import Action, Grade, Verdict
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.incidents import Incidents
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.state import PythonState
from lightning_llmft.recovery.rollback import Outcome, Rollback
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.verdict import Evidence, decide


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
        # Of the current probation: whether it has had a second fault or a wrong operator, and its look-back.
        self._errs_often = self._has_looked_back = self._owes_look_back = False

    def _conclude(
        self, step: int, reason: str, evidence: Evidence, outcome: Outcome | None = None, ranks: list[int] | None = None
    ) -> None:
        """``ranks`` are at fault, if that is known apart from the other evidence."""
        # A callback's flag is how people make a fault of their own strike once. That is no news after a repair.
        doubtful = decide(evidence)[0] == Verdict.PERSISTENT or (outcome and outcome.unexplained is not None)
        unregistered = (
            self._unregistered() + self._python_state.iterators() if doubtful else self._executor.moved_generators
        )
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
        if incident.action == Action.STOP:
            if not evidence.state_is_finite:
                self._health.damage()
                outcome = replace(outcome or Outcome(), start=None)
            self._give_up(incident.message, outcome, persistent=incident.verdict == Verdict.PERSISTENT)
        if incident.evidence != Grade.NONE and self._options.probation:
            is_new = self._start_probation()
            self._errs_often |= not is_new or ranks is not None
            self._owes_look_back = not self._has_looked_back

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
