"""What the engine does about alarms when it cannot run anything again: report, or stop."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from lightning_llmft.engine.council import Council, Findings
from lightning_llmft.engine.monitor import Attempt, Monitor, checksum_alarm, divergence_alarm
from lightning_llmft.engine.seal import Values
from lightning_llmft.errors import UnrecoverableFault
from lightning_llmft.io.phases import phase
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import Alarm
from lightning_llmft.recovery.registers import global_generators
from lightning_llmft.text import listed

# This many alarms in a row are a new normal, such as other data, and enter the history.
_NEW_REGIME = 4
# Without a replay, only alarms this close to the threshold may raise it, or a failing chip would hide itself.
_PRESUMED_FALSE = 4.0
# A tensor that changes in this many steps in a row is no longer reported.
_REPEATED_CHANGES = 3


class Watcher:
    """Also the interface between the engine and whatever answers its alarms."""

    def __init__(self, monitor: Monitor, *, stop_on_alarm: bool = False, council: Council | None = None) -> None:
        self.monitor = monitor
        self.council = council or Council(monitor)
        self.loop, self.sink, self.guard = monitor.loop, monitor.sink, monitor.guard
        self._stop_on_alarm = stop_on_alarm
        self._alarms_in_a_row = 0
        self._changes_in_a_row: Counter[str] = Counter()
        self._changed_in_step: set[str] = set()
        self._first_step = True
        self._rewind: Callable[[], None] | None = None

    @property
    def is_cautious(self) -> bool:
        """Whether the ranks also meet before and after each gap."""
        return False

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None:
        """The state is sealed and the micro-batch is about to run."""
        if self._stop_on_alarm and self._rewind is None:
            self._rewind = self._start_of_step()

    def _start_of_step(self) -> Callable[[], None]:
        """What a pass changes, so that a stop can save the state from before it."""
        buffers = [name for name, slot in self.loop.state.model_slots().items() if slot.kind == "buffer"]
        values = Values(self.loop.state, buffers if self._first_step else self.guard.self_updating, on_host=False)
        generators = [(register, register.read()) for register in global_generators({self.loop.collectives.device})]

        def rewind() -> None:
            values.put_back()
            for register, state in generators:
                register.write(state)

        return rewind

    def judge(self, attempt: Attempt) -> StepStats | None:
        """The gradients are complete. Returns the reading of those to apply, or ``None`` to skip the update."""
        step, findings = self.loop.step, self.council.confer(attempt)
        features, reading, alarm = findings.features, findings.reading, findings.alarm
        assert features is not None and reading is not None
        self._answer(findings)
        self._alarms_in_a_row = self._alarms_in_a_row + 1 if alarm else 0
        if alarm:
            self._report(alarm)
        if not (findings.concern_state or (alarm and alarm.score > _PRESUMED_FALSE)):
            self.monitor.calibrate(step, features, reading, alarm)
        if not alarm or self._alarms_in_a_row >= _NEW_REGIME:
            self.monitor.accept(step, features, reading)
        return reading

    def review(self) -> None:
        """Answers what has been found about the state. Every rank must call it."""
        self._answer(self.council.confer())

    def _answer(self, findings: Findings) -> None:
        replicas = self.council.replicas
        meant = replicas.may_be_meant(findings.diverged)
        replicas.set_apart(meant, meant=True)
        # Nothing here heals a replica, so it would be reported at every step.
        replicas.set_apart(findings.changed + findings.diverged, meant=False)
        if findings.changed:
            self.on_corruption(findings.changed)
        if diverged := [name for name in findings.diverged if name not in meant]:
            self._report(self._located(divergence_alarm(self.loop.step, diverged)))
        if findings.late:
            self.monitor.dismiss(findings.late)
            self._report(findings.late)
            self.review()

    def _located(self, alarm: Alarm) -> Alarm:
        ranks = self.monitor.blame.peek(self.guard.self_updating)
        if self.loop.collectives.is_alone or len(ranks) != 1:
            return alarm
        return replace(alarm, rank=ranks[0], reason=f"on rank {ranks[0]}, {alarm.reason}")

    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        """The micro-batch is over. If it ended a step, the new state is sealed."""
        if ends_step:
            self._first_step, self._rewind = False, None
            self._changes_in_a_row = Counter({name: self._changes_in_a_row[name] + 1 for name in self._changed_in_step})
            self._changed_in_step = set()

    def wants_verified_state(self) -> bool:
        """Whether the state must be checked before the next micro-batch begins."""
        return False

    def open_gap(self) -> None:
        """User code is about to run."""

    def close_gap(self, edits: list[str], flips: list[str]) -> None:
        """User code has run. The state is sealed again afterwards."""
        self.council.damage += flips

    def on_corruption(self, names: list[str]) -> None:
        slots, sealed = self.loop.state.slots(), self.guard.seal.sums.result()
        # Lazy modules make their parameters in the first forward pass. A flipped bit makes no tensor.
        born = {name for name, slot in slots.items() if slot.kind == "parameter" and name not in sealed}
        names = [name for name in names if name not in born]
        # Without a replay, only the first step can show which buffers the recipe updates itself.
        own = [name for name in names if self._first_step and (name not in slots or slots[name].kind == "buffer")]
        repeated = [name for name in names if self._changes_in_a_row[name] + 1 >= _REPEATED_CHANGES]
        self.adopt(own)
        self._changed_in_step.update(names)
        if faults := [name for name in names if name not in own]:
            self._report(self._located(checksum_alarm(self.loop.step, faults)))
        if repeated:
            self.guard.self_updating.update(repeated)
            self.sink.event(
                "self_updating",
                f"step {self.loop.step}: {listed(repeated)} changed in {_REPEATED_CHANGES} steps in a row and "
                "will not be reported again. Either a bit is stuck, or the recipe does this itself; then pass "
                "FaultDetector(self_updating=[...]).",
                tensors=repeated,
            )

    def adopt(self, names: list[str]) -> None:
        if names:
            self.guard.self_updating.update(names)
            message = f"the recipe changes {listed(names)} during its steps, so checksums leave that alone."
            self.sink.event("self_updating", f"step {self.loop.step}: {message}", tensors=names)

    def close(self) -> None:
        pass

    def _report(self, alarm: Alarm) -> None:
        self.sink.alarm(alarm, show=alarm.severe)
        if self._stop_on_alarm and alarm.severe:
            # Only a suspect gradient leaves the weights above suspicion.
            self.guard.trusted = alarm.kind in ("statistics", "non_finite")
            if self._rewind:
                self._rewind()
            self.stop(f"step {alarm.step}: {alarm.reason}. Stopped, because `stop_on_alarm` is set.")

    def stop(self, message: str, *, persistent: bool = False) -> NoReturn:
        checkpoint = None
        if not self.guard.trusted:
            message += " No good state is left to save; resume from an earlier checkpoint."
        else:
            try:
                self.loop.parallelism.prepare_to_save(self.loop.state.optimizers)
                with phase("checkpoint"):
                    checkpoint = self.loop.save_checkpoint()
                message += f" The last good state, before step {self.loop.step}, is in {checkpoint}."
            except Exception as error:  # whatever went wrong here must not hide why the run stops
                message += f" The last good state could not be saved: {error}."
        self.sink.event("stop", None, cause=message, checkpoint=checkpoint and str(checkpoint))
        raise UnrecoverableFault(message, checkpoint, persistent=persistent)
