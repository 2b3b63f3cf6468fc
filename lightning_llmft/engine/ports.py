"""What the engine needs from a framework, and where it sends what it finds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from lightning_llmft.detection.features import Features
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.state import TrainingState
from lightning_llmft.records import Alarm, Incident
from lightning_llmft.recovery.side_state import Sources

# Gets a micro-batch's loss, and whether an update comes next. Returns whether that update may go ahead.
AfterBackward = Callable[[Tensor | None, bool], bool]


class Loop(Protocol):
    """A framework's training loop."""

    state: TrainingState
    sources: Sources
    collectives: Collectives
    parallelism: Parallelism

    @property
    def step(self) -> int:
        """Optimizer steps completed."""

    def loss_scale(self) -> Tensor | None: ...

    def reexecuting(self) -> AbstractContextManager[None]:
        """Mutes observers, and makes training possible from wherever the loop stands."""

    def run(self, batch: Any, context: Any, after_backward: AfterBackward) -> None:
        """Runs a recorded micro-batch, with its update if it has one. ``batch`` is a copy; ``context`` is not."""

    def variables(self, context: Any) -> list[Any]:
        """What a recorded micro-batch reads from the loop, beside its batch."""

    def save_checkpoint(self) -> Path:
        """Saves the state as it stands, without asking the engine."""


class Sink(Protocol):
    def features(self, step: int, features: Features, alarm: Alarm | None) -> None: ...

    def alarm(self, alarm: Alarm, *, show: bool) -> None:
        """``show`` is set where no incident will follow to tell the user."""

    def incident(self, incident: Incident) -> None: ...

    def event(self, name: str, message: str | None = None, **fields: object) -> None:
        """Goes to the event log; with a message, also to the user."""

    def count(self, name: str, amount: float = 1) -> None: ...
