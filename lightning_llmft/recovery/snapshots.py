"""Checksummed copies of the training state."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.copies import copy_of, overwrite
from lightning_llmft.measure.index import Slot, TrainingState
from lightning_llmft.measure.layout import Layout
from lightning_llmft.measure.scan import Checksums, checksum, checksums, inner_tensors
from lightning_llmft.pytorch.bits import dense_parts
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.shards import local, wrapper_of
from lightning_llmft.recovery.shares import Held, Share, Shares, Transfer
from lightning_llmft.recovery.stores import Store

# One to restore, and an older one in case that is damaged. More would retain batches without bound.
KEPT = 2


@dataclass(eq=False)
class _Copy:
    """With a ``share``, the handle and the size are that share's. The checksum is always the whole tensor's."""

    handle: Any
    checksum: int
    device: torch.device
    size: int
    distribute: Callable[[Tensor], Tensor]
    share: Share | None = None


@dataclass(frozen=True)
class _TensorNamed:
    """Stands for a tensor within an optimizer's state."""

    name: str


@dataclass(eq=False)
class Snapshot:
    """The state before ``step``."""

    step: int
    copies: dict[str, _Copy]
    places: dict[str, tuple[Any, Any]]  # of buffers and parameters
    layout: Layout
    buffers: Layout
    optimizer_states: list[tuple[Any, dict[Any, Any]]]


class Snapshots:
    """The newest two snapshots, oldest first. Tensors that did not change are shared between them.

    Each rank keeps its own shards, and with ``shares`` only its part of what all ranks hold alike. Where one rank's
    copy fails, the others hear of it and act alike.
    """

    def __init__(
        self, state: TrainingState, store: Store, collectives: Collectives, shares: Shares | None = None
    ) -> None:
        self._shares = shares
        self._collectives = collectives
        self._state = state
        self._store = store
        self.kept: list[Snapshot] = []
        self._spare: Snapshot | None = None
        self.size = 0

    def reserve(self) -> int:
        """Checks at the start that the snapshots will fit, and returns their expected size."""
        slots = self._state.slots()
        sizes = {name: self._kept_size(name, slot.tensor) for name, slot in slots.items()}
        trained = {name: weight for name, weight in self._state.trained().items() if weight.requires_grad}
        weights = sum(sizes[name] for name in trained)
        moments = sum(sizes[name] for name, slot in slots.items() if slot.kind == "optimizer")
        # Optimizers allocate lazily. Until this one has, expect Adam's two moments.
        coming = 0 if moments else _moments_per_weight(self._state)
        constant = sum(sizes.values()) - weights - moments
        # Where the optimizer holds master weights, the model's own change as well.
        resting = self._state.latest_index.frozen.union(trained)
        working = sum(sizes[name] for name, slot in slots.items() if slot.kind == "parameter" and name not in resting)
        size = constant - working + KEPT * ((1 + coming) * weights + moments + working)
        on_host = all(weight.is_cpu for weight in trained.values())
        growth = (1 + coming) * sum(map(_size, trained.values())) if on_host else 0
        self._collectives.together(lambda: self._store.require(size, also_on_host=growth))
        return size

    def _kept_size(self, name: str, tensor: Tensor) -> int:
        part = self._shares.cut(name, tensor) if self._shares else None
        return _size(tensor if part is None else part)

    def take(self, step: int, sums: Checksums, changed_by_passes: Collection[str] | None = None) -> None:
        """Copies the live state, which the caller has verified to have the checksums ``sums``.

        Given ``changed_by_passes``, the other tensors may be copied during the next pass, until ``finish_copies``.
        """
        while len(self.kept) >= KEPT:
            self.drop(self.kept[0])
        self.kept.append(self._copy(step, sums, changed_by_passes))

    def finish_copies(self) -> None:
        self._store.finish_copies()

    def is_live(self, snapshot: Snapshot) -> bool:
        """Whether this rank's live state has the snapshot's bits."""
        live = checksums({name: slot.tensor for name, slot in self._state.slots().items()}).result()
        return all(live.get(name) == held.checksum for name, held in snapshot.copies.items())

    @contextmanager
    def spare(self, step: int) -> Iterator[Snapshot | None]:
        """A third copy, of the live state, for a short while. ``None`` where there is no room for it."""
        sums = checksums({name: slot.tensor for name, slot in self._state.slots().items()}).result()
        try:
            spare = self._spare = self._copy(step, sums)
        except (OSError, UnsupportedSetup):
            spare = None
        try:
            yield spare if self._collectives.all(spare) else None
        finally:
            self._spare = None
            if spare:
                self._release(spare)
                self._store.trim()

    def _copy(self, step: int, sums: Checksums, changed_by_passes: Collection[str] | None = None) -> Snapshot:
        slots = self._state.slots()
        previous = self.kept[-1].copies if self.kept else {}
        copies = {name: held for name, held in previous.items() if self._still_serves(name, held, sums)}
        fresh = {name: slot.tensor for name, slot in slots.items() if name not in copies}
        parts, shares = self._cut(fresh, sums)
        sizes = {name: _size(parts.get(name, tensor)) for name, tensor in fresh.items()}
        self.size = sum(sizes.values()) + sum(one.size for one in copies.values())
        held = {id(one): one.size for snapshot in self.kept for one in snapshot.copies.values()}
        self._store.require(sum(held.values()) + sum(sizes.values()))
        with ExitStack() as undo:
            for name, tensor in fresh.items():
                still = changed_by_passes is not None and name not in changed_by_passes and slots[name].kind != "buffer"
                handle = self._store.put(part := local(parts.get(name, tensor)), overlap=still)
                undo.callback(self._store.release, handle)
                copies[name] = _Copy(handle, sums[name], part.device, sizes[name], wrapper_of(tensor), shares.get(name))
            undo.pop_all()
        names = {id(slot.tensor): name for name, slot in slots.items()}
        states = [
            (optimizer, _map_leaves(dict(optimizer.state), lambda leaf: _placeholder(leaf, names)))
            for optimizer in self._state.all_optimizers
        ]
        places = {name: (slot.container, slot.key) for name, slot in slots.items() if slot.kind != "optimizer"}
        return Snapshot(step, copies, places, self._state.latest_index.layout, self._state.buffer_layout(), states)

    def _still_serves(self, name: str, held: _Copy, sums: Checksums) -> bool:
        """Once the replicas have parted, the other ranks keep no shares of this rank's value."""
        is_orphan = held.share and self._shares and not self._shares.is_replicated(name)
        return sums.get(name) == held.checksum and not is_orphan

    def _cut(self, tensors: dict[str, Tensor], sums: Checksums) -> tuple[dict[str, Tensor], dict[str, Share]]:
        if self._shares is None:
            return {}, {}
        parts = {name: part for name, one in tensors.items() if (part := self._shares.cut(name, one)) is not None}
        return parts, self._shares.describe(parts, tensors, sums) if parts else {}

    def drop(self, snapshot: Snapshot) -> None:
        self.kept.remove(snapshot)
        self._release(snapshot)

    def _release(self, snapshot: Snapshot) -> None:
        shared = {id(held) for other in (*self.kept, self._spare) if other for held in other.copies.values()}
        for held in snapshot.copies.values():
            if id(held) not in shared:
                self._store.release(held.handle)

    def restore(self, snapshot: Snapshot) -> list[str]:
        """Restores in place. If copies that are needed are damaged, names them and changes nothing."""
        present = self._state.index().layout, self._state.buffer_layout()
        snapshot.layout.restore()
        snapshot.buffers.restore()
        tensors = {name: slot.tensor for name, slot in self._state.slots().items()}
        live, copies = checksums(tensors).result(), snapshot.copies
        needed = [name for name, held in copies.items() if not held.share and live.get(name) != held.checksum]
        self.finish_copies()
        shared = {
            name: Held(held.checksum, held.share, held.device, functools.partial(self._store.get, held.handle))
            for name, held in copies.items()
            if held.share
        }
        transfers, lost = self._shares.plan(shared, tensors, live) if self._shares else ([], [])
        if damaged := self._collectives.union([*lost, *(name for name in needed if not self._is_intact(copies[name]))]):
            for layout in present:
                layout.restore()
            return damaged
        values = chain(self._gathered(transfers, shared, tensors), self._read(snapshot, needed))
        self._put_back(snapshot, values, lambda slot, saved, held: overwrite(slot, saved, held.device))
        return []

    def _gathered(
        self, transfers: list[Transfer], shared: dict[str, Held], tensors: dict[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields only what could not be written in place."""
        for transfer in transfers:
            assert self._shares is not None
            name = transfer.name
            if (fresh := self._shares.carry(transfer, shared[name], tensors.get(name))) is not None:
                yield name, fresh

    def _read(self, snapshot: Snapshot, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            saved = self._store.get(snapshot.copies[name].handle)
            assert saved is not None
            yield name, saved

    def restore_on_host(self) -> Snapshot | None:
        """Moves the run to the newest intact snapshot without a call to the device, so that it can still be saved."""
        host = torch.device("cpu")

        def move(slot: Slot | None, saved: Tensor, _: _Copy) -> Tensor:
            if slot is None or slot.kind != "parameter":
                return saved
            slot.tensor.grad, slot.tensor.data = None, saved
            return slot.tensor

        with suppress(RuntimeError):  # the wait for unfinished copies; their checksums will tell
            self._store.await_copies()
        for snapshot in reversed(self.kept):
            if all(self._is_intact(held, host) for held in snapshot.copies.values()):
                snapshot.layout.restore()
                snapshot.buffers.restore()
                self._put_back(snapshot, self._read(snapshot, snapshot.copies), move)
                return snapshot
        return None

    def _put_back(
        self,
        snapshot: Snapshot,
        values: Iterable[tuple[str, Tensor]],
        write: Callable[[Slot | None, Tensor, _Copy], Tensor],
    ) -> None:
        slots = self._state.slots()
        tensors = {name: slot.tensor for name, slot in slots.items()}
        for name, saved in values:
            slot, held = slots.get(name), snapshot.copies[name]
            tensor = write(slot, saved, held)
            tensors[name] = tensor if slot and tensor is slot.tensor else held.distribute(tensor)
            if name in snapshot.places:
                container, key = snapshot.places[name]
                container[key] = tensors[name]
        for optimizer, state in snapshot.optimizer_states:
            # Not load_state_dict, which would alias the snapshot's tensors and cast them.
            optimizer.state.clear()
            optimizer.state.update(_map_leaves(state, lambda leaf: _filled(leaf, tensors)))

    def _is_intact(self, held: _Copy, device: torch.device | None = None) -> bool:
        saved, device = self._store.get(held.handle), device or held.device
        return (
            saved is not None and checksum(saved if saved.device == device else copy_of(saved, device)) == held.checksum
        )

    def close(self) -> None:
        self.kept.clear()
        self._store.close()


def _size(tensor: Tensor) -> int:
    inner = inner_tensors(tensor)
    return sum(part.nbytes for one in inner for part in ([one] if one.layout == torch.strided else dense_parts(one)))


def _moments_per_weight(state: TrainingState) -> int:
    groups = state.parameter_groups()
    if all(isinstance(optimizer, torch.optim.SGD) for optimizer in state.optimizers):
        return int(any(group["momentum"] for group in groups))
    if all("Adafactor" in type(optimizer).__name__ for optimizer in state.optimizers):
        return int(any(group.get("beta1") for group in groups))
    return 2 + any(group.get("amsgrad") for group in groups)


def _placeholder(leaf: Any, names: dict[int, str]) -> Any:
    return _TensorNamed(names[id(leaf)]) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


def _filled(leaf: Any, tensors: dict[str, Tensor]) -> Any:
    return tensors[leaf.name] if isinstance(leaf, _TensorNamed) else copy.deepcopy(leaf)


def _map_leaves(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        mapped = copy.copy(value)
        mapped.update((key, _map_leaves(inner, change)) for key, inner in value.items())
        return mapped
    if isinstance(value, list | tuple):
        members = [_map_leaves(inner, change) for inner in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return change(value)
