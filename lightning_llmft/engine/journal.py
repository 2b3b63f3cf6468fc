"""Everything needed to run the steps since the oldest snapshot again."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_llmft.engine.seal import Seal, Values
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.state import TrainingState
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.side_state import Cell, Cells, SideState


@dataclass
class MicroBatch:
    """Attributes:
    context: What else the loop needs to run it. It is not copied, nor sent to other ranks.
    side: The side state just before it ran.
    set_in_gap: The cells that changed between the previous micro-batch and this one. Only these are taken
        from ``side`` when both run again; the rest follow from the re-execution, and so are healed by it.
    edits: Tensors that user code changed just before it, which no snapshot holds.
    """

    batch: RetainedBatch
    context: Any
    label: str
    side: SideState
    set_in_gap: list[Cell]
    edits: list[Values]


@dataclass
class Step:
    """Attributes:
    own_values: The self-updating tensors at the start of the window; dropped once the step is over.
    reading: Of the gradients that were accepted.
    seal: Of the state after the update.
    """

    number: int
    micro_batches: list[MicroBatch] = field(default_factory=list)
    own_values: Values | None = None
    reading: StepStats | None = None
    seal: Seal | None = None
    skipped: bool = False

    @property
    def has_edits(self) -> bool:
        return any(micro_batch.edits for micro_batch in self.micro_batches)

    @property
    def has_edits_within(self) -> bool:
        return any(micro_batch.edits for micro_batch in self.micro_batches[1:])

    @property
    def size(self) -> int:
        return sum(micro_batch.batch.size + micro_batch.side.size for micro_batch in self.micro_batches)


@dataclass
class Journal:
    """Attributes:
    current: The step whose window is open.
    running: Whether the loop is inside one of its micro-batches, as opposed to the gap between two.
    cells_at_gap: The side state's cells as the last micro-batch left them.
    edits: Tensors edited since then, which no snapshot holds yet.
    """

    past: list[Step] = field(default_factory=list)
    current: Step | None = None
    running: bool = False
    cells_at_gap: Cells = field(default_factory=dict)
    edits: list[Values] = field(default_factory=list)

    def since(self, number: int) -> list[Step]:
        return [step for step in self.past if step.number >= number]

    def open_edits(self) -> list[tuple[int, Values]]:
        """The edits since the last update, each with the number of its gap."""
        return [(gap, values) for gap, edits in enumerate(self._open_gaps()) for values in edits]

    def replace_edits(self, name: str, copies: list[tuple[int, Tensor]], state: TrainingState) -> None:
        """Makes ``copies`` the only open edits of one tensor."""
        gaps = self._open_gaps()
        for edits in gaps:
            for values in edits:
                values.forget(name)
            edits[:] = [values for values in edits if values.names]
        for gap, copy in copies:
            gaps[gap].append(values := Values(state, [name], on_host=True))
            values.copies[name] = copy

    def _open_gaps(self) -> list[list[Values]]:
        return [*(one.edits for one in (self.current.micro_batches if self.current else ())), self.edits]
