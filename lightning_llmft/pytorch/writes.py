"""Noticing, without reading any tensor, that Python code may have changed something."""

from collections.abc import Callable, Collection, Iterable
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from lightning_llmft.pytorch.shards import local

_MISSING = object()
_version = attrgetter("_version")
# Gets a storage's key, and whether a tensor has just been moved to that storage.
Listener = Callable[[int, bool], None]
_listeners: dict[str, list[Listener]] = {"data": [], "numpy": [], "data_ptr": []}


class Contents:
    """Remembers which objects some containers hold, and tells without a Python loop whether they still do."""

    def __init__(self) -> None:
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._whole: set[int] = set()
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sequences: list[Collection[Any]] = []
        self._members: list[Any] = []

    def add(self, container: Collection[Any], keys: Iterable[Any] | None = None) -> None:
        """Its length, and its members: all of them, or those of a dict that ``keys`` name."""
        self._containers.append(container)
        self._lengths.append(len(container))
        if keys is not None:
            assert isinstance(container, dict)
            self.add_entries(container, keys)
            return
        self._whole.add(id(container))
        if container:
            sequences = [container, container.values()] if isinstance(container, dict) else [container]
            self._sequences += sequences
            self._members += chain.from_iterable(sequences)

    def has(self, container: object) -> bool:
        """Whether all its members were added."""
        return id(container) in self._whole

    def add_entries(self, table: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            self._tables.append(table)
            self._keys.append(key)
            self._values.append(dict.get(table, key, _MISSING))

    def containers(self) -> list[Any]:
        return list({id(one): one for one in (*self._containers, *self._tables)}.values())

    def have_same_lengths(self) -> bool:
        return list(map(len, self._containers)) == self._lengths

    def have_same_members(self) -> bool:
        named = map(dict.get, self._tables, self._keys, repeat(_MISSING))
        return all(map(is_, named, self._values)) and all(map(is_, chain.from_iterable(self._sequences), self._members))

    def are_same(self) -> bool:
        return self.have_same_lengths() and self.have_same_members()


def version_of(tensor: Tensor) -> int:
    """Counts PyTorch's own writes. Hardware leaves no such trace, and nor does a write through ``.data``."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(version_of, tensors))


def storage_key(tensor: Tensor) -> int:
    """The same for all views of some memory; 0 for a tensor that has none of its own."""
    try:
        return local(tensor).untyped_storage()._cdata
    except RuntimeError:
        return 0


def untraced(tensor: Tensor) -> Tensor:
    """``tensor.data``, of which no listener hears."""
    return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined]


class _Traced:
    """Stands in for one of the ways to a tensor's memory that its version does not count."""

    def __init__(self, name: str) -> None:
        self.replaced, self._listeners = vars(Tensor).get(name), _listeners[name]  # another library's stand-in
        self._original = self.replaced or vars(torch._C.TensorBase)[name]

    @torch.compiler.disable
    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        if tensor is not None:
            self._tell(tensor, False)
        return self._original.__get__(tensor, kind)

    def _tell(self, tensor: Tensor, is_moved: bool) -> None:
        with torch._C.DisableTorchFunction():
            key = storage_key(tensor)
        for listener in self._listeners:
            listener(key, is_moved)


class _TracedData(_Traced):
    @torch.compiler.disable
    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._tell(tensor, False)
        self._original.__set__(tensor, value)
        self._tell(tensor, True)


def listen(listener: Listener, names: Collection[str] = ("data", "numpy")) -> Callable[[], None]:
    """Calls ``listener`` before any code gets one of these attributes of a tensor. Returns the function that ends it.

    A ``TorchFunctionMode`` would see those too, but it turns PyTorch's fast paths off, and so changes bits.
    """

    def stop() -> None:
        for name in names:
            _listeners[name].remove(listener)
            if not _listeners[name] and isinstance(traced := vars(Tensor).get(name), _Traced):
                setattr(Tensor, name, traced.replaced) if traced.replaced else delattr(Tensor, name)

    for name in names:
        if not (_listeners[name] or isinstance(vars(Tensor).get(name), _Traced)):
            setattr(Tensor, name, (_TracedData if name == "data" else _Traced)(name))
        _listeners[name].append(listener)
    return stop
