"""Python values saved so that they can be put back in place, with their identity."""

import argparse
import ast
import dataclasses
import itertools
import operator
import random
import weakref
from collections import deque
from collections.abc import Callable, Sized
from contextlib import suppress
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_llmft.measure.layout import Layout
from lightning_llmft.pytorch.bits import raw_bytes
from lightning_llmft.pytorch.registers import GENERATORS, generator_register, generator_state
from lightning_llmft.pytorch.user_code import is_users
from lightning_llmft.pytorch.writes import Contents, storage_key, untraced

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
DEPTH = 4
# Longer containers are saved by their members' identity. They are logs and vocabularies, not knobs.
LONGEST_SEQUENCE, _LARGEST_MAPPING = 64, 2048
# But a list may hold a tensor for each weight. Beyond these limits, a list or an array is a data set.
_MOST_TENSORS, _SMALL_ARRAY_ELEMENTS, _LARGEST_ARRAY_BYTES = 4096, 1 << 16, 1 << 24


class Scope(NamedTuple):
    """Attributes:
    copy_up_to: Bytes. Of a larger tensor, a change can be noticed but not undone.
    is_kept_elsewhere: Whether a module or a tensor's memory is in the snapshots already, or a value was registered.
    keeps_length: Whether a long sequence has the length that it had when it was first seen, as a log has not.
    """

    copy_up_to: float
    is_kept_elsewhere: Callable[[object], bool]
    keeps_length: Callable[[Sized], bool] = lambda _: False


# The keys of a dict that stayed as they were: None for a whole entry, or such keys of an inner dict.
Untouched = dict[Any, "Untouched | None"]


class Saved:
    """A value whose contents are not followed."""

    size = 0
    is_whole = True

    def __init__(self, value: Any) -> None:
        self.value = value

    def restore(self) -> Any:
        return self.value

    def untouched_since(self, earlier: "Saved | None") -> Untouched:
        return {}

    def restore_around(self, untouched: Untouched, now: Any) -> Any:
        """Leaves those entries as they are, if ``now`` is still the value that was saved."""
        return self.restore()

    def watch(self, contents: Contents) -> list["Saved"]:
        """Adds the containers within the value. Returns the parts that can change without a trace there."""
        return []

    def is_current(self) -> bool:
        return True

    def is_like(self, other: "Saved") -> bool:
        mine, theirs = self.value, other.value
        return mine is theirs or (type(mine) is type(theirs) and isinstance(mine, _PLAIN) and mine == theirs)


class _Accesses:
    count = 0


# By storage, for as long as a tensor in it is saved.
accesses: weakref.WeakValueDictionary[int, _Accesses] = weakref.WeakValueDictionary()


def note_access(storage: int, _: bool) -> None:
    """Through ``.data`` or ``.numpy()``, which may write without a new version."""
    if found := accesses.get(storage):
        found.count += 1


class _SavedTensor(Saved):
    def __init__(self, value: Tensor, scope: Scope) -> None:
        super().__init__(value)
        self._accesses = accesses.setdefault(storage_key(value), _Accesses())
        self._version = value._version + self._accesses.count
        self.size = value.nbytes
        self.is_whole = self.size <= scope.copy_up_to
        self._data = value.detach().to("cpu", copy=True, non_blocking=value.is_cuda) if self.is_whole else None

    def restore(self) -> Any:
        if self._data is not None and self._data.shape == self.value.shape:
            untraced(self.value).copy_(self._data)
        return self.value

    def watch(self, contents: Contents) -> list[Saved]:
        return [self]

    def is_current(self) -> bool:
        if self._data is None:
            return self._version == self.value._version + self._accesses.count
        now = self.value.detach().cpu()  # its wait also covers the copy that it is compared with
        return now.shape == self._data.shape and torch.equal(raw_bytes(now), raw_bytes(self._data))

    def is_like(self, other: Saved) -> bool:
        if not isinstance(other, _SavedTensor) or self.value is not other.value:
            return False
        if self._data is None or other._data is None:
            return self._version == other._version  # blind to `.data` within a step, but a GPU need not wait
        if self.value.is_cuda:
            torch.cuda.synchronize(self.value.device)
        return torch.equal(raw_bytes(self._data), raw_bytes(other._data))


class _SavedArray(Saved):
    def __init__(self, value: np.ndarray) -> None:
        super().__init__(value)
        self._data = value.copy()
        self.size = value.nbytes

    def restore(self) -> Any:
        self.value[...] = self._data
        return self.value

    def watch(self, contents: Contents) -> list[Saved]:
        return [self]

    def is_current(self) -> bool:
        return self._data.tobytes() == self.value.tobytes()

    def is_like(self, other: Saved) -> bool:
        same_array = isinstance(other, _SavedArray) and self.value is other.value
        return same_array and self._data.tobytes() == other._data.tobytes()  # type: ignore[attr-defined]


class _UncopiedArray(Saved):
    """Beside a copy it counts as changed, since nothing can tell."""

    def is_like(self, other: Saved) -> bool:
        return isinstance(other, _UncopiedArray) and self.value is other.value


class _SavedGenerator(Saved):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._state, self._bytes = generator_register(value).read(), generator_state(value)

    def restore(self) -> Any:
        generator_register(self.value).write(self._state)
        return self.value

    def watch(self, contents: Contents) -> list[Saved]:
        return [self]

    def is_current(self) -> bool:
        return self._bytes == generator_state(self.value)

    def is_like(self, other: Saved) -> bool:
        return isinstance(other, _SavedGenerator) and self.value is other.value and self._bytes == other._bytes


class _SavedCount(Saved):
    """An ``itertools.count`` cannot be set back, so another takes its place: the same one for all who shared it."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._position = repr(value)
        self._arguments = ast.literal_eval(f"[{self._position[len('count(') : -1]}]")

    def restore(self) -> Any:
        if repr(self.value) == self._position:
            return self.value
        original, stand_in = _stand_ins.get(id(self.value), (None, None))
        if original is not self.value or repr(stand_in) != self._position:
            if len(_stand_ins) > LONGEST_SEQUENCE:
                del _stand_ins[next(iter(_stand_ins))]
            _stand_ins[id(self.value)] = self.value, (stand_in := itertools.count(*self._arguments))
        return stand_in

    def watch(self, contents: Contents) -> list[Saved]:
        return [self]

    def is_current(self) -> bool:
        return self._position == repr(self.value)

    def is_like(self, other: Saved) -> bool:
        return isinstance(other, _SavedCount) and self._position == other._position


_stand_ins: dict[int, tuple[Any, Any]] = {}


class SavedLayout(Saved):
    def __init__(self, value: Any, layout: Layout) -> None:
        super().__init__(value)
        self._layout = layout

    def restore(self) -> Any:
        self._layout.restore()
        return self.value

    def is_like(self, other: Saved) -> bool:
        return isinstance(other, SavedLayout) and self._layout.is_like(other._layout)


class SavedParts(Saved):
    """A value that keeps its parts, such as a tuple. They may change within."""

    def __init__(self, value: Any, parts: list[Saved]) -> None:
        super().__init__(value)
        self.parts = parts
        self.size, self.is_whole = sum(part.size for part in parts), all(part.is_whole for part in parts)

    def restore(self) -> Any:
        for part in self.parts:
            part.restore()
        return self.value

    def watch(self, contents: Contents) -> list[Saved]:
        return [inner for part in self.parts for inner in part.watch(contents)]

    def is_like(self, other: Saved) -> bool:
        if not isinstance(other, SavedParts) or self.value is not other.value or len(self.parts) != len(other.parts):
            return False
        return all(mine.is_like(theirs) for mine, theirs in zip(self.parts, other.parts, strict=True))


class _SavedSlots(SavedParts):
    """An object without a ``__dict__``."""

    def __init__(self, value: Any, save_member: Callable[[Any], Saved]) -> None:
        slots = (one for kind in type(value).__mro__ for one in vars(kind).items())
        self._names = [name for name, slot in slots if isinstance(slot, MemberDescriptorType) and hasattr(value, name)]
        super().__init__(value, [save_member(getattr(value, name)) for name in self._names])

    def restore(self) -> Any:
        for name, part in zip(self._names, self.parts, strict=True):
            object.__setattr__(self.value, name, part.restore())
        return self.value

    def watch(self, contents: Contents) -> list[Saved]:
        return [self, *super().watch(contents)]

    def is_current(self) -> bool:
        held = (getattr(self.value, name, None) for name in self._names)
        return all(map(operator.is_, held, (part.value for part in self.parts)))


class _SavedContainer(Saved):
    """A list, deque, set or dict, or an object through its ``__dict__``."""

    def __init__(self, value: Any, container: Any, save_member: Callable[[Any], Saved] | None) -> None:
        super().__init__(value)
        self._container = container
        self._keys = list(container) if isinstance(container, dict) else None
        self._members = list(container.values() if isinstance(container, dict) else container)
        self._saved = [save_member(member) for member in self._members] if save_member else None
        self.size = 8 * len(self._members) + sum(saved.size for saved in self._saved or ())
        self.is_whole = all(saved.is_whole for saved in self._saved or ())

    def restore(self) -> Any:
        return self._fill([saved.restore() for saved in self._saved] if self._saved else self._members)

    def _entries(self) -> dict[Any, Saved]:
        return dict(zip(self._keys, self._saved, strict=True)) if self._keys and self._saved else {}

    def untouched_since(self, earlier: Saved | None) -> Untouched:
        if not isinstance(earlier, _SavedContainer) or self.value is not earlier.value:
            return {}
        old = earlier._entries()
        return {
            key: None if saved.is_like(old[key]) else saved.untouched_since(old[key])
            for key, saved in self._entries().items()
            if key in old
        }

    def restore_around(self, untouched: Untouched, now: Any) -> Any:
        def member(key: Any, saved: Saved) -> Any:
            if key not in untouched or key not in self._container:
                return saved.restore()
            held, within = self._container[key], untouched[key]
            return held if within is None else saved.restore_around(within, held)

        if not (untouched and now is self.value and (entries := self._entries())):
            return self.restore()
        return self._fill([member(key, saved) for key, saved in entries.items()])

    def _fill(self, members: list[Any]) -> Any:
        self._container.clear()
        if self._keys is not None:
            for key, member in zip(self._keys, members, strict=True):
                self._container[key] = member
        elif isinstance(self._container, set):
            self._container.update(members)
        else:
            self._container.extend(members)
        return self.value

    def watch(self, contents: Contents) -> list[Saved]:
        if not contents.has(self._container):  # every layer may refer to one config
            contents.add(self._container)
            return [part for saved in self._saved or () for part in saved.watch(contents)]
        return []

    def is_like(self, other: Saved) -> bool:
        if not isinstance(other, _SavedContainer) or self.value is not other.value:
            return False
        if self._keys != other._keys or len(self._members) != len(other._members):
            return False
        if self._saved is None or other._saved is None:
            return all(map(operator.is_, self._members, other._members))
        return all(mine.is_like(theirs) for mine, theirs in zip(self._saved, other._saved, strict=True))


def save_plain(value: Any, _: Scope) -> Saved:
    """Numbers and text by value, and everything else by identity."""
    return Saved(value)


def save_attributes(value: object, _: Scope) -> Saved:
    """An object's own attributes, by identity."""
    return _SavedContainer(value, vars(value), None)


def save(value: Any, scope: Scope, package: str, depth: int = DEPTH) -> Saved:
    """Follows containers, modules, and objects whose class is the user's or comes from ``package``, a few levels down.

    Other libraries' objects (loggers, tokenizers, connections) are not ours to rewind.
    """
    if isinstance(value, _PLAIN) or depth == 0:
        return Saved(value)
    if isinstance(value, (nn.Module, Tensor, *GENERATORS)) and scope.is_kept_elsewhere(value):
        return Saved(value)
    if isinstance(value, GENERATORS):
        return Saved(value) if isinstance(value, random.SystemRandom) else _SavedGenerator(value)
    if type(value) is itertools.count:
        with suppress(ValueError, SyntaxError):  # it counts in fractions, say
            return _SavedCount(value)
    if isinstance(value, Tensor):
        own = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_inference()
        writable = own and value.grad_fn is None and not value.is_meta and 0 not in value.stride()
        return _SavedTensor(value, scope) if writable and not value.is_quantized else Saved(value)
    if isinstance(value, np.ndarray):
        if not value.flags.writeable or value.nbytes > _LARGEST_ARRAY_BYTES:
            return Saved(value)
        is_copied = value.size <= _SMALL_ARRAY_ELEMENTS or value.nbytes <= scope.copy_up_to
        return _SavedArray(value) if is_copied else _UncopiedArray(value)
    if isinstance(value, nn.Module):
        return _save_module(value, scope)

    def save_member(member: Any) -> Saved:
        return save(member, scope, package, depth - 1)

    if isinstance(value, list | deque | set):
        return _SavedContainer(value, value, save_member if _holds_state(value, scope) else None)
    if isinstance(value, dict):
        return _SavedContainer(value, value, save_member if len(value) <= _LARGEST_MAPPING else None)
    if isinstance(value, tuple):
        is_plain = not _holds_state(value, scope) or all(isinstance(member, _PLAIN) for member in value)
        return Saved(value) if is_plain else SavedParts(value, list(map(save_member, value)))
    if not is_followed(value, package):
        return Saved(value)
    if hasattr(value, "__dict__"):
        return _SavedContainer(value, vars(value), save_member)
    return _SavedSlots(value, save_member)


def _holds_state(sequence: Any, scope: Scope) -> bool:
    if len(sequence) <= LONGEST_SEQUENCE:
        return True
    has_tensors = isinstance(sequence, list | tuple) and isinstance(sequence[0], Tensor)
    return has_tensors and len(sequence) <= _MOST_TENSORS and scope.keeps_length(sequence)


def _save_module(module: nn.Module, scope: Scope) -> Saved:
    """A module outside the model, such as an average of it or a metric."""
    parts = [part for part in module.modules() if not scope.is_kept_elsewhere(part)]
    # Each part is saved once, here, even if an attribute refers to it.
    inner = scope._replace(is_kept_elsewhere=lambda held: isinstance(held, nn.Module) or scope.is_kept_elsewhere(held))

    def save_part(part: nn.Module) -> Saved:
        return _SavedContainer(part, vars(part), lambda member: save(member, inner, "", depth=2))

    return _SavedContainer(module, parts, save_part)


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_followed(value: Any, package: str) -> bool:
    # Steps run again on retained batches, so what loads data must stay where it is.
    if isinstance(value, (type, Enum, nn.Module, Optimizer, DataLoader, Dataset, Sampler, *GENERATORS)):
        return False
    if package_of(value) == "bitsandbytes":  # a layer's first pass moves its 8-bit weight's scales there for good
        return False
    own = is_users(type(value)) or (package_of(value) == package and package not in ("torch", "lightning", "builtins"))
    return (
        own or isinstance(value, SimpleNamespace | argparse.Namespace | LRScheduler) or dataclasses.is_dataclass(value)
    )
