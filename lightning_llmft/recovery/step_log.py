"""Everything needed to run the steps since the oldest snapshot again, recorded as the run goes forward."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_llmft.engine.ports import Loop
from lightning_llmft.engine.verifier import StateChecksums, StateVerifier
from lightning_llmft.engine.write_trace import PARAMETER_GROUPS
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.copies import TensorCopies
from lightning_llmft.measure.gradients import GradientWatch
from lightning_llmft.measure.layout import Layout
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.devices import Shortages
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.carried import Carried
from lightning_llmft.recovery.fingerprint import Fingerprint
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.cells import NOTHING, Cells, Changes
from lightning_llmft.recovery.python_state.state import Captured, PythonState
from lightning_llmft.text import listed


@dataclass
class MicroBatch:
    """Attributes:
    context: What else the loop needs to run it. It is not copied, nor sent to other ranks.
    python_state: Just before it ran.
    set_between: What changed between the previous micro-batch and this one. Only that is taken from
        ``python_state`` when both run again; the rest follows from the re-execution, and so is healed by it.
    edits: Tensors that user code changed just before it, which no snapshot holds.
    dropped: What the recipe gave in place of a loss, perhaps for want of memory that a later pass has.
    after_shortage: If the recipe caught a lack of memory in it, the Python state and the buffers that it left.
    error: What it has raised, while it is being tried again.
    """

    batch: RetainedBatch
    context: Any
    label: str
    python_state: Captured
    set_between: Changes
    edits: list[TensorCopies]
    dropped: Literal["none", "constant", "zero"] | None = None
    after_shortage: tuple[Captured, Layout, TensorCopies] | None = None
    error: Exception | None = None


class Stage(NamedTuple):
    """The verdict on the passes before one of the updates that a step applies itself."""

    stats: StepStats
    is_skipped: bool
    is_left_to_scaler: bool

    @property
    def is_left_out(self) -> bool:
        return self.is_skipped and not self.is_left_to_scaler


@dataclass
class Step:
    """Attributes:
    own_values: The self-updating tensors at the start of the window; dropped once the step is over.
    stats: Of the gradients that were accepted.
    checksums: Of the state after the update.
    after_drop: The Python state after the last pass, if that was dropped.
    is_left_to_scaler: Whether it is skipped by the loss scaler, within the update.
    carried: Only for a step that applies its own updates, as are the rest.
    stages: Those of its last micro-batch that have had their verdict.
    has_updated: Whether the window is open, and some run of it has applied an update.
    fingerprint: Of the latest attempt at the next stage.
    """

    number: int
    micro_batches: list[MicroBatch] = field(default_factory=list)
    own_values: TensorCopies | None = None
    stats: StepStats | None = None
    checksums: StateChecksums | None = None
    skipped: bool = False
    after_drop: Captured | None = None
    is_left_to_scaler: bool = False
    carried: Carried | None = None
    stages: list[Stage] = field(default_factory=list)
    has_updated: bool = False
    fingerprint: Fingerprint | None = None

    def rewind_gradients(self, rewind: bool = True) -> None:
        """Says whether its next run must put back those that it began with, or follows the steps that made them."""
        if self.carried:
            self.carried.flows = not rewind

    def forget_drops(self) -> bool:
        """A fault may have caused them. Returns whether there were any."""
        doubtful = [one for one in self.micro_batches if one.dropped and not one.after_shortage]
        for micro_batch in doubtful:
            micro_batch.dropped = None
        return bool(doubtful)

    @property
    def ran_short(self) -> bool:
        """Another attempt may find the memory, and so take another path through the recipe."""
        return any(micro_batch.after_shortage for micro_batch in self.micro_batches)

    @property
    def has_edits(self) -> bool:
        return self.has_updated or any(micro_batch.edits for micro_batch in self.micro_batches)

    @property
    def has_edits_within(self) -> bool:
        """Whether only a snapshot leads back to the start of the window."""
        return self.has_updated or any(micro_batch.edits for micro_batch in self.micro_batches[1:])

    @property
    def size(self) -> int:
        size = sum(micro_batch.batch.size + micro_batch.python_state.size for micro_batch in self.micro_batches)
        return size + (self.carried.size if self.carried and self.carried.is_edited else 0)


@dataclass(eq=False)
class StepLog:
    """Attributes:
    current: The step whose window is open.
    running: Whether the loop is inside one of its micro-batches, as opposed to between two.
    cells_after_pass: The Python state's cells as the last micro-batch left them.
    edits: Tensors edited since then, which no snapshot holds yet.
    """

    _loop: Loop
    _verifier: StateVerifier
    _python_state: PythonState
    _attributes: AttributeWatch

    def __post_init__(self) -> None:
        self.past: list[Step] = []
        self.current: Step | None = None
        self.running = False
        self.cells_after_pass: Cells = {}
        self.edits: list[TensorCopies] = []
        self._gradients: GradientWatch | None = None
        self._shortages = Shortages()
        self._gradients_changed = self._rewrites_gradients = False

    def since(self, number: int) -> list[Step]:
        return [step for step in self.past if step.number >= number]

    def begin_micro_batch(self, batch: Any, context: Any, label: str, adds_to_gradients: bool) -> None:
        changed, self._gradients_changed = self._gradients_changed, False
        if adds_to_gradients and changed:
            raise UnsupportedSetup(
                f"Something changed the gradients between two micro-batches of step {self._loop.step}, where "
                "DualRecovery cannot repeat it. Move that code to `on_after_backward` or `on_before_optimizer_step`, "
                "or under Guard to `before_update`."
            )
        if self.current is None:
            own_values = TensorCopies(self._loop.state, self._verifier.self_updating, on_host=False)
            self.current = Step(self._loop.step, own_values=own_values)
        captured = self._python_state.capture()
        set_between = self._python_state.differences(self.cells_after_pass, captured.cells)
        self.current.micro_batches.append(
            MicroBatch(RetainedBatch(batch), context, label, captured, set_between, self.edits)
        )
        self.edits, self.running, self._shortages.count = [], True, 0
        self._attributes.begin_micro_batch()

    def end_pass(self) -> None:
        if self._shortages.count and self.current:
            state, last = self._loop.state, self.current.micro_batches[-1]
            own_values = TensorCopies(state, self._verifier.self_updating, on_host=True)
            last.after_shortage = self._python_state.capture(), state.buffer_layout(), own_values

    def note_dropped(self) -> None:
        assert self.current is not None
        self.current.micro_batches[-1].dropped, self.current.after_drop = "none", self._python_state.capture()

    def note_zero_losses(self, stats: StepStats) -> None:
        """A loop that must have a loss drops a batch with a zero."""
        assert self.current is not None
        if self.current.carried:  # its losses do not go by micro-batch
            return
        kept = [one for one in self.current.micro_batches if one.dropped != "none"]
        for micro_batch, loss in zip(kept, stats.losses, strict=False):
            micro_batch.dropped = None if loss else "zero" if stats.applied.names else "constant"
        if self.current.micro_batches[-1].dropped:
            self.current.after_drop = self._python_state.capture()

    def end_micro_batch(self, ends_step: bool) -> None:
        self._attributes.end_micro_batch()
        self.running, self.cells_after_pass = False, self._python_state.read_cells(NOTHING)
        if ends_step:
            step, self.current = self.current, None
            assert step is not None
            step.checksums, step.own_values = self._verifier.accepted, None
            self.past.append(step)

    def before_user_code(self, *, thorough: bool) -> None:
        self._attributes.before_user_code()
        if self.current is not None:
            self._gradients = GradientWatch(self._loop.state, thorough=thorough or self._rewrites_gradients)

    def after_user_code(self) -> bool:
        """Returns whether it changed something that earlier steps would not see as it was."""
        if watch := self._gradients:
            self._rewrites_gradients |= watch.was_written()
            self._gradients, self._gradients_changed = None, watch.has_changed() or self._gradients_changed
        return self._attributes.after_user_code()

    def note_edits(self, names: list[str]) -> None:
        """Makes sure that no rollback undoes them."""
        values = TensorCopies(self._loop.state, names, on_host=True)
        if self.current is not None and (PARAMETER_GROUPS in names or len(values.copies) < len(names)):
            raise UnsupportedSetup(
                f"Something added or removed {listed(names)} in the middle of the accumulation window of step "
                f"{self._loop.step}, which DualRecovery cannot repeat. Make that change between optimizer steps."
            )
        self.edits.append(values)

    def note_late_edits(self, names: list[str]) -> None:
        """Of the passes since, only a tensor that updates itself shows a trace."""
        assert self.current is not None and self.current.own_values is not None
        values, at_start = TensorCopies(self._loop.state, names, on_host=True), self.current.own_values.copies
        values.copies |= {name: at_start[name] for name in names if name in at_start}
        self.current.micro_batches[0].edits.append(values)

    def open_edits(self) -> list[tuple[int, TensorCopies]]:
        """The edits since the last update, each with the number of the micro-batch that it came before."""
        return [(number, values) for number, edits in enumerate(self._open_edit_lists()) for values in edits]

    def replace_edits(self, name: str, copies: list[tuple[int, Tensor]]) -> None:
        """Makes ``copies`` the only open edits of one tensor."""
        lists = self._open_edit_lists()
        for edits in lists:
            for values in edits:
                values.forget(name)
            edits[:] = [values for values in edits if values.names]
        for number, copy in copies:
            lists[number].append(values := TensorCopies(self._loop.state, [name], on_host=True))
            values.copies[name] = copy

    def _open_edit_lists(self) -> list[list[TensorCopies]]:
        return [*(one.edits for one in (self.current.micro_batches if self.current else ())), self.edits]

    def close(self) -> None:
        self._shortages.close()
        self._attributes.close()
        if self._gradients:
            self._gradients.close()
