"""Everything needed to run the steps since the oldest snapshot again."""

from dataclasses import dataclass, field

from lightning_llmft.detection.probes import Reading
from lightning_llmft.engine.seal import Seal, Values
from lightning_llmft.recovery.batches import RetainedBatch
from lightning_llmft.recovery.side_state import Cell, Cells, SideState


@dataclass
class MicroBatch:
    """Attributes:
    side: The side state just before it ran.
    set_in_gap: The cells that changed between the previous micro-batch and this one. Only these are taken
        from ``side`` when both run again; the rest follow from the re-execution, and so are healed by it.
    edits: Tensors that user code changed just before it, in the middle of an accumulation window.
    """

    batch: RetainedBatch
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
    reading: Reading | None = None
    seal: Seal | None = None
    skipped: bool = False

    @property
    def has_edits(self) -> bool:
        return any(micro_batch.edits for micro_batch in self.micro_batches)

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
