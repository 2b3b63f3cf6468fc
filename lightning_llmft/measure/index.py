"""The tensors that make up a training run's state, listed once and again when its structure changes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.layout import Layout
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.measure.stamps import DictVersions
from lightning_llmft.pytorch.modules import plain_name
from lightning_llmft.pytorch.offloading import HOOK, Offloaded, offloaded_tensors
from lightning_llmft.pytorch.quantised import CODE_BOOK, code_books, is_scale, scales_of
from lightning_llmft.pytorch.shards import is_distributed, local
from lightning_llmft.pytorch.writes import Contents, storage_key

_requires_grad, _gradient, _shard = attrgetter("requires_grad"), attrgetter("grad"), attrgetter("_local_tensor")


@dataclass(slots=True)
class Slot:
    """A state tensor and the place that holds it. ``owner`` names the parameter that an optimizer keeps it for."""

    kind: Literal["parameter", "buffer", "optimizer"]
    tensor: Tensor
    container: Any
    key: Any
    owner: str | None = None


class TensorIndex:
    """Parameters, buffers and optimizer tensors as flat lists, so that no step has to walk the model.

    Attributes:
        shards: This rank's part of each of ``tensors``.
        homes: The device of each tensor's parameter, if any optimizer tensor is paged.
        trained: The parameters that an optimizer holds.
        updated: Names and places of the floats that an update changes, by the statistic of their peaks.
        frozen: Names of the parameters that no optimizer changes, and of their scales.
        layout: Of the modules, their parameters and the optimizers' groups.
    """

    def __init__(self, state: "TrainingState", slots: dict[str, Slot]) -> None:
        optimizers, groups = state.all_optimizers, state.parameter_groups()
        self._named_modules, self.slots, self.names = state.named_modules(), slots, tuple(slots)
        self._offloaded = state.offloaded()
        self.tensors = [slot.tensor for slot in slots.values()]
        self.shards = list(map(local, self.tensors))
        self.modules = [module for _, module in self._named_modules]
        self.metrics = [module for module in self.modules if isinstance(module, Metric)]
        tables = [module._parameters for module in self.modules]
        self.parameters = [weight for table in tables for weight in table.values() if weight is not None]
        self.homes: list[torch.device] | None = None
        if any(getattr(tensor, "is_paged", False) for tensor in self.tensors):
            self.homes = [slots.get(slot.owner or name, slot).tensor.device for name, slot in slots.items()]
        self.group_layout = [(id(group), list(map(id, group["params"]))) for group in groups]
        held = {weight for _, weights in self.group_layout for weight in weights}
        # Master weights within a wrapper get their gradients only in its step.
        outer = (weight for one in state.optimizers for group in one.param_groups for weight in group["params"])
        masters = held.difference(map(id, outer), map(id, self.parameters)) if optimizers != state.optimizers else set()
        held -= masters
        self.trained = {name: slot.tensor for name, slot in slots.items() if id(slot.tensor) in held}
        learning = {name for name, weight in self.trained.items() if weight.requires_grad}
        learning.update(name for name, slot in slots.items() if id(slot.tensor) in masters)
        # Offloading gives a module new parameters in every pass.
        steady = [one for one in tables if not any(getattr(weight, "is_meta", False) for weight in one.values())]
        lists = [*(one.param_groups for one in optimizers), *(group["params"] for group in groups)]
        structure = [*(module._modules for module in self.modules), *steady, *lists]
        self.layout = Layout(() if state.wrapper_swaps_parameters else structure)
        self.frozen = {
            name
            for name, slot in slots.items()
            if name not in learning and (slot.kind == "parameter" or is_scale(name))
        }
        # Step counters say nothing.
        moments = {name for name, slot in slots.items() if slot.kind == "optimizer" and slot.tensor.dim()}
        self.updated = {"weight_max": self._floats_among(learning), "moment_max": self._floats_among(moments)}
        self._trained_names, self._weights = tuple(self.trained), list(self.trained.values())
        self._present: list[bool] = []
        self._with_gradients: tuple[tuple[str, ...], list[Tensor]] = (), []
        self._watch(optimizers, groups)

    def _floats_among(self, names: set[str]) -> tuple[tuple[str, ...], np.ndarray]:
        chosen = [name in names and has_floats(shard) for name, shard in zip(self.names, self.shards, strict=True)]
        return tuple(compress(self.names, chosen)), np.flatnonzero(chosen)

    def _watch(self, optimizers: Sequence[Optimizer], groups: list[Any]) -> None:
        self._roots = _roots(optimizers, groups)
        self._flagged = list({id(weight): weight for weight in (*self.parameters, *self._weights)}.values())
        self._flags = list(map(_requires_grad, self._flagged))
        self._distributed = list(filter(is_distributed, self.tensors))
        self._local_parts = list(map(_shard, self._distributed))
        self._contents, self._lists = (contents := Contents()), Contents()
        tables = [table for one in self.modules for table in (one._modules, one._parameters, one._buffers)]
        # TorchScript's tables are no dicts, and a lazy parameter comes to life in place.
        self._can_watch = all(isinstance(table, dict) for table in tables) and not any(map(is_lazy, self.parameters))
        # Offloaded tensors are other objects after every pass, for as long as their hooks stay.
        passing = {(id(one.table), one.key) for one in self._offloaded}
        for table in tables if self._can_watch else ():
            contents.add(table, [key for key in table if (id(table), key) not in passing])
        for module in self.modules:
            if passing and HOOK in vars(module):
                contents.add_entries(vars(module), [HOOK])
        known = set(map(id, tables))
        for slot in self.slots.values():
            if slot.kind != "optimizer" and isinstance(slot.container, dict) and id(slot.container) not in known:
                contents.add_entries(slot.container, [slot.key])
        for group in groups:
            self._lists.add(group["params"])
        self._numbers: tuple[list[dict[Any, Any]], list[Any], list[type]] = [], [], []
        for optimizer in optimizers:
            contents.add(optimizer.state)
            for entry in optimizer.state.values():
                self._watch_entry(entry)
        are_dicts = all(isinstance(one, dict) for one in contents.containers())
        self._versions = DictVersions(contents.containers() if are_dicts else ())
        self._stamp = self._versions.read()

    def _watch_entry(self, entry: Any) -> None:
        if isinstance(entry, dict):
            # A plain step counter is another object after every update.
            numbers = [key for key, value in entry.items() if isinstance(value, int | float)]
            entries, keys, kinds = self._numbers
            entries += [entry] * len(numbers)
            keys += numbers
            kinds += [type(entry[key]) for key in numbers]
            self._contents.add(entry, [key for key in entry if key not in numbers])
        elif isinstance(entry, list | tuple):
            self._lists.add(entry)
        else:
            return
        for inner in entry.values() if isinstance(entry, dict) else entry:
            self._watch_entry(inner)

    def is_current(self, optimizers: Sequence[Optimizer], groups: list[Any]) -> bool:
        return (
            self.holds(optimizers, groups)
            and list(map(_requires_grad, self._flagged)) == self._flags
            and all(map(is_, map(_shard, self._distributed), self._local_parts))
        )

    def holds(self, optimizers: Sequence[Optimizer], groups: list[Any]) -> bool:
        """Whether each tensor is still in its place, and no other has come. It asks no tensor anything."""
        roots = _roots(optimizers, groups)
        same_roots = len(roots) == len(self._roots) and all(map(is_, roots, self._roots))
        if not (self._can_watch and same_roots and self._lists.are_same()):
            return False
        if (stamp := self._versions.read()) is None or stamp != self._stamp:
            entries, keys, kinds = self._numbers
            if not (self._contents.are_same() and list(map(type, map(dict.get, entries, keys))) == kinds):
                return False
            self._stamp = stamp
        return True

    def gradients(self) -> tuple[tuple[str, ...], list[Tensor], list[Tensor]]:
        """Names, weights and gradients of the trained weights that have one. The same names are the same tuple."""
        gradients = list(map(_gradient, self._weights))
        if (present := list(map(is_not, gradients, repeat(None)))) != self._present:
            self._present = present
            self._with_gradients = tuple(compress(self._trained_names, present)), list(compress(self._weights, present))
        return *self._with_gradients, list(compress(gradients, present))

    @functools.cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @functools.cached_property
    def buffer_places(self) -> dict[str, tuple[Any, str]]:
        """Including those that hold ``None``, or a tensor that has another name too."""
        return {
            (plain_name(f"{path}.") if path else "") + key: (module._buffers, key)
            for path, module in self._named_modules
            for key in module._buffers.keys()  # noqa: SIM118
        }

    @functools.cached_property
    def storages(self) -> dict[int, list[str]]:
        """The names that share each storage."""
        found: dict[int, list[str]] = {}
        for name, shard in zip(self.names, self.shards, strict=True):
            for key in {storage_key(shard), *map(storage_key, inner_tensors(shard))} - {0}:
                found.setdefault(key, []).append(name)
        return found

    def forget_storages(self) -> None:
        """For when a tensor may have moved to another."""
        vars(self).pop("storages", None)

    def has_aliases(self) -> bool:
        """Whether some tensor outside the state holds a part of its memory too, and so can write into it unseen."""
        parts = {id(part): part for shard in self.shards for part in inner_tensors(shard)}.values()
        storages = [part.untyped_storage() for part in parts if part.layout == torch.strided]
        holders = Counter(storage._cdata for storage in storages)
        # A subclass holds the memory beside its plain view, and a storage's Python object holds it too.
        holders.update(storage_key(one) for one in self.shards if type(one) not in (Tensor, nn.Parameter))
        return any(torch._C._storage_Use_Count(one._cdata) > holders[one._cdata] + 1 for one in storages)


class TrainingState:
    """A model and its optimizers. Users add and remove tensors, so every use checks that the index still holds.

    Attributes:
        companions: Models that the steps only read, such as DPO's reference model, by the prefix of their names.
    """

    def __init__(
        self, model: nn.Module, optimizers: Callable[[], Sequence[Optimizer]], *, wrapper_swaps_parameters: bool = False
    ) -> None:
        self.model, self.wrapper_swaps_parameters = model, wrapper_swaps_parameters
        self.companions: dict[str, nn.Module] = {}
        self._optimizers = optimizers
        self._nested: tuple[list[Optimizer], list[Optimizer]] = [], []
        self._index: TensorIndex | None = None

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that the framework steps."""
        return list(self._optimizers())

    @property
    def all_optimizers(self) -> list[Optimizer]:
        """With those that they wrap."""
        if (outer := self.optimizers) != self._nested[0]:
            self._nested = outer, _with_wrapped(outer)
        return self._nested[1]

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        seen: set[nn.Module] = set()
        roots = {"": self.model} | self.companions
        return [named for prefix, root in roots.items() for named in root.named_modules(seen, prefix)]

    def offloaded(self) -> list[Offloaded]:
        return [one for root in (self.model, *self.companions.values()) for one in offloaded_tensors(root)]

    def index(self) -> TensorIndex:
        if self._index is None or not self._index.is_current(self.all_optimizers, self.parameter_groups()):
            self._index = TensorIndex(self, self._list_slots())
        return self._index

    @property
    def latest_index(self) -> TensorIndex:
        """Unchecked, for where no user code has run since ``index``."""
        return self._index or self.index()

    def slots(self) -> dict[str, Slot]:
        return self.index().slots

    def _list_slots(self) -> dict[str, Slot]:
        slots = self.model_slots()
        names = {id(slot.tensor): name for name, slot in slots.items()}
        # A wrapper may show the state of the optimizer within it as its own.
        states = list(map(_state_of, self.all_optimizers))
        for number, state in enumerate({id(one): one for one in states}.values()):
            suffix = f" of optimizer {number}" if number else ""
            for owner, entry in state.items():
                parameter = names.get(id(owner), owner if isinstance(owner, str) else f"<{id(owner):x}>")
                for path, container, key, tensor in _tensors_within(entry, "", state, owner):
                    slots[parameter + path + suffix] = Slot("optimizer", tensor, container, key, parameter)
        for number, books in enumerate(filter(None, map(code_books, self.all_optimizers))):
            slots |= {f"{CODE_BOOK} {number} ({key})": Slot("buffer", books[key], books, key) for key in books}
        return slots

    def model_slots(self) -> dict[str, Slot]:
        """Parameters and buffers, listed afresh. A tied tensor appears once, under its first name."""
        slots: dict[str, Slot] = {}
        seen: set[int] = set()
        offloaded = {(id(one.table), one.key): one for one in self.offloaded()}

        def add(name: str, kind: Any, container: Any, key: Any) -> None:
            if elsewhere := offloaded.get((id(container), key)):
                if elsewhere.store is None:
                    return
                container, key = elsewhere.store, elsewhere.stored_key
            tensor = container[key]
            if tensor is not None and id(tensor) not in seen and not tensor.is_meta and not is_lazy(tensor):
                seen.add(id(tensor))
                slots[name] = Slot(kind, tensor, container, key)

        for path, module in self.named_modules():
            if not (len(module._parameters) or len(module._buffers)):
                continue
            prefix = plain_name(f"{path}.") if path else ""
            for key in module._parameters.keys():  # noqa: SIM118  (TorchScript's table is not iterable)
                add(prefix + key, "parameter", module._parameters, key)
                for suffix, table, entry in scales_of(module, key):
                    add(f"{prefix}{key}.{suffix}", "buffer", table, entry)
            for key in module._buffers.keys():  # noqa: SIM118
                add(prefix + key, "buffer", module._buffers, key)
        for number, group in enumerate(self.parameter_groups()):
            for index in range(len(group["params"])):
                add(f"parameter {index} of group {number}", "parameter", group["params"], index)
        return slots

    def buffer_layout(self) -> Layout:
        return Layout(module._buffers for module in self.index().modules)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return list({id(group): group for one in self.all_optimizers for group in one.param_groups}.values())

    def trained(self) -> dict[str, Tensor]:
        return self.index().trained

    def gradients(self) -> dict[str, Tensor]:
        names, _, gradients = self.index().gradients()
        return dict(zip(names, gradients, strict=True))


def has_floats(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1 and tensor.numel() > 0


def _with_wrapped(optimizers: list[Optimizer]) -> list[Optimizer]:
    found = list(optimizers)
    for wrapper in found:  # which grows
        # Each rank has another part of that one's state, which would pass for replicas that disagree.
        attributes = {} if type(wrapper).__name__ == "ZeroRedundancyOptimizer" else getattr(wrapper, "__dict__", {})
        for value in attributes.values():
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found += [one for one in dict.fromkeys(filter(_is_optimizer, held)) if one not in found]
    return found


def _state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """torchao's CPUOffloadOptimizer has none."""
    if not hasattr(optimizer, "state"):
        name = type(getattr(optimizer, "optimizer", optimizer)).__name__
        raise UnsupportedSetup(
            f"{name} has no `state`, so its tensors can be neither checked nor restored. To save GPU memory, use a "
            "paged or an 8-bit optimizer."
        )
    return optimizer.state


def _is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer)


def _roots(optimizers: Sequence[Optimizer], groups: list[Any]) -> list[object]:
    """Loading a state dict replaces these."""
    return [*optimizers, *(one.state for one in optimizers), *groups, *(group["params"] for group in groups)]


def _tensors_within(value: Any, path: str, container: Any, key: Any) -> Iterator[tuple[str, Any, Any, Tensor]]:
    if isinstance(value, Tensor):
        yield path, container, key, value
    elif isinstance(value, dict | list | tuple):
        for inner_key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_within(inner, f"{path}[{inner_key}]", value, inner_key)
