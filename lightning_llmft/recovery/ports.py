"""What recovery needs from a framework, beyond what the engine does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from lightning_llmft.engine.ports import Loop

# Gets a micro-batch's loss, and whether an update comes next. Returns whether that update may go ahead.
AfterBackward = Callable[[Tensor | None, bool], bool]
# Gets the loss of a forward pass, and returns the one for the backward pass, or ``None`` for no such pass.
LossFilter = Callable[[Tensor], Tensor | None]


class RepeatableLoop(Loop, Protocol):
    @property
    def is_in_repeatable_code(self) -> bool:
        """Within a micro-batch: whether the code that is running now would be run by ``run`` too."""

    def reexecuting(self) -> AbstractContextManager[None]:
        """Mutes observers, and makes training possible from wherever the loop stands."""

    def run(self, batch: Any, context: Any, after_backward: AfterBackward, drop: LossFilter | None = None) -> None:
        """Runs a recorded micro-batch, with its update if it has one. ``batch`` is a copy; ``context`` is not."""

    def variables(self, context: Any) -> list[Any]:
        """What a recorded micro-batch reads from the loop, beside its batch."""
