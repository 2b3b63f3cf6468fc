"""Tensors that the recipe changes within its steps, and the steps in which checksums must leave them alone."""

from collections.abc import Iterable

from torch import Tensor

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.pytorch.writes import version_of


class OwnChanges:
    """A weight that the recipe edits now and then stays under guard: a change that no code has made is a fault.

    Buffers, and tensors whose edits leave no trace, are left alone in every step.

    Attributes:
        names: All of them, guarded or not.
    """

    def __init__(self, names: set[str]) -> None:
        self.names = names
        self.guarded: set[str] = set()
        self._marks: dict[str, tuple[Tensor, int]] = {}

    def is_guarded(self, name: str) -> bool:
        return name in self.guarded

    def adopt(self, names: Iterable[str], index: TensorIndex) -> None:
        for name in names:
            if name in self.names:  # that edit left no trace
                self.guarded.discard(name)
            elif name not in index.slots or index.slots[name].kind != "buffer":
                self.guarded.add(name)
            self.names.add(name)

    def note_access(self, names: Iterable[str]) -> None:
        for name in names:
            self._marks.pop(name, None)

    def note_scan(self, index: TensorIndex) -> None:
        tensors = {name: index.slots[name].tensor for name in self.guarded if name in index.slots}
        self._marks = {name: (tensor, version_of(tensor)) for name, tensor in tensors.items()}

    def excused(self, index: TensorIndex) -> set[str]:
        """Those that the recipe may have changed since the last scan."""
        slots = index.slots
        return self.names.difference(
            name
            for name, (tensor, version) in self._marks.items()
            if name in self.guarded and name in slots and slots[name].tensor is tensor
            if version_of(tensor) == version
        )
