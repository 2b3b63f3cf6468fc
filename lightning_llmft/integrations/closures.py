"""A function as it was when it first ran. A loop's lambda often reads the loop's variables, which have moved on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

from lightning_llmft.pytorch.user_code import names_used


class Bindings:
    """What the names that ``function`` reads refer to now. Those that it assigns itself are its own affair."""

    def __init__(self, function: Callable[..., Any]) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        plain = getattr(function, "__func__", function)
        self._cells: list[tuple[Any, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        if not isinstance(plain, FunctionType):
            return
        read, assigned = names_used(plain.__code__, "LOAD_GLOBAL"), names_used(plain.__code__, "STORE_GLOBAL")
        table = plain.__globals__
        self._globals = [(table, name, table[name]) for name in sorted(read - assigned) if name in table]
        assigned = names_used(plain.__code__, "STORE_DEREF")
        for name, cell in zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True):
            if name not in assigned:
                with suppress(ValueError):  # not bound yet
                    self._cells.append((cell, cell.cell_contents))

    def values(self) -> list[Any]:
        return [entry[-1] for entry in (*self._cells, *self._globals)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as exits:
            for cell, value in self._cells:
                try:
                    exits.callback(setattr, cell, "cell_contents", cell.cell_contents)
                except ValueError:
                    exits.callback(delattr, cell, "cell_contents")
                cell.cell_contents = value
            for table, name, value in self._globals:
                if name in table and table[name] is value:
                    continue  # rewound already, so what a helper assigns to it must stay
                exits.callback(table.update, {name: table[name]}) if name in table else exits.callback(table.pop, name)
                table[name] = value
            yield
