"""Python values saved so that they can be put back in place, with their identity."""

import dataclasses
import operator
import random
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_DEPTH = 4
# Longer containers are saved by their members' identity. They are logs and vocabularies, not knobs.
_LONGEST_SEQUENCE, _LARGEST_MAPPING = 64, 2048


class Saved:
    """A value whose contents are not followed."""

    size = 0

    def __init__(self, value: Any) -> None:
        self.value = value

    def restore(self) -> Any:
        return self.value

    def is_like(self, other: "Saved") -> bool:
        mine, theirs = self.value, other.value
        return mine is theirs or (type(mine) is type(theirs) and isinstance(mine, _PLAIN) and mine == theirs)


class _SavedTensor(Saved):
    def __init__(self, value: Tensor, with_data: bool) -> None:
        super().__init__(value)
        self._version = value._version
        self._data = value.detach().to("cpu", copy=True, non_blocking=value.is_cuda) if with_data else None
        self.size = value.nbytes

    def restore(self) -> Any:
        if self._data is not None and self._data.shape == self.value.shape:
            self.value.data.copy_(self._data)
        return self.value

    def is_like(self, other: Saved) -> bool:
        # Comparing the data would make a GPU wait.
        return isinstance(other, _SavedTensor) and self.value is other.value and self._version == other._version


class _SavedArray(Saved):
    def __init__(self, value: np.ndarray) -> None:
        super().__init__(value)
        self._data = value.copy()
        self.size = value.nbytes

    def restore(self) -> Any:
        self.value[...] = self._data
        return self.value

    def is_like(self, other: Saved) -> bool:
        same_array = isinstance(other, _SavedArray) and self.value is other.value
        return same_array and self._data.tobytes() == other._data.tobytes()  # type: ignore[attr-defined]


class _SavedContainer(Saved):
    """A list, deque, set or dict, or an object through its ``__dict__``."""

    def __init__(self, value: Any, container: Any, save_member: Callable[[Any], Saved] | None) -> None:
        super().__init__(value)
        self._container = container
        self._keys = list(container) if isinstance(container, dict) else None
        self._members = list(container.values() if isinstance(container, dict) else container)
        self._saved = [save_member(member) for member in self._members] if save_member else None
        self.size = 8 * len(self._members) + sum(saved.size for saved in self._saved or ())

    def restore(self) -> Any:
        for saved in self._saved or ():
            saved.restore()
        self._container.clear()
        if self._keys is not None:
            for key, member in zip(self._keys, self._members, strict=True):
                self._container[key] = member
        elif isinstance(self._container, set):
            self._container.update(self._members)
        else:
            self._container.extend(self._members)
        return self.value

    def is_like(self, other: Saved) -> bool:
        if not isinstance(other, _SavedContainer) or self.value is not other.value:
            return False
        if self._keys != other._keys or len(self._members) != len(other._members):
            return False
        if self._saved is None or other._saved is None:
            return all(map(operator.is_, self._members, other._members))
        return all(mine.is_like(theirs) for mine, theirs in zip(self._saved, other._saved, strict=True))


def save_attributes(value: object) -> Saved:
    """An object's own attributes, by identity."""
    return _SavedContainer(value, vars(value), None)


def save(value: Any, package: str, *, with_data: bool = True, depth: int = _DEPTH) -> Saved:
    """Follows containers, and objects whose class comes from ``package``, a few levels down.

    Other libraries' objects (loggers, tokenizers, connections) are not ours to rewind. Without ``with_data``
    the result serves to notice a change, and cannot undo one that happened inside a tensor.
    """
    if isinstance(value, _PLAIN) or depth == 0:
        return Saved(value)
    if isinstance(value, Tensor):
        own = type(value) is Tensor and value.layout == torch.strided and not value.is_inference()
        writable = own and value.grad_fn is None and not value.is_meta and 0 not in value.stride()
        return _SavedTensor(value, with_data) if writable else Saved(value)
    if isinstance(value, np.ndarray):
        return _SavedArray(value) if value.flags.writeable and value.size <= 1 << 16 else Saved(value)

    def save_member(member: Any) -> Saved:
        return save(member, package, with_data=with_data, depth=depth - 1)

    if isinstance(value, list | deque | set):
        return _SavedContainer(value, value, save_member if len(value) <= _LONGEST_SEQUENCE else None)
    if isinstance(value, dict):
        return _SavedContainer(value, value, save_member if len(value) <= _LARGEST_MAPPING else None)
    return _SavedContainer(value, vars(value), save_member) if _is_followed(value, package) else Saved(value)


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_followed(value: Any, package: str) -> bool:
    if isinstance(value, (type, nn.Module, Optimizer, *GENERATORS)) or not hasattr(value, "__dict__"):
        return False
    own = package_of(value) == package and package not in ("torch", "lightning", "builtins")
    return own or isinstance(value, SimpleNamespace | LRScheduler) or dataclasses.is_dataclass(value)
