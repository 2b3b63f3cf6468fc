"""Checksums of the live state, and the question of who changed it."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_llmft.detection.probes import measure_state
from lightning_llmft.measure.checksum import Checksums, checksum, checksums, checksums_and_magnitudes
from lightning_llmft.measure.garbage import without_collections
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.stats import Sizes
from lightning_llmft.pytorch.bits import bit_field, bit_mask, words
from lightning_llmft.pytorch.modules import matching
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.state import Slot, TrainingState, version_of
from lightning_llmft.recovery.snapshots import overwrite

PARAMETER_GROUPS = "the optimizer's parameter groups"


@dataclass(frozen=True)
class Seal:
    """The state as some update or edit left it. Both parts are read on first use."""

    sums: Pending[Checksums]
    sizes: Callable[[], Sizes]


class Values:
    """Copies of a few named tensors."""

    def __init__(self, state: TrainingState, names: Iterable[str], *, on_host: bool) -> None:
        self._state = state
        self.names = list(names)
        slots = state.slots() if self.names else {}
        self._declared = state.declared_buffers() if self.names else set()
        live = {name: local(slots[name].tensor).detach() for name in self.names if name in slots}
        self.copies = {name: old.to("cpu" if on_host else old.device, copy=True) for name, old in live.items()}

    def forget(self, name: str) -> None:
        self.names = [other for other in self.names if other != name]
        self.copies.pop(name, None)

    def put_back(self) -> None:
        slots = self._state.slots() if self.names else {}
        for name in self.names:
            if (slot := slots.get(name)) is None:
                continue
            if name not in self.copies:
                if slot.kind == "buffer":
                    slot.clear_buffer(self._declared)
            elif (tensor := overwrite(slot, self.copies[name], local(slot.tensor).device)) is not slot.tensor:
                slot.container[slot.key] = tensor


class StateGuard:
    """Holds the last seal and compares the live state with it.

    Attributes:
        self_updating: Tensors that the recipe itself changes during a step.
        trusted: False while the live state is not one that the run could go on from.
    """

    seal: Seal

    def __init__(self, state: TrainingState, self_updating: Sequence[str], *, with_checksums: bool) -> None:
        self.state = state
        self.with_checksums = with_checksums
        self.trusted = True
        names = list(state.model_slots())
        self.self_updating = {name for pattern in self_updating for name in matching(names, pattern, "`self_updating`")}
        self._marks: list[tuple[Slot, int]] = []
        self._groups: list[object] = []
        self._expected: Pending[Checksums]

    @without_collections()
    def reseal(self) -> Seal:
        slots = self.state.slots()
        held = {id(weight) for group in self.state.parameter_groups() for weight in group["params"]}
        changing = {
            name: slot
            for name, slot in slots.items()
            if slot.kind == "optimizer" or (id(slot.tensor) in held and slot.tensor.requires_grad)
        }
        self.note_versions(slots)
        sums, magnitudes = checksums_and_magnitudes(self._summed(slots), changing)
        self.seal = Seal(sums, functools.cache(measure_state(changing, magnitudes)))
        self._expected, self._groups = self.seal.sums, self._group_layout()
        return self.seal

    def seal_as_checked(self) -> None:
        """Seals the state as the last check found it, so that what has changed since still counts as an edit."""
        self.seal = Seal(self._expected, self.seal.sizes)

    def _measure(self, slots: dict[str, Slot]) -> Pending[Checksums]:
        self.note_versions(slots)
        return checksums(self._summed(slots))

    def _summed(self, slots: dict[str, Slot]) -> dict[str, Tensor]:
        return {name: slot.tensor for name, slot in slots.items() if self.with_checksums}

    def note_versions(self, slots: dict[str, Slot]) -> None:
        """Writes up to now are no longer taken for edits. The next checksums still see them."""
        self._marks = [(slot, version_of(slot.tensor)) for slot in slots.values()]

    @property
    def sums(self) -> Checksums:
        return self._expected.result()

    @without_collections()
    def start_check(self) -> Callable[[], list[str]]:
        """Starts checksums. The result names what a step changed; each change is reported once."""
        before, self._expected = self._expected, self._measure(self.state.slots())
        after = self._expected
        return lambda: [name for name in _differing(before, after) if name not in self.self_updating]

    def was_touched(self) -> bool:
        """Whether PyTorch knows of a write since the last checksums. Hardware leaves no such trace."""
        return self._groups != self._group_layout() or any(
            version_of(slot.tensor) != version or not _still_holds(slot) for slot, version in self._marks
        )

    @without_collections()
    def check_gap(self) -> tuple[list[str], list[str]]:
        """What changed while user code ran: the user's edits, and the few changes that cannot be edits."""
        slots, before = self.state.slots(), self._expected
        self._expected = self._measure(slots)
        changed = _differing(before, self._expected)
        flips = [name for name in changed if name in slots and self._is_flip(name, slots[name], before.result())]
        edits = [name for name in changed if name not in flips]
        return edits + [PARAMETER_GROUPS] * (self._groups != self._group_layout()), flips

    def _is_flip(self, name: str, slot: Slot, before: Checksums) -> bool:
        tensor = local(slot.tensor).detach()
        plain = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.layout == torch.strided
        if name not in before or not plain:
            return False
        if _is_top_bit_flip(tensor, before[name]):
            return True
        # Nobody writes NaN into a weight on purpose. Minus infinity masks a logit, and buffers may hold anything.
        sizes = {key: size for series in self.seal.sizes().values() for key, size in series.by_name().items()}
        was_finite = math.isfinite(sizes.get(name, 0.0))
        return slot.kind != "buffer" and was_finite and bool((tensor.isnan() | tensor.isposinf()).any())

    def _group_layout(self) -> list[object]:
        return [(id(group), list(map(id, group["params"]))) for group in self.state.parameter_groups()]


def _still_holds(slot: Slot) -> bool:
    try:
        return slot.container[slot.key] is slot.tensor
    except LookupError:
        return False


def _differing(before: Pending[Checksums], after: Pending[Checksums]) -> list[str]:
    new, old = after.result(), before.result()
    return [] if new == old else [name for name in old | new if old.get(name) != new.get(name)]


def _is_top_bit_flip(tensor: Tensor, old_checksum: int) -> bool:
    """Whether clearing the top exponent bit of the absurd elements gives the old tensor back, bit for bit."""
    absurd = ~(tensor.abs() < torch.finfo(tensor.dtype).max ** 0.4)
    if not absurd.any():
        return False
    mended = tensor.clone()
    words(mended)[absurd] &= ~bit_mask(bit_field("exponent", tensor.dtype)[-1], tensor.dtype)
    return checksum(mended) == old_checksum
