"""The places that hold Python state: the entries of an object's, a class's or a module's dict."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning_llmft.recovery.python_state.saved import Saved, Scope, Untouched, package_of, save

# How large a tensor may be, in bytes, and still be copied.
NOTHING, SMALL_TENSORS, EVERYTHING = -1, 1 << 20, math.inf
_NO_KEY = object()


@dataclass(frozen=True)
class Table:
    """A dict, or an object's ``__dict__``, whose entries are saved one by one.

    Attributes:
        kind: The class of the object whose attributes these are.
        of_class: The class whose own attributes these are.
    """

    label: str
    entries: dict[Any, Any]
    save: Callable[[Any, Scope], Saved]
    ignored: frozenset[str] = frozenset()
    # A callback's flags mean "already warned" or "switched on". Rewinding one would repeat what it guards.
    rewind_flags: bool = True
    only: frozenset[str] | None = None
    kind: type | None = None
    of_class: type | None = None

    @classmethod
    def of(cls, label: str, owner: object, ignored: Iterable[str] = (), *, rewind_flags: bool = True) -> "Table":
        save_value = functools.partial(save, package=package_of(owner))
        return cls(label, vars(owner), save_value, frozenset(ignored), rewind_flags, kind=type(owner))

    @property
    def package(self) -> str:
        return self.kind.__module__.partition(".")[0] if self.kind else ""

    @property
    def mark(self) -> "Cell":
        """An empty cell, by which a scan tells a table that lacked an entry from one that did not exist."""
        return Cell(id(self.entries), _NO_KEY, self)

    def cells(self) -> Iterator["Cell"]:
        keys = list(self.entries) if self.only is None else sorted(self.only & self.entries.keys())
        return (Cell(id(self.entries), key, self) for key in keys if key not in self.ignored)


@dataclass(frozen=True, slots=True)
class Cell:
    """One entry of a table."""

    table_id: int
    key: Any
    table: Table = field(compare=False)

    @property
    def value(self) -> Any:
        return self.table.entries.get(self.key)

    def read(self, scope: Scope) -> Saved | None:
        entries = self.table.entries
        return self.table.save(entries[self.key], scope) if self.key in entries else None

    def holds(self, saved: Saved) -> bool:
        return self.value is saved.value

    def write(self, saved: Saved | None, untouched: Untouched | None = None) -> None:
        entries, kind = self.table.entries, self.table.of_class
        if saved is not None:
            value = saved.restore_around(untouched or {}, self.value)
            setattr(kind, self.key, value) if kind else entries.__setitem__(self.key, value)
        elif self.key in entries:
            delattr(kind, self.key) if kind else entries.pop(self.key)

    @property
    def is_flag(self) -> bool:
        return isinstance(self.value, bool)

    def __str__(self) -> str:
        return f"{self.table.label}.{self.key}".lstrip(".")


Cells = dict[Cell, Saved | None]
# The cells that changed, each with what in it did not.
Changes = dict[Cell, Untouched]
