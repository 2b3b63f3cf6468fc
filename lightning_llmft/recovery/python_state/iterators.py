"""Iterators cannot be rewound, so a step that runs again is stopped before it takes anything from one."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_llmft.engine.policy import Unrepeatable
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import DEPTH, LONGEST_SEQUENCE, is_followed

_NO_HOLDERS = frozenset({bool, int, float, str, type(None), tuple})


class Place(NamedTuple):
    name: str
    container: Any
    key: Any

    def get(self) -> Any:
        try:
            return self.container[self.key]
        except LookupError:
            return None


class _Tripwire:
    def __init__(self, name: str, iterator: Any) -> None:
        self._name, self._iterator = name, iterator

    def __iter__(self) -> "_Tripwire":
        return self

    def __next__(self, *_: object) -> Any:
        raise Unrepeatable(
            f"it reads from the iterator {self._name}, which cannot be rewound. Move that into the data loader, or "
            "take the next item between steps and keep it in an attribute"
        )

    send = __next__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def find_iterators(tables: list[Table]) -> list[Place]:
    found: list[Place] = []
    seen: set[int] = set()

    def search(name: str, container: Any, key: Any, package: str, depth: int) -> None:
        if type(value := container[key]) in _NO_HOLDERS or not depth:
            return
        if _is_beyond_rewinding(value):
            found.append(Place(name, container, key))
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict | list) and len(value) <= LONGEST_SEQUENCE:
                for inner in list(value) if isinstance(value, dict) else range(len(value)):
                    search(f"{name}[{inner!r}]", value, inner, package, depth - 1)
            elif hasattr(value, "__dict__") and is_followed(value, package):
                for inner in list(vars(value)):
                    search(f"{name}.{inner}", vars(value), inner, package, depth - 1)

    for table in tables:
        for cell in table.cells() if table.of_class is None else ():
            search(str(cell), table.entries, cell.key, table.package, DEPTH)
    return found


def _is_beyond_rewinding(value: object) -> bool:
    """A file is an iterator too, but steps write to theirs."""
    is_iterator = isinstance(value, Iterator) and not isinstance(value, itertools.count | io.IOBase)
    return is_iterator and not (is_followed(value, "") or hasattr(type(value), "write"))


@contextmanager
def tripwires(places: list[Place]) -> Iterator[None]:
    wires = [(one, _Tripwire(one.name, held)) for one in places if _is_beyond_rewinding(held := one.get())]
    for place, wire in wires:
        place.container[place.key] = wire
    try:
        yield
    finally:
        for place, wire in wires:
            if place.get() is wire:
                place.container[place.key] = wire._iterator
