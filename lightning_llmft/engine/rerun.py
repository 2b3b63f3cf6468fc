"""Running recorded steps again, and coming back to the present afterwards."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_llmft.engine.attributes import AttributeWatch
from lightning_llmft.engine.journal import Journal, Step
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.ports import AfterBackward
from lightning_llmft.engine.seal import Seal, Values
from lightning_llmft.measure.stats import Sizes, StepStats
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.side_state import NOTHING, Cell, SideState, SideStateKeeper

# A little below what raises an alarm: a share of the loss, a factor on any statistic, and one on a state tensor.
_WORSE_LOSS, _WORSE_OVERALL, _WORSE_TENSOR = 0.2, 4.0, 16.0


class Borrowed(NamedTuple):
    """Another rank's micro-batch, with the states of its global generators."""

    batch: RetainedBatch
    generators: list[Any]


@dataclass
class Trace:
    """What a run through past steps gave. It ends early at a step that damages the state or turns non-finite.

    Each comparison is a collective, and gives the same answer on every rank.
    """

    collectives: Collectives
    results: list[tuple[StepStats, Seal]] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    turned_non_finite: bool = False

    @classmethod
    def recorded(cls, collectives: Collectives, steps: list[Step]) -> "Trace":
        return cls(collectives, [(step.reading, step.seal) for step in steps if step.reading and step.seal])

    def differs_here(self, other: "Trace", index: int) -> bool:
        """On this rank alone."""
        return self.results[index][1].sums.result() != other.results[index][1].sums.result()

    def first_difference(self, other: "Trace") -> int | None:
        indices = range(min(len(self.results), len(other.results)))
        return self.collectives.least(next((index for index in indices if self.differs_here(other, index)), None))

    def first_excess(self, other: "Trace", factor: float) -> int | None:
        indices = range(min(len(self.results), len(other.results)))
        return self.collectives.least(
            next((i for i in indices if self._excess(other, i, by_tensor=False) > factor), None)
        )

    def excess_over(self, other: "Trace", index: int) -> float:
        """By what factor this trace's magnitudes exceed the other's at one step. Faults that matter inflate."""
        return max(self.collectives.gather(self._excess(other, index, by_tensor=True)))

    def is_worse_than(self, other: "Trace") -> bool:
        """Whether this trace shows damage that the other does not, as opposed to merely other bits."""
        return self.collectives.any(any(self._is_worse_at(other, index) for index in range(len(self.results))))

    def _is_worse_at(self, other: "Trace", index: int) -> bool:
        mine, theirs = self.results[index], other.results[index]
        loss, other_loss = mine[0].loss or 0.0, theirs[0].loss or 0.0
        return (
            loss - other_loss > _WORSE_LOSS * abs(other_loss)
            or self._excess(other, index, by_tensor=False) > _WORSE_OVERALL
            or _excess(mine[1].sizes(), theirs[1].sizes(), by_tensor=True) > _WORSE_TENSOR
        )

    def _excess(self, other: "Trace", index: int, *, by_tensor: bool) -> float:
        mine, theirs = (_sizes(*trace.results[index]) for trace in (self, other))
        return _excess(mine, theirs, by_tensor=by_tensor)


def _excess(mine: Sizes, theirs: Sizes, *, by_tensor: bool) -> float:
    factors = [1.0]
    for statistic, series in mine.items():
        own, others = (np.nan_to_num(s.values, nan=math.inf, posinf=math.inf) for s in (series, theirs[statistic]))
        if not by_tensor or series.names != theirs[statistic].names:
            own, others = own.max(initial=0, keepdims=True), others.max(initial=0, keepdims=True)
        larger = (own > others) & (others > 0)
        factors.append((own[larger] / others[larger]).max(initial=1))
    return float(max(factors))


def _sizes(reading: StepStats, seal: Seal) -> Sizes:
    return reading.sizes | seal.sizes()


class Rerunner:
    """Attributes:
    moved_generators: Unregistered generators that the last excursion drew from.
    """

    def __init__(self, monitor: Monitor, journal: Journal, side: SideStateKeeper, attributes: AttributeWatch) -> None:
        self._monitor = monitor
        self._loop, self._guard = monitor.loop, monitor.guard
        self._journal = journal
        self._side = side
        self._attributes = attributes
        self.moved_generators: list[str] = []
        self._present: tuple[SideState, list[Cell]] | None = None

    @property
    def is_stranded(self) -> bool:
        """Whether an excursion ended without finding its way back to the present."""
        return self._present is not None

    @contextmanager
    def excursion(self) -> Iterator[None]:
        """Surrounds every re-execution. Afterwards the loop stands where it stood, with the new results."""
        side, journal = self._side, self._journal
        if self._present is None:
            self._attributes.learn_late()
            present = side.capture()
            set_in_gap = side.differences(journal.cells_at_gap, present.cells)
            self._present = present, [cell for cell in set_in_gap if cell not in self._attributes.late]
        present, set_in_gap = self._present
        generators = side.private_generators()
        self._loop.parallelism.reshard()
        with self._loop.reexecuting():
            yield
        self.moved_generators = self._loop.collectives.union(
            name for name, now in side.private_generators().items() if generators.get(name, now) != now
        )
        if not self._guard.trusted:
            return
        self._present = None
        # What the steps did not change again was changed between them.
        for cell in side.unchanged(self._attributes.late):
            cell.write(present.cells.get(cell))
        if journal.running:
            return
        journal.cells_at_gap = side.read_cells(NOTHING)
        side.restore(present, only=set_in_gap)
        for edit in journal.edits:
            edit.put_back()
        if journal.edits:
            self._guard.reseal()

    def put_back_side_state(self) -> None:
        """As it was when the excursion began."""
        assert self._present is not None
        self._side.restore(self._present[0])

    def past(self, steps: list[Step], *, to_the_end: bool = False) -> Trace:
        """Runs ``steps`` with their updates. The tensors must be as they were before the first."""
        trace = Trace(self._loop.collectives)
        self._guard.reseal()
        for step in steps:
            attempt = self._run(step, rewind=step is steps[0], update=not step.skipped)
            if step.skipped:
                discard_step(self._monitor, step)
            step.own_values = None
            trace.results.append((attempt.reading, self._guard.reseal()))
            self._monitor.sink.count("rerun_steps")
            trace.damaged = attempt.changed
            was_finite = step.reading and step.reading.is_finite
            trace.turned_non_finite = self._loop.collectives.any(was_finite and not attempt.reading.is_finite)
            if (trace.damaged or trace.turned_non_finite) and not to_the_end:
                break
        return trace

    def window(self, *, rewind: bool) -> Attempt:
        """Runs the open window up to, but without, its update. ``rewind`` unless past steps led up to it."""
        assert self._journal.current is not None
        self._monitor.sink.count("replays")
        return self._run(self._journal.current, rewind=rewind, update=False)

    def borrowed_window(self, borrowed: list[Borrowed]) -> StepStats:
        """Runs another rank's batches in place of the open window's, and leaves the journal as it is."""
        step, probes = self._journal.current, self._monitor.probes
        assert step is not None and step.own_values is not None

        def after_backward(loss: Tensor | None, _: bool) -> bool:
            probes.note_loss(loss)
            return False

        self._monitor.sink.count("replays")
        step.own_values.put_back()
        probes.clear()
        for own, other in zip(step.micro_batches, borrowed, strict=True):
            self._side.restore(own.side)
            self._side.set_generators(other.generators)
            self._pass(other.batch.fresh_copy(self._loop.collectives.device), own.context, after_backward)
        return probes.read(self._loop.state.trained(), self._loop.loss_scale())

    def _pass(self, batch: Any, context: Any, after_backward: AfterBackward) -> None:
        self._monitor.probes.attach()
        try:
            self._loop.run(batch, context, after_backward)
        finally:
            self._monitor.probes.detach()

    def _run(self, step: Step, *, rewind: bool, update: bool) -> Attempt:
        probes, guard = self._monitor.probes, self._guard
        attempts: list[Attempt] = []
        changed_before_edits: list[str] = []

        def after_backward(loss: Tensor | None, completes_window: bool) -> bool:
            probes.note_loss(loss)
            if completes_window:
                attempts.append(self._monitor.observe())
            return update

        probes.clear()
        self._loop.parallelism.drop_unreduced()
        step.own_values = Values(guard.state, guard.self_updating, on_host=False)
        for index, micro_batch in enumerate(step.micro_batches):
            self._side.restore(micro_batch.side, None if rewind and index == 0 else micro_batch.set_in_gap)
            micro_batch.side = self._side.capture()
            if micro_batch.edits:
                changed_before_edits += guard.start_check()()
                for edit in micro_batch.edits:
                    edit.put_back()
                guard.reseal()
            self._pass(micro_batch.batch.fresh_copy(), micro_batch.context, after_backward)
        attempt = attempts[0] if attempts else self._monitor.observe()
        if self._journal.current is not step:
            probes.clear()
        return Attempt(attempt.reading, self._monitor.blame.share_damage(changed_before_edits + attempt.changed))


def discard_step(monitor: Monitor, step: Step) -> None:
    """Leaves no trace of a non-finite step: running statistics would keep its NaN for ever."""
    if step.own_values:
        step.own_values.put_back()
    for weight in monitor.loop.state.trained().values():
        weight.grad = None
