"""Copies of state tensors, and the way to put one back."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_llmft.measure.index import Slot, TrainingState
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import untraced


class TensorCopies:
    """Of a few named tensors. A name that has no tensor yet is taken back too."""

    def __init__(self, state: TrainingState, names: Iterable[str], *, on_host: bool) -> None:
        self._state = state
        self.names = list(names)
        slots = state.slots() if self.names else {}
        places = state.latest_index.buffer_places if self.names else {}
        # A buffer may since have been pointed at another tensor, which must not be overwritten.
        self._buffers = {name: table[key] for name in self.names if name in places for table, key in [places[name]]}
        live = {name: local(slots[name].tensor) for name in self.names if name in slots}
        self.copies = {name: copy_of(old, torch.device("cpu") if on_host else old.device) for name, old in live.items()}

    def forget(self, name: str) -> None:
        self.names = [other for other in self.names if other != name]
        self.copies.pop(name, None)

    def put_back(self) -> None:
        if not self.names:
            return
        places = self._state.index().buffer_places
        for name, (table, key) in [(name, places[name]) for name in self.names if name in places]:
            if name not in self._buffers:
                del table[key]
            elif table[key] is not self._buffers[name]:
                table[key] = self._buffers[name]
        slots = self._state.slots()
        for name, slot in [(name, slots[name]) for name in self.copies if name in slots]:
            if (tensor := overwrite(slot, self.copies[name], local(slot.tensor).device)) is not slot.tensor:
                slot.container[slot.key] = tensor


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, as torchao's quantised ones do."""
    return hasattr(tensor, "__tensor_flatten__")


def copy_of(tensor: Tensor, device: torch.device) -> Tensor:
    """The same bits on ``device``. A subclass's own ``to`` might unpack and round them."""
    if not is_packed(tensor):
        plain = inner_tensors(tensor)
        return (plain[0] if plain else tensor).detach().to(device, copy=True)
    names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    parts = {name: copy_of(getattr(tensor, name), device) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())  # type: ignore[attr-defined]


def overwrite(slot: Slot | None, saved: Tensor, device: torch.device) -> Tensor:
    """Gives the slot's tensor the saved value, keeping its identity where possible, and returns it."""
    if slot is not None:
        parts, saved_parts = inner_tensors(slot.tensor), inner_tensors(saved)
        if len(parts) == len(saved_parts) and all(map(_fits, parts, saved_parts)):
            for part, values in zip(parts, saved_parts, strict=True):
                untraced(part).copy_(values)
            return slot.tensor
        if slot.kind == "parameter":
            slot.tensor.data = copy_of(saved, device)
            return slot.tensor
    return copy_of(saved, device)


def _fits(part: Tensor, saved: Tensor) -> bool:
    return part.shape == saved.shape and part.dtype == saved.dtype and part.layout == torch.strided
