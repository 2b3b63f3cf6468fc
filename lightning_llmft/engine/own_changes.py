"""Tensors that the recipe changes within its steps, and the steps in which checksums must leave them alone."""

from collections.abc import Iterable

from torch import Tensor

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.pytorch.writes import version_of

# A tensor that has been left alone for this long is no longer copied before each step. Should the recipe change it
# again, learning that costs one rollback.
_QUIET_STEPS = 500


class OwnChanges:
    """A weight that the recipe edits now and then stays under guard: a change that no code has made is a fault.

    Buffers, and tensors whose edits leave no trace, are left alone in every step.

    Attributes:
        names: All of them, guarded or not.
    """

    def __init__(self, names: set[str]) -> None:
        self.names = names
        self._quiet_for: dict[str, int] = {}
        self._marks: dict[str, tuple[Tensor, int]] = {}

    def is_guarded(self, name: str) -> bool:
        return name in self._quiet_for

    def adopt(self, names: Iterable[str], index: TensorIndex) -> None:
        for name in names:
            if name in self.names:  # that edit left no trace
                self._quiet_for.pop(name, None)
            elif name not in index.slots or index.slots[name].kind != "buffer":
                self._quiet_for[name] = 0
            self.names.add(name)

    def note_access(self, names: Iterable[str]) -> None:
        for name in names:
            self._marks.pop(name, None)

    def note_scan(self, index: TensorIndex) -> None:
        slots = index.slots
        self._marks = {name: (t := slots[name].tensor, version_of(t)) for name in self._quiet_for if name in slots}

    def unwritten(self, index: TensorIndex) -> set[str]:
        """The guarded tensors that no code has had its hands on since the last scan."""
        slots = index.slots
        return {
            name
            for name, (tensor, version) in self._marks.items()
            if name in self._quiet_for and name in slots and slots[name].tensor is tensor
            if version_of(tensor) == version
        }

    def note_changed(self, names: Iterable[str]) -> None:
        self._quiet_for.update((name, 0) for name in names if name in self._quiet_for)

    def end_step(self, *, may_release: bool) -> None:
        for name in list(self._quiet_for):
            self._quiet_for[name] += 1
            if may_release and self._quiet_for[name] > _QUIET_STEPS:
                del self._quiet_for[name]
                self.names.discard(name)
