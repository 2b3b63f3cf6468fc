"""Running recorded steps again, and coming back to the present afterwards."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.events import NotRewound, Retried
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.policy import Trouble
from lightning_llmft.engine.ports import Sink
from lightning_llmft.engine.stages import Stages, merged
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.errors import LLMFTError
from lightning_llmft.measure.copies import TensorCopies
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.devices import free_memory, is_lost, is_out_of_memory
from lightning_llmft.pytorch.registers import GENERATORS
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.fingerprint import Fingerprint
from lightning_llmft.recovery.ports import AfterBackward, LossFilter, RepeatableLoop
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.cells import NOTHING, Changes
from lightning_llmft.recovery.python_state.iterators import Place, tripwires
from lightning_llmft.recovery.python_state.saved import Saved
from lightning_llmft.recovery.python_state.state import Captured, PythonState
from lightning_llmft.recovery.step_log import MicroBatch, Stage, Step, StepLog
from lightning_llmft.recovery.trace import Trace
from lightning_llmft.text import listed

# A loss of exactly 0 that is this large in a replay is no round-off.
_CLEARLY_NOT_ZERO = 1e-3


class Borrowed(NamedTuple):
    """Another rank's micro-batch, with the states of its global generators."""

    batch: RetainedBatch
    generators: list[Any]


@dataclass(eq=False)
class Executor:
    """Runs recorded micro-batches again: for a replay, a rollback, another rank, or a campaign's trial.

    Attributes:
        moved_generators: Unregistered generators that the last excursion drew from.
        has_raised_again: Whether a micro-batch that is being tried again did so in its last pass.
        at_start_of_window: Called once, when the state is next as the open window found it.
    """

    _loop: RepeatableLoop
    _sink: Sink
    _probes: Probes
    _verifier: StateVerifier
    _health: Health
    _monitor: Monitor
    _attribution: FaultAttribution
    _log: StepLog
    _python_state: PythonState
    _attributes: AttributeWatch
    _updates: UpdateCheck

    def __post_init__(self) -> None:
        self.moved_generators: list[str] = []
        self.has_drawn_from_variable = False
        self.has_raised_again = self._has_excused = self._has_dropped = False
        self._iterators: list[Place] = []
        self._told: set[str] = set()
        self.stages = Stages(self._loop, self._probes, self._verifier, self._monitor, self._updates)
        self.at_start_of_window: Callable[[], None] | None = None
        self._present: tuple[Captured, Changes] | None = None

    @property
    def loop(self) -> RepeatableLoop:
        return self._loop

    @property
    def is_stranded(self) -> bool:
        """Whether an excursion ended without finding its way back to the present."""
        return self._present is not None

    @contextmanager
    def excursion(self) -> Iterator[None]:
        """Surrounds every re-execution. Afterwards the loop stands where it stood, with the new results."""
        python_state, log = self._python_state, self._log
        if self._present is None:
            self._attributes.learn_late()
            present = python_state.capture()
            set_between = python_state.differences(log.cells_after_pass, present.cells)
            late = self._attributes.late
            self._present = present, {cell: within for cell, within in set_between.items() if cell not in late}
        present, set_between = self._present
        (generators, variables), self._iterators = python_state.not_rewound(), python_state.iterators()
        self._has_excused = self._has_dropped = False
        self._loop.parallelism.reshard()
        with self._loop.reexecuting():
            yield
        self._note_advanced(generators, variables)
        if not self._health.is_good:
            return
        self._present = None
        # What the steps did not change again was changed between them.
        for cell in python_state.unchanged(self._attributes.late):
            cell.write(present.cells.get(cell))
        if log.running:
            return
        log.cells_after_pass = python_state.read_cells(NOTHING)
        python_state.restore(present, only=set_between, within_window=log.current is not None)
        for edit in log.edits:
            edit.put_back()
        if log.edits:
            self._verifier.accept()

    def _note_advanced(self, generators: dict[str, bytes], variables: dict[str, Saved]) -> None:
        generators_now, variables_now = self._python_state.not_rewound()
        self.moved_generators = self._loop.collectives.union(
            name for name, now in generators_now.items() if generators.get(name, now) != now
        )
        moved = [name for name, now in variables_now.items() if not variables.get(name, now).is_like(now)]
        self.has_drawn_from_variable = any(isinstance(variables_now[name].value, GENERATORS) for name in moved)
        if new := [name for name in moved if name not in self._told]:
            self._told.update(new)
            message = (
                f"step {self._loop.step}: a step that ran again has changed the variable {listed(new)} again, which "
                "is not rewound. If training depends on it, make it an attribute or pass it to "
                "DualRecovery(track=[...])."
            )
            self._sink.event(NotRewound(new, message=message))

    def excuse(self, trouble: Trouble) -> None:
        """Makes room for one more try, or raises if there is to be none."""
        collectives = self._loop.collectives
        if self._has_excused or not collectives.is_alone or is_lost(collectives.device):
            raise trouble
        self._has_excused = True
        errors = [one.error for one in (self._log.current.micro_batches if self._log.current else ()) if one.error]
        for error in (trouble.error, *errors):
            traceback.clear_frames(error.__traceback__)  # they hold the pass's activations
        free_memory(collectives.device)
        message = f"step {self._loop.step}: running it again raised {trouble.error!r}, so it gets one more try."
        self._sink.event(Retried(repr(trouble.error), message=message))

    def note_generators(self) -> Callable[[], None]:
        """Returns the function that brings the global ones back to where they are now."""
        return functools.partial(self._python_state.set_generators, self._python_state.generators())

    def check_operators(self) -> None:
        """In whatever runs until the next step begins."""
        self._probes.operators.is_on = True

    def watch_update(self) -> None:
        self._updates.watch()

    def put_back_python_state(self) -> None:
        """As it was when the excursion began."""
        assert self._present is not None
        self._python_state.restore(self._present[0])

    def past(self, steps: list[Step], *, to_the_end: bool = False) -> Trace:
        """Runs ``steps`` with their updates. The tensors must be as they were before the first."""
        trace = Trace(self._loop.collectives)
        trace.start = self._verifier.accept()
        for step in steps:
            self._updates.watch()
            attempt = self._run(step, rewind=step is steps[0], update=step.is_left_to_scaler or not step.skipped)
            _refuse_void(attempt.stats)
            if step.skipped:
                self.discard(step)
            step.own_values = None
            trace.results.append((attempt.stats, self._verifier.accept()))
            trace.updates.append(self._updates.finish(trace.results[-1][1]))
            self._sink.count("rerun_steps")
            trace.damaged = attempt.changed
            was_finite, is_finite = (one and one.is_finite and not one.hidden for one in (step.stats, attempt.stats))
            trace.turned_non_finite = self._loop.collectives.any(was_finite and not is_finite)
            if (trace.damaged or trace.turned_non_finite) and not to_the_end:
                break
        return trace

    def window(self, *, rewind: bool, update: bool = False) -> Attempt:
        """Runs the open window. ``rewind`` unless past steps led up to it."""
        step = self._log.current
        assert step is not None
        self._sink.count("replays")
        try:
            return self._run(step, rewind=rewind, update=update)
        except Trouble as trouble:
            if update or step.has_edits_within:  # only a snapshot can take those back
                raise
            self.excuse(trouble)
        assert step.own_values is not None
        step.own_values.put_back()
        return self._run(step, rewind=True, update=False)

    def unverified_window(self, borrowed: list[Borrowed] | None = None) -> StepStats:
        """Runs the open window, or another rank's batches in its place. Checksums and the log stay as they are."""
        step, probes = self._log.current, self._probes
        assert step is not None and step.own_values is not None

        def after_backward(loss: Tensor | None, _: bool) -> bool:
            probes.note_loss(loss)
            return False

        self._sink.count("replays")
        step.own_values.put_back()
        step.rewind_gradients()
        probes.clear()
        for number, own in enumerate(step.micro_batches):
            self._python_state.restore(own.python_state, within_window=number > 0)
            batch, generators = borrowed[number] if borrowed else (own.batch, [])
            self._python_state.set_generators(generators)
            device = self._loop.collectives.device if borrowed else None
            self._pass(batch.fresh_copy(device), own.context, after_backward)
        self._loop.state.index()
        _refuse_void(stats := probes.read(self._loop.loss_scale()))
        return stats

    def run_within(self, tracer: AbstractContextManager[Any], step: Step) -> None:
        """Runs a step's passes on whatever the state is now. Nothing is measured or updated."""
        own_values = step.own_values or TensorCopies(self._loop.state, self._verifier.self_updating, on_host=False)
        own_values.put_back()
        step.rewind_gradients()
        for number, micro_batch in enumerate(step.micro_batches):
            self._python_state.restore(micro_batch.python_state, within_window=number > 0)
            batch = micro_batch.batch.fresh_copy()
            with tracer, tripwires(self._iterators):
                self._loop.run(batch, micro_batch.context, lambda *_: False)
        own_values.put_back()

    def _pass(self, batch: Any, context: Any, after_backward: AfterBackward, drop: LossFilter | None = None) -> None:
        self._probes.attach()
        try:
            with tripwires(self._iterators):
                self._loop.run(batch, context, after_backward, drop)
        finally:
            self._probes.detach()

    def _recorded_pass(self, micro_batch: MicroBatch, after_backward: AfterBackward) -> None:
        def drop(loss: Tensor) -> Tensor | None:
            if micro_batch.dropped == "none":
                self._has_dropped = True
                return None
            if not _CLEARLY_NOT_ZERO < abs(float(loss.detach().sum())) < torch.inf:
                return loss
            self._has_dropped = True
            return loss * 0 if micro_batch.dropped == "zero" else torch.zeros_like(loss, requires_grad=True)

        self.has_raised_again = self._has_dropped = False
        try:
            batch = micro_batch.batch.fresh_copy()
            self._pass(batch, micro_batch.context, after_backward, drop if micro_batch.dropped else None)
        except (LLMFTError, CheckpointError):
            raise
        except Exception as error:
            if micro_batch.error is None or is_out_of_memory(error) or is_lost(self._loop.collectives.device):
                raise Trouble(error) from error
            self.has_raised_again = True

    def _run(self, step: Step, *, rewind: bool, update: bool) -> Attempt:
        if step.carried:
            return self._run_stages(step, step.micro_batches, rewind=rewind, to_the_end=update)
        probes = self._probes
        attempts: list[Attempt] = []
        changed_before_edits: list[str] = []
        losses: list[bool] = []

        def after_backward(loss: Tensor | None, completes_window: bool) -> bool:
            probes.note_loss(loss)
            losses.append(loss is not None)
            if self._has_dropped and step.after_drop and len(losses) == len(step.micro_batches):
                self._python_state.restore(step.after_drop, within_window=True)  # the first pass ended elsewhere
            if self._has_dropped and (left := step.micro_batches[len(losses) - 1].after_shortage):
                python_state, buffers, own_values = left
                buffers.restore()
                self._python_state.restore(python_state, within_window=True)
                own_values.put_back()
            if completes_window:
                probes.detach()
                attempts.append(self._monitor.observe())
            return update

        self._begin(step)
        for index, micro_batch in enumerate(step.micro_batches):
            changed_before_edits += self._enter(step, index, rewind)
            self._recorded_pass(micro_batch, after_backward)
        attempt = attempts[0] if attempts else self._monitor.observe()
        for micro_batch, has_loss in zip(step.micro_batches, losses, strict=False):
            if not (has_loss or micro_batch.dropped):
                self._doubt_new_drop(step, micro_batch, attempt.stats)
        if self._log.current is not step:
            probes.clear()
        return Attempt(attempt.stats, self._attribution.share_damage(changed_before_edits + attempt.changed))

    def _begin(self, step: Step) -> None:
        self._probes.clear()
        self._loop.parallelism.drop_unreduced()
        step.own_values = TensorCopies(self._loop.state, self._verifier.self_updating, on_host=False)

    def _enter(self, step: Step, index: int, rewind: bool) -> list[str]:
        """Sets what a micro-batch began with. Returns what was damaged before its edits."""
        micro_batch, in_full = step.micro_batches[index], (rewind and index == 0) or self._has_dropped
        only = None if in_full else micro_batch.set_between
        self._python_state.restore(micro_batch.python_state, only, within_window=index > 0)
        micro_batch.python_state = self._python_state.capture()
        if not micro_batch.edits:
            return []
        changed = self._verifier.start_check().result()
        for edit in micro_batch.edits:
            edit.put_back()
        self._verifier.accept()
        return changed

    def _doubt_new_drop(self, step: Step, micro_batch: MicroBatch, stats: StepStats) -> None:
        """The recipe may have caught a lack of memory that the first pass did not meet."""
        may_try_again = self._loop.collectives.is_alone and not (self._has_excused or step.has_edits_within)
        if may_try_again and not (stats.hidden or micro_batch.error):
            raise Trouble(RuntimeError(f"the recipe dropped {micro_batch.label}"))

    def discard(self, step: Step) -> None:
        """Leaves no trace of a non-finite step: running statistics would keep its NaN for ever."""
        self.discard_stage(step, step)

    def discard_stage(self, step: Step, stage: Step | Stage) -> None:
        if step.own_values:
            step.own_values.put_back()
        for weight in () if stage.is_left_to_scaler else self._loop.state.trained().values():
            weight.grad = None

    # Steps that apply their own updates.

    def lead_up(self, *, rewind: bool) -> Attempt:
        """Like ``window``, but it ends as the last micro-batch begins."""
        step = self._log.current
        assert step is not None
        attempt = self._run_stages(step, step.micro_batches[:-1], rewind=rewind, to_the_end=False)
        changed = self._enter(step, len(step.micro_batches) - 1, rewind)
        return Attempt(attempt.stats, attempt.changed + self._attribution.share_damage(changed))

    def pass_stage(self, step: Step, number: int | None) -> Attempt:
        """Measures a stage, and does again what its verdict did, if it has had one."""
        attempt = self.stages.observe()
        stage = step.stages[number] if number is not None and number < len(step.stages) else None
        self.stages.is_skipping = bool(stage and stage.is_left_out)
        if stage and stage.is_skipped:
            self.discard_stage(step, stage)
        return attempt

    def fingerprint(self, step: Step, stats: StepStats) -> Fingerprint:
        """With the state that earlier updates have left, of which the gradients show only a part."""
        found = Fingerprint.of(stats.losses, self._loop.state.gradients())
        # Clipping may have made a large fault look like round-off. The 0 stands for a sketch's norm.
        found.sketches["before clipping"] = np.concatenate([[0.0], stats.applied.values])
        if not step.stages:
            return found
        sums, own = self._verifier.sums.by_name(), self._verifier.self_updating
        return replace(found, sums=found.sums | {f"{name} itself": sums[name] for name in sums if name not in own})

    def _run_stages(self, step: Step, micro_batches: list[MicroBatch], *, rewind: bool, to_the_end: bool) -> Attempt:
        """Unless ``to_the_end``, it stops at the first stage that has had no verdict."""
        is_open, attempts, changed, has_stopped = step is self._log.current, list[Attempt](), list[str](), False
        last = step.micro_batches[-1] if self._log.running or not is_open else None

        def judge(*_: object) -> bool:
            nonlocal has_stopped
            is_last = micro_batch is last
            has_stopped = is_last and not to_the_end and len(attempts) >= len(step.stages)
            attempts.append(self.pass_stage(step, len(attempts) if is_last else None))
            changed.extend(attempts[-1].changed)
            if has_stopped:
                step.fingerprint = self.fingerprint(step, attempts[-1].stats)
            step.has_updated |= is_open and not has_stopped
            return not has_stopped

        if is_open and (call := self.at_start_of_window):
            self.at_start_of_window = None
            call()
        self._updates.watch()
        self._begin(step)
        step.rewind_gradients(rewind)
        for index, micro_batch in enumerate(micro_batches):
            changed += self._enter(step, index, rewind)
            self._recorded_pass(micro_batch, judge)
            if attempts and micro_batch is not last:
                # A fault had made the recipe leave out this update.
                attempts.clear()
                self._verifier.accept()
                self._probes.clear()
        if not attempts:
            attempts.append(self.stages.observe())
            changed += attempts[0].changed
        if is_open and not has_stopped and micro_batches is step.micro_batches:
            step.fingerprint = self.fingerprint(step, attempts[-1].stats)
        if not is_open:
            self._probes.clear()
        stats = merged([one.stats for one in attempts]) if to_the_end else attempts[-1].stats
        return Attempt(stats, self._attribution.share_damage(changed))


def _refuse_void(stats: StepStats) -> None:
    """Only the open window is run again for this."""
    if stats.checkpoint_error:
        raise CheckpointError(stats.checkpoint_error)
