"""Capturing and restoring the Python state."""

import functools
import math
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.measure.index import TensorIndex, TrainingState
from lightning_llmft.pytorch.registers import (
    GENERATORS,
    Register,
    generator_register,
    global_generators,
    register_for,
    training_modes,
)
from lightning_llmft.pytorch.writes import Contents
from lightning_llmft.recovery.python_state.saved import Saved, Scope, package_of, save

# How large a tensor may be, in bytes, and still be copied.
NOTHING, SMALL_TENSORS, EVERYTHING = -1, 1 << 20, math.inf


@dataclass(frozen=True)
class Table:
    """A dict, or an object's ``__dict__``, whose entries are saved one by one."""

    label: str
    entries: dict[Any, Any]
    save: Callable[[Any, Scope], Saved]
    ignored: frozenset[str] = frozenset()
    # A callback's flags mean "already warned" or "switched on". Rewinding one would repeat what it guards.
    rewind_flags: bool = True

    @classmethod
    def of(cls, label: str, owner: object, ignored: Iterable[str] = (), *, rewind_flags: bool = True) -> "Table":
        save_value = functools.partial(save, package=package_of(owner))
        return cls(label, vars(owner), save_value, frozenset(ignored), rewind_flags)

    def cells(self) -> Iterator["Cell"]:
        return (Cell(id(self.entries), key, self) for key in list(self.entries) if key not in self.ignored)


@dataclass(frozen=True, slots=True)
class Cell:
    """One entry of a table."""

    table_id: int
    key: Any
    table: Table = field(compare=False)

    def read(self, scope: Scope) -> Saved | None:
        entries = self.table.entries
        return self.table.save(entries[self.key], scope) if self.key in entries else None

    def holds(self, saved: Saved) -> bool:
        return self.table.entries.get(self.key) is saved.value

    def write(self, saved: Saved | None) -> None:
        if saved is None:
            self.table.entries.pop(self.key, None)
        else:
            self.table.entries[self.key] = saved.restore()

    @property
    def is_flag(self) -> bool:
        return isinstance(self.table.entries.get(self.key), bool)

    def __str__(self) -> str:
        return f"{self.table.label}.{self.key}".lstrip(".")


Cells = dict[Cell, Saved | None]


class WatchedScan(NamedTuple):
    """``is_current`` tells whether another scan would find the same, in a fraction of its time."""

    cells: Cells
    is_current: Callable[[], bool]


@dataclass
class Captured:
    cells: Cells
    registers: list[tuple[Register, Any]]

    @property
    def size(self) -> int:
        return sum(saved.size for saved in self.cells.values() if saved)


class Sources(Protocol):
    """Where a framework and its users keep Python state."""

    def registers(self) -> list[Register]:
        """The framework's counters and the like."""

    def followed_tables(self) -> list[Table]:
        """Tables whose every entry belongs to the Python state."""

    def searched_tables(self) -> list[Table]:
        """Attributes of users' objects. An entry joins the Python state once it is seen to change."""


class PythonState:
    """Captures and restores Python state, and learns which attributes belong to it."""

    def __init__(self, state: TrainingState, sources: Sources, track: Sequence[object], device: torch.device) -> None:
        self._state, self._sources, model = state, sources, state.model
        self._in_snapshots: tuple[TensorIndex | None, set[int]] = None, set()
        # Each attribute with the value that it had before it was first seen to change.
        self._followed: Cells = {}
        self._tables: list[Table] = []
        self._tracked: list[object] = []
        self._registered: list[object] = []
        # Offloaded weights are not where the pass draws its numbers.
        devices = {device, *(tensor.device for tensor in (*model.parameters(), *model.buffers()))}
        self._generators = global_generators(devices)
        self._registers = [*self._generators, training_modes(self._members)]
        for item in track:
            self._track(model, item)

    def _members(self) -> tuple[list[nn.Module], list[Any]]:
        index = self._state.latest_index
        return index.modules, index.parameters

    def _track(self, model: nn.Module, item: Any) -> None:
        if isinstance(item, str):
            path, _, name = item.rpartition(".")
            try:
                owner = functools.reduce(getattr, path.split("."), model) if path else model
                value = getattr(owner, name)
            except AttributeError as error:
                raise ConfigurationError(f"DualRecovery: cannot track {item!r}: {error}.") from None
            if name in getattr(owner, "__dict__", ()):
                cell = Cell(id(vars(owner)), name, Table.of(path, owner))
                self._followed[cell] = cell.read(self._scope(EVERYTHING))
        else:
            value = item
        self._tracked.append(value)
        if register := register_for(value):
            self._registers.append(register)
            self._registered.append(value)
        elif isinstance(value, dict | list | set | torch.Tensor):
            self._tables.append(Table("", {"": value}, functools.partial(save, package="")))
        elif hasattr(value, "__dict__"):
            self._tables.append(Table.of(type(value).__name__, value))
            held = [inner for inner in vars(value).values() if isinstance(inner, GENERATORS)]
            self._tracked += held
            self._registers += map(generator_register, held)
        elif not isinstance(item, str):
            raise ConfigurationError(
                f"DualRecovery: cannot track {item!r}, which does not change in place. Give the name of the "
                "module's attribute that holds it."
            )

    def _scope(self, copy_up_to: float) -> Scope:
        return Scope(copy_up_to, self._is_kept_elsewhere)

    def _is_kept_elsewhere(self, value: object) -> bool:
        if (index := self._state.latest_index) is not self._in_snapshots[0]:
            self._in_snapshots = index, set(map(id, (*index.modules, *index.parameters)))
        return id(value) in self._in_snapshots[1] or any(value is one for one in self._registered)

    def _cells(self) -> list[Cell]:
        tables = self._sources.followed_tables() + self._tables
        return [*self._followed, *(cell for table in tables for cell in table.cells())]

    def capture(self) -> Captured:
        registers = self._registers + self._sources.registers()
        return Captured(self.read_cells(), [(register, register.read()) for register in registers])

    def read_cells(self, copy_up_to: float = EVERYTHING) -> Cells:
        scope = self._scope(copy_up_to)
        return {cell: cell.read(scope) for cell in self._cells()}

    def restore(self, state: Captured, only: Iterable[Cell] | None = None) -> None:
        """Restores every register, and all cells or ``only`` some."""
        for cell in {**state.cells, **dict.fromkeys(self._cells())} if only is None else only:
            cell.write(self._value(state.cells, cell))
        for register, value in state.registers:
            register.write(value)

    def generators(self, state: Captured) -> list[Any]:
        """The states of the global generators within ``state``."""
        return [value for _, value in state.registers[: len(self._generators)]]

    def attributes(self, state: Captured) -> dict[str, Any]:
        """The values within ``state`` of the attributes that were seen to change."""
        return {str(cell): saved.value for cell in self._followed if (saved := state.cells.get(cell))}

    def set_generators(self, states: list[Any]) -> None:
        for register, value in zip(self._generators, states, strict=False):
            register.write(value)

    def differences(self, before: Cells, after: Cells) -> list[Cell]:
        return [cell for cell in before | after if _differ(self._value(before, cell), self._value(after, cell))]

    def _value(self, cells: Cells, cell: Cell) -> Saved | None:
        return cells[cell] if cell in cells else self._followed.get(cell)

    def unchanged(self, cells: Cells) -> list[Cell]:
        scope = self._scope(SMALL_TENSORS)
        return [cell for cell, old in cells.items() if not _differ(old, cell.read(scope))]

    def scan(self, copy_up_to: float) -> Cells:
        """The attributes that are not followed yet."""
        return self._scan(self._searched_tables(), copy_up_to)

    def watched_scan(self, copy_up_to: float) -> WatchedScan:
        tables, contents, index = self._searched_tables(), Contents(), self._state.latest_index
        scan, followed = self._scan(tables, copy_up_to), len(self._followed)
        for table in tables:
            contents.add(table.entries, ())
        parts = []
        for cell, saved in scan.items():
            contents.add_entries(cell.table.entries, [cell.key])
            parts += saved.watch(contents) if saved else []

        def is_current() -> bool:
            is_whole = index is self._state.latest_index and followed == len(self._followed)
            return is_whole and contents.are_same() and all(part.is_current() for part in parts)

        return WatchedScan(scan, is_current)

    def _searched_tables(self) -> list[Table]:
        self._state.index()
        return self._sources.searched_tables()

    def _scan(self, tables: list[Table], copy_up_to: float) -> Cells:
        followed, scope = set(self._cells()), self._scope(copy_up_to)
        return {cell: cell.read(scope) for table in tables for cell in table.cells() if cell not in followed}

    def changed_between(self, scan: Cells, now: Cells) -> Cells:
        """The attributes that differ from ``scan``, with the values that they had then."""
        followed = set(self._cells())
        cells = (cell for cell in scan | now if cell not in followed)
        return {cell: scan.get(cell) for cell in cells if _differ(scan.get(cell), now.get(cell))}

    def follow(self, cells: Cells) -> None:
        self._followed |= cells

    def iterators(self) -> list[str]:
        """Attributes that hold an iterator, which nothing can rewind."""
        cells = (cell for table in self._sources.searched_tables() for cell in table.cells())
        return [str(cell) for cell in cells if isinstance(cell.table.entries[cell.key], Iterator)]

    def private_generators(self) -> dict[str, bytes]:
        """The state of each generator that users' objects hold and did not register."""
        return {
            str(cell): _generator_state(value)
            for table in self._sources.searched_tables()
            for cell in table.cells()
            if isinstance(value := table.entries[cell.key], GENERATORS)
            and not isinstance(value, random.SystemRandom)
            and not any(value is tracked for tracked in self._tracked)
        }


def _generator_state(generator: Any) -> bytes:
    state = generator_register(generator).read()
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def _differ(one: Saved | None, other: Saved | None) -> bool:
    return one is not other if one is None or other is None else not one.is_like(other)
