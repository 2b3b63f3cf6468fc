"""Python state that is no attribute of an instance: that of classes, globals and closures."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from lightning_llmft.pytorch.user_code import is_users, names_used, reachable_functions, variables_of
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import save

# Python adds these to a class on first use.
_LAZY = frozenset({"__slotnames__", "__annotations__", "__annotate_func__", "__annotations_cache__"})
_save = functools.partial(save, package="")


class BeyondObjects:
    """Found from the code of the user's classes and functions.

    Attributes:
        tables: Class attributes, and the globals that some function assigns. They are rewound like attributes.
    """

    def __init__(self, kinds: Iterable[type], functions: Iterable[Callable[..., Any]]) -> None:
        classes = list(dict.fromkeys(base for kind in kinds for base in kind.__mro__ if is_users(base)))
        self._functions = reachable_functions([*functions, *(one for kind in classes for one in vars(kind).values())])
        self.tables = [*map(_of_class, classes), *_of_globals(self._functions)]

    def variables(self) -> Iterator[tuple[str, Any]]:
        """Other globals, and closures. They are often logs, or stand for the world outside, so none is rewound."""
        for function in self._functions:
            assigned = names_used(function.__code__, "STORE_GLOBAL")
            yield from ((name, value) for name, value in variables_of(function) if name not in assigned)


def _of_class(kind: type) -> Table:
    entries = gc.get_referents(vars(kind))[0]  # the dict behind the read-only view
    ignored = _LAZY.union(name for name in entries if name.startswith("__") or name == "_abc_impl")
    return Table(kind.__name__, entries, _save, ignored, rewind_flags=False, of_class=kind)


def _of_globals(functions: list[FunctionType]) -> list[Table]:
    assigned: dict[int, tuple[dict[str, Any], set[str]]] = {}
    for function in functions:
        if names := names_used(function.__code__, "STORE_GLOBAL"):
            assigned.setdefault(id(function.__globals__), (function.__globals__, set()))[1].update(names)
    return [Table("", table, _save, only=frozenset(names), rewind_flags=False) for table, names in assigned.values()]
