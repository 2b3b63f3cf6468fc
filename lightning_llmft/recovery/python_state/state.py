"""Capturing and restoring the Python state."""

import functools
import random
import weakref
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.measure.index import TensorIndex, TrainingState
from lightning_llmft.pytorch.offloading import computing_devices
from lightning_llmft.pytorch.registers import (
    GENERATORS,
    Register,
    existing_gradients,
    generator_register,
    generator_state,
    global_generators,
    register_for,
    training_modes,
)
from lightning_llmft.pytorch.writes import Contents, storage_key
from lightning_llmft.recovery.python_state.beyond_objects import BeyondObjects
from lightning_llmft.recovery.python_state.cells import EVERYTHING, NOTHING, SMALL_TENSORS, Cell, Cells, Changes, Table
from lightning_llmft.recovery.python_state.iterators import Place, find_iterators
from lightning_llmft.recovery.python_state.saved import Saved, SavedLayout, Scope, save

_MOST_LENGTHS = 10_000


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

    def user_functions(self) -> list[Callable[..., Any]]:
        """Those that a step runs, beside the methods of these objects."""


class PythonState:
    """Captures and restores Python state, and learns which attributes belong to it."""

    def __init__(self, state: TrainingState, sources: Sources, track: Sequence[object], device: torch.device) -> None:
        self._state, self._sources, model = state, sources, state.model
        self._in_snapshots: tuple[TensorIndex | None, set[int]] = None, set()
        # Each attribute with the value that it had before it was first seen to change.
        self._followed: Cells = {}
        self._tables = [Table("", {"structure": state}, lambda *_: SavedLayout(state, state.latest_index.layout))]
        self._mortal: list[tuple[weakref.ref[Any], Cells]] = []
        self._beyond: tuple[object, BeyondObjects] = None, BeyondObjects((), ())
        self._left_alone: list[object] = []
        self._first_lengths: dict[int, int] = {}
        self._tracked: list[object] = []
        self._registered: list[object] = []
        self._generators = global_generators({device, *computing_devices(model, device)})
        self._gradients = existing_gradients(lambda: state.latest_index.parameters)
        self._registers = [*self._generators, training_modes(self._members), self._gradients]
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
        return Scope(copy_up_to, self._is_kept_elsewhere, self._keeps_length)

    def _keeps_length(self, sequence: Sized) -> bool:
        if len(self._first_lengths) > _MOST_LENGTHS:  # of lists that are made anew in each step
            self._first_lengths.clear()
        return self._first_lengths.setdefault(id(sequence), len(sequence)) == len(sequence)

    def _is_kept_elsewhere(self, value: object) -> bool:
        if (index := self._state.latest_index) is not self._in_snapshots[0]:
            self._in_snapshots = index, set(map(id, (*index.modules, *index.parameters)))
        if id(value) in self._in_snapshots[1] or any(value is one for one in self._registered + self._left_alone):
            return True
        return type(value) in (torch.Tensor, nn.Parameter) and storage_key(value) in index.storages  # type: ignore[arg-type]

    def _cells(self) -> list[Cell]:
        tables = self._sources.followed_tables() + self._tables
        return [*self._followed, *(cell for table in tables for cell in (table.mark, *table.cells()))]

    def capture(self) -> Captured:
        for entry in [entry for entry in self._mortal if entry[0]() is None]:
            self._mortal.remove(entry)
            self._followed = {cell: old for cell, old in self._followed.items() if cell not in entry[1]}
        registers = self._registers + self._sources.registers()
        return Captured(self.read_cells(), [(register, register.read()) for register in registers])

    def read_cells(self, copy_up_to: float = EVERYTHING) -> Cells:
        scope = self._scope(copy_up_to)
        return {cell: cell.read(scope) for cell in self._cells()}

    def restore(
        self,
        state: Captured,
        only: Changes | None = None,
        *,
        within_window: bool = False,
        without_device: bool = False,
    ) -> None:
        """Restores every register, and all cells or ``only`` some.

        ``within_window``, the passes before have decided which gradients exist. A fault may have changed the record.
        """
        attempt: AbstractContextManager[Any] = suppress(RuntimeError) if without_device else nullcontext()
        for cell in {**state.cells, **dict.fromkeys(self._cells())} if only is None else only:
            if cell in self._followed or cell in state.cells or cell.table.mark in state.cells:
                with attempt:
                    cell.write(self._value(state.cells, cell), only[cell] if only else None)
        self._state.index()
        for register, value in state.registers:
            if not (within_window and register is self._gradients):
                with attempt:
                    register.write(value)

    def generators(self, state: Captured | None = None) -> list[Any]:
        """The states of the global generators: within ``state``, or now."""
        if state is None:
            return [register.read() for register in self._generators]
        return [value for _, value in state.registers[: len(self._generators)]]

    def attributes(self, state: Captured) -> dict[str, Any]:
        """The values within ``state`` of the attributes that were seen to change."""
        cells = (cell for cell in self._followed if not any(cell in theirs for _, theirs in self._mortal))
        return {str(cell): saved.value for cell in cells if (saved := state.cells.get(cell))}

    def set_generators(self, states: list[Any]) -> None:
        for register, value in zip(self._generators, states, strict=False):
            register.write(value)

    def differences(self, before: Cells, after: Cells) -> Changes:
        pairs = ((cell, self._value(before, cell), self._value(after, cell)) for cell in before | after)
        return {cell: new.untouched_since(old) if new else {} for cell, old, new in pairs if _differ(old, new)}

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
        tables, functions = self._sources.searched_tables(), self._sources.user_functions()
        kinds = dict.fromkeys(table.kind for table in tables if table.kind)
        # A loop makes its lambda anew for each step.
        if (key := (kinds, [getattr(one, "__code__", type(one)) for one in functions])) != self._beyond[0]:
            hooks = (one._forward_pre_hooks | one._forward_hooks for one in self._state.latest_index.modules)
            self._beyond = key, BeyondObjects(kinds, [*functions, *(one for some in hooks for one in some.values())])
        return tables + self._beyond[1].tables

    def _scan(self, tables: list[Table], copy_up_to: float) -> Cells:
        followed, scope = set(self._cells()), self._scope(copy_up_to)
        scan = {cell: cell.read(scope) for table in tables for cell in table.cells() if cell not in followed}
        return scan | dict.fromkeys(table.mark for table in tables)

    def changed_between(self, scan: Cells, now: Cells) -> Cells:
        """The attributes that differ from ``scan``, with the values that they had then."""
        followed = set(self._cells())
        changed = (cell for cell in scan | now if cell not in followed and _differ(scan.get(cell), now.get(cell)))
        # A module that has come or gone is a change of structure, which leaves its attributes as they are.
        lasting = (cell for cell in changed if cell.table.mark in scan and cell.table.mark in now)
        return {cell: scan.get(cell) for cell in lasting if not any(cell.value is one for one in self._left_alone)}

    def follow(self, cells: Cells) -> None:
        self._followed |= cells

    def follow_while_alive(self, owner: object, table: Table) -> None:
        cells = {cell: cell.read(self._scope(EVERYTHING)) for cell in table.cells()}
        self._mortal.append((weakref.ref(owner), cells))
        self.follow(cells)

    def leave_alone(self, generator: object) -> None:
        """The self-test is to tell whether it is the recipe's, or stands for noise."""
        self._left_alone.append(generator)

    def iterators(self) -> list[Place]:
        return find_iterators(self._searched_tables())

    def not_rewound(self) -> tuple[dict[str, bytes], dict[str, Saved]]:
        """The states of the generators that nothing rewinds, and what else steps can reach in globals and closures."""
        cells = [cell for table in self._searched_tables() for cell in table.cells()]
        generators = {
            str(cell): generator_state(cell.value)
            for cell in cells
            if isinstance(cell.value, GENERATORS) and cell not in self._followed
            if not isinstance(cell.value, random.SystemRandom) and not any(cell.value is one for one in self._tracked)
        }
        # What an attribute holds too is followed through that.
        known = {id(value) for value in (*self._tracked, *(cell.value for cell in cells + self._cells()))}
        known.update(id(table.entries) for table in (cell.table for cell in cells))
        scope = self._scope(NOTHING)
        return generators, {
            name: save(value, scope, "")
            for name, value in self._beyond[1].variables()
            if isinstance(value, int | float) or known.isdisjoint([id(value), id(getattr(value, "__dict__", known))])
        }


def _differ(one: Saved | None, other: Saved | None) -> bool:
    return one is not other if one is None or other is None else not one.is_like(other)
