"""What answers the engine's alarms, and the policy that runs nothing again: it reports, or stops."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from lightning_llmft import run_notes
from lightning_llmft.engine.attribution import FaultAttribution, described
from lightning_llmft.engine.between_steps import Changes
from lightning_llmft.engine.consensus import Consensus, Findings
from lightning_llmft.engine.events import SelfUpdating, Stop
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor, checksum_alarm, divergence_alarm, operator_alarm
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.errors import UnrecoverableFault, UnrepeatableStep
from lightning_llmft.io.phases import phase
from lightning_llmft.measure.copies import TensorCopies
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.offloading import computing_devices
from lightning_llmft.pytorch.registers import global_generators
from lightning_llmft.records import Alarm
from lightning_llmft.text import listed

# This many alarms in a row are a new normal, such as other data, and enter the history.
_NEW_REGIME = 4
# Without a replay, only alarms this close to the threshold may raise it, or a failing chip would hide itself.
_PRESUMED_FALSE = 4.0
# A tensor that changes in this many steps in a row is no longer reported.
_REPEATED_CHANGES = 3


class StepDown(Exception):
    """Raised by a policy that cannot go on, so that ``successor`` takes its place."""

    def __init__(self, successor: "AlarmPolicy") -> None:
        self.successor = successor


class Unrepeatable(BaseException):
    """Says why a step cannot run again. Not an ``Exception``, so that user code lets it through."""


class Trouble(Exception):
    """A pass that had run well has raised ``error`` when it ran again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(eq=False)
class AlarmPolicy(ABC):
    recovers: ClassVar[bool] = False

    _loop: Loop
    _sink: Sink
    _verifier: StateVerifier
    _health: Health
    _monitor: Monitor
    _consensus: Consensus
    _attribution: FaultAttribution

    @abstractmethod
    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None: ...

    @abstractmethod
    def judge(self, attempt: Attempt) -> StepStats | None:
        """The gradients are complete. Returns the statistics of those to apply, or ``None`` to skip the update."""

    @abstractmethod
    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        """If it ended a step, the new state has its checksums."""

    @abstractmethod
    def review(self) -> None:
        """Answers what has been found about the state. Every rank must call it."""

    @property
    def is_cautious(self) -> bool:
        """Whether the ranks also meet before and after each run of user code."""
        return False

    def wants_verified_state(self) -> bool:
        """Whether all of the state must be checked before the next micro-batch begins."""
        return False

    def before_user_code(self, *, thorough: bool) -> None:
        return

    def after_user_code(self) -> None:
        return

    def note_changes(self, changes: Changes) -> None:
        """To the tensors, while user code ran."""
        self._consensus.damage += changes.damage

    def note_late_edits(self, edits: list[str]) -> None:
        """They were made before the open window began."""
        return

    def end_pass(self, *, is_dropped: bool) -> None:
        """``is_dropped`` if the recipe has ended this micro-batch without a loss."""
        return

    def retry_pass(self, error: Exception) -> Attempt | None:
        """The open window as it ran again, or ``None`` if ``error`` stands."""
        return None

    def retry_update(self, error: Exception) -> bool:
        """Returns whether the update is done after all."""
        return False

    def salvage(self, error: BaseException) -> None:
        """The device answers no more."""
        return

    def give_up(self, cause: Unrepeatable | Trouble) -> NoReturn:
        if isinstance(cause, Trouble):
            raise cause.error from None
        raise UnrepeatableStep(unrepeatable(self._loop.step, cause)) from None

    def close(self) -> None:
        return

    def _located(self, alarm: Alarm) -> Alarm:
        ranks = self._attribution.peek(self._verifier.self_updating)
        if self._loop.collectives.is_alone or len(ranks) != 1:
            return alarm
        return replace(alarm, rank=ranks[0], reason=f"on rank {ranks[0]}, {alarm.reason}")

    def _operator_alarms(self, findings: Findings) -> dict[int, Alarm]:
        """By rank. They name the device, since nothing else can have done that."""
        collectives, alarms = self._loop.collectives, {}
        if not findings.wrong_results:
            return {}
        self._attribution.note_operators(findings.wrong_results.get(collectives.rank, ()))
        places = self._attribution.places(of_operators=True)
        for rank, results in findings.wrong_results.items():
            alarm = operator_alarm(self._loop.step, results)
            where = f"on {described(places[rank], rank)}"
            alarms[rank] = replace(
                alarm, reason=f"{where}, {alarm.reason}", rank=None if collectives.is_alone else rank
            )
        return alarms

    def _adopt(self, names: list[str]) -> None:
        self._verifier.adopt(names)
        self._tell_adopted(names)

    def _tell_adopted(self, names: list[str]) -> None:
        if names:
            when = " in the steps that do" * all(map(self._verifier.own_changes.is_guarded, names))
            message = f"the recipe changes {listed(names)} during its steps, so checksums leave that alone{when}."
            self._sink.event(SelfUpdating(names, message=f"step {self._loop.step}: {message}"))

    def _stop(self, message: str, *, persistent: bool = False) -> NoReturn:
        error = UnrecoverableFault(*self._save_last_good(message), persistent=persistent)
        if persistent:
            run_notes.leave("bad_device", str(error))  # a launcher turns the exit code into 1
        raise error

    def _save_last_good(self, message: str) -> tuple[str, Path | None]:
        loop, checkpoint = self._loop, None
        if not self._health.is_good:
            message += " No good state is left to save; resume from an earlier checkpoint."
        else:
            try:
                loop.parallelism.prepare_to_save(loop.state.optimizers)
                with phase("checkpoint"):
                    checkpoint = loop.save_checkpoint()
                message += f" The last good state, before step {loop.step}, is in {checkpoint}."
            except Exception as error:  # whatever went wrong here must not hide why the run stops
                message += f" The last good state could not be saved: {error}."
        self._sink.event(Stop(message, None if checkpoint is None else str(checkpoint)))
        return message, checkpoint


def unrepeatable(step: int, cause: Unrepeatable) -> str:
    return f"step {step}: DualRecovery cannot run a step again, since {cause}. FaultDetector alone needs no replay."


@dataclass(eq=False)
class ReportOnly(AlarmPolicy):
    _stop_on_alarm: bool = False

    def __post_init__(self) -> None:
        self._alarms_in_a_row = 0
        self._changes_in_a_row: Counter[str] = Counter()
        self._changed_in_step: set[str] = set()
        self._first_step = True
        self._rewind: Callable[[], None] | None = None

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None:
        if self._stop_on_alarm and self._rewind is None:
            self._rewind = self._start_of_step()

    def _start_of_step(self) -> Callable[[], None]:
        """What a pass changes, so that a stop can save the state from before it."""
        state, names = self._loop.state, self._verifier.self_updating
        if self._first_step:
            names = {name for name, slot in state.slots().items() if slot.kind == "buffer"}
        copies = TensorCopies(state, names, on_host=False)
        devices = {device := self._loop.collectives.device, *computing_devices(state.model, device)}
        generators = [(register, register.read()) for register in global_generators(devices)]

        def rewind() -> None:
            copies.put_back()
            for register, value in generators:
                register.write(value)

        return rewind

    def judge(self, attempt: Attempt) -> StepStats | None:
        step, findings = self._loop.step, self._consensus.confer(attempt)
        features, stats, alarm = findings.features, findings.stats, findings.alarm
        assert features is not None and stats is not None
        self._answer(findings)
        self._alarms_in_a_row = self._alarms_in_a_row + 1 if alarm else 0
        if alarm:
            self._report(alarm)
        if not (findings.concern_state or (alarm and alarm.score > _PRESUMED_FALSE)):
            self._monitor.calibrate(step, features, stats, alarm)
        if not alarm or self._alarms_in_a_row >= _NEW_REGIME:
            self._monitor.accept(step, features, stats)
        return stats

    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        if ends_step:
            self._first_step, self._rewind = False, None
            self._changes_in_a_row = Counter({name: self._changes_in_a_row[name] + 1 for name in self._changed_in_step})
            self._changed_in_step = set()

    def review(self) -> None:
        self._answer(self._consensus.confer())

    def _answer(self, findings: Findings) -> None:
        replicas = self._consensus.replicas
        meant = replicas.may_be_meant(findings.diverged)
        replicas.set_apart(meant, meant=True)
        # Nothing here heals a replica, so it would be reported at every step.
        replicas.set_apart(findings.changed + findings.diverged, meant=False)
        for rank, alarm in self._operator_alarms(findings).items():
            self._report(alarm, proven_on=rank)
        if findings.changed:
            self._report_changes(findings.changed)
        if diverged := [name for name in findings.diverged if name not in meant]:
            self._report(self._located(divergence_alarm(self._loop.step, diverged)))
        if findings.late:
            self._monitor.dismiss(findings.late)
            self._report(findings.late)
            self.review()

    def _report_changes(self, names: list[str]) -> None:
        step, slots, known = self._loop.step, self._loop.state.slots(), set(self._verifier.accepted.sums.result().names)
        # Lazy modules make their parameters in the first forward pass. A flipped bit makes no tensor.
        born = {name for name, slot in slots.items() if slot.kind == "parameter" and name not in known}
        names = [name for name in names if name not in born]
        # Without a replay, only the first step can show which buffers the recipe updates itself.
        own = [name for name in names if self._first_step and (name not in slots or slots[name].kind == "buffer")]
        repeated = [name for name in names if self._changes_in_a_row[name] + 1 >= _REPEATED_CHANGES]
        self._adopt(own)
        self._changed_in_step.update(names)
        if faults := [name for name in names if name not in own]:
            self._report(self._located(checksum_alarm(step, faults)))
        if repeated:
            self._verifier.self_updating.update(repeated)
            message = (
                f"step {step}: {listed(repeated)} changed in {_REPEATED_CHANGES} steps in a row and will not be "
                "reported again. Either a bit is stuck, or the recipe does this itself; then pass "
                "FaultDetector(self_updating=[...])."
            )
            self._sink.event(SelfUpdating(repeated, message=message))

    def _report(self, alarm: Alarm, proven_on: int | None = None) -> None:
        self._sink.alarm(alarm, show=alarm.severe)
        if proven_on is not None and (files := self._attribution.files):
            place = self._attribution.places(of_operators=True)[proven_on]
            files.leave(alarm.step, alarm.reason, {proven_on: place}, of_operator=True)
        if self._stop_on_alarm and alarm.severe:
            # Only a suspect gradient leaves the weights above suspicion.
            if alarm.kind not in ("statistics", "non_finite", "operator", "recompute"):
                self._health.damage()
            if self._rewind:
                self._rewind()
            self._stop(f"step {alarm.step}: {alarm.reason}. Stopped, because `stop_on_alarm` is set.")
