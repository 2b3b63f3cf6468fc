"""What the engine needs from a framework, and where it sends what it finds."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from lightning_llmft.detection.features import Features
from lightning_llmft.engine.events import Event
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.records import Alarm, Incident


class Loop(Protocol):
    """A framework's training loop."""

    state: TrainingState
    collectives: Collectives
    parallelism: Parallelism

    @property
    def step(self) -> int:
        """Optimizer steps completed."""

    def loss_scale(self) -> Tensor | None: ...

    def has_code_after_update(self) -> bool:
        """Whether anything may write to a tensor, or move one, between the optimizer's step and the step's end."""

    def save_checkpoint(self) -> Path:
        """Saves the state as it stands, without asking the engine."""


class Sink(Protocol):
    def features(self, step: int, features: Features, alarm: Alarm | None) -> None: ...

    def end_step(self, step: int, loss: float | None, *, is_checked: bool) -> None:
        """``loss`` is the job's, or ``None`` if the step made no update."""

    def undo_since(self, step: int) -> None:
        """The steps from this one on have proved wrong, and have run again."""

    def alarm(self, alarm: Alarm, *, show: bool) -> None:
        """``show`` is set where no incident will follow to tell the user."""

    def withdraw(self, alarm: Alarm) -> None:
        """The recipe has proved to be the cause of the latest alarm."""

    def incident(self, incident: Incident) -> None: ...

    def event(self, event: Event) -> None: ...

    def count(self, name: str, amount: float = 1) -> None: ...
