"""Running recorded steps again, and coming back to the present afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.ports import Sink
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.measure.copies import TensorCopies
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.ports import AfterBackward, RepeatableLoop
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.state import NOTHING, Captured, Cell, PythonState
from lightning_llmft.recovery.step_log import Step, StepLog
from lightning_llmft.recovery.trace import Trace


class Borrowed(NamedTuple):
    """Another rank's micro-batch, with the states of its global generators."""

    batch: RetainedBatch
    generators: list[Any]


@dataclass(eq=False)
class Executor:
    """Runs recorded micro-batches again: for a replay, a rollback, another rank, or a campaign's trial.

    Attributes:
        moved_generators: Unregistered generators that the last excursion drew from.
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
        self._present: tuple[Captured, list[Cell]] | None = None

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
            self._present = present, [cell for cell in set_between if cell not in self._attributes.late]
        present, set_between = self._present
        generators = python_state.private_generators()
        self._loop.parallelism.reshard()
        with self._loop.reexecuting():
            yield
        self.moved_generators = self._loop.collectives.union(
            name for name, now in python_state.private_generators().items() if generators.get(name, now) != now
        )
        if not self._health.is_good:
            return
        self._present = None
        # What the steps did not change again was changed between them.
        for cell in python_state.unchanged(self._attributes.late):
            cell.write(present.cells.get(cell))
        if log.running:
            return
        log.cells_after_pass = python_state.read_cells(NOTHING)
        python_state.restore(present, only=set_between)
        for edit in log.edits:
            edit.put_back()
        if log.edits:
            self._verifier.accept()

    def check_operators(self) -> None:
        """In whatever runs until the next step begins."""
        self._probes.operators.is_on = True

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
            attempt = self._run(step, rewind=step is steps[0], update=not step.skipped)
            _refuse_void(attempt.stats)
            if step.skipped:
                self.discard(step)
            step.own_values = None
            trace.results.append((attempt.stats, self._verifier.accept()))
            trace.updates.append(self._updates.finish(trace.results[-1][1]))
            self._sink.count("rerun_steps")
            trace.damaged = attempt.changed
            was_finite = step.stats and step.stats.is_finite
            trace.turned_non_finite = self._loop.collectives.any(was_finite and not attempt.stats.is_finite)
            if (trace.damaged or trace.turned_non_finite) and not to_the_end:
                break
        return trace

    def window(self, *, rewind: bool) -> Attempt:
        """Runs the open window up to, but without, its update. ``rewind`` unless past steps led up to it."""
        assert self._log.current is not None
        self._sink.count("replays")
        return self._run(self._log.current, rewind=rewind, update=False)

    def unverified_window(self, borrowed: list[Borrowed] | None = None) -> StepStats:
        """Runs the open window, or another rank's batches in its place. Checksums and the log stay as they are."""
        step, probes = self._log.current, self._probes
        assert step is not None and step.own_values is not None

        def after_backward(loss: Tensor | None, _: bool) -> bool:
            probes.note_loss(loss)
            return False

        self._sink.count("replays")
        step.own_values.put_back()
        probes.clear()
        for number, own in enumerate(step.micro_batches):
            self._python_state.restore(own.python_state)
            batch, generators = borrowed[number] if borrowed else (own.batch, [])
            self._python_state.set_generators(generators)
            device = self._loop.collectives.device if borrowed else None
            self._pass(batch.fresh_copy(device), own.context, after_backward)
        self._loop.state.index()
        _refuse_void(stats := probes.read(self._loop.loss_scale()))
        return stats

    def _pass(self, batch: Any, context: Any, after_backward: AfterBackward) -> None:
        self._probes.attach()
        try:
            self._loop.run(batch, context, after_backward)
        finally:
            self._probes.detach()

    def _run(self, step: Step, *, rewind: bool, update: bool) -> Attempt:
        probes, verifier = self._probes, self._verifier
        attempts: list[Attempt] = []
        changed_before_edits: list[str] = []

        def after_backward(loss: Tensor | None, completes_window: bool) -> bool:
            probes.note_loss(loss)
            if completes_window:
                probes.detach()
                attempts.append(self._monitor.observe())
            return update

        probes.clear()
        self._loop.parallelism.drop_unreduced()
        step.own_values = TensorCopies(self._loop.state, verifier.self_updating, on_host=False)
        for index, micro_batch in enumerate(step.micro_batches):
            self._python_state.restore(
                micro_batch.python_state, None if rewind and index == 0 else micro_batch.set_between
            )
            micro_batch.python_state = self._python_state.capture()
            if micro_batch.edits:
                changed_before_edits += verifier.start_check().result()
                for edit in micro_batch.edits:
                    edit.put_back()
                verifier.accept()
            self._pass(micro_batch.batch.fresh_copy(), micro_batch.context, after_backward)
        attempt = attempts[0] if attempts else self._monitor.observe()
        if self._log.current is not step:
            probes.clear()
        return Attempt(attempt.stats, self._attribution.share_damage(changed_before_edits + attempt.changed))

    def discard(self, step: Step) -> None:
        """Leaves no trace of a non-finite step: running statistics would keep its NaN for ever."""
        if step.own_values:
            step.own_values.put_back()
        for weight in self._loop.state.trained().values():
            weight.grad = None


def _refuse_void(stats: StepStats) -> None:
    """Only the open window is run again for this."""
    if stats.checkpoint_error:
        raise CheckpointError(stats.checkpoint_error)
