"""Telling the user's own code from libraries, and finding the names that it uses."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

# Also when they are installed from a checkout.
_FRAMEWORKS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "peft", "trl", "lightning_llmft"}
)


@functools.cache
def is_users_module(name: str) -> bool:
    if (package := name.partition(".")[0]) in _FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not (is_installed or path.is_relative_to(sysconfig.get_path("stdlib")))


def is_users(value: object) -> bool:
    """Of a class or a function."""
    return is_users_module(str(getattr(value, "__module__", None) or "builtins"))


@functools.lru_cache(maxsize=512)
def names_used(code: CodeType, operation: str) -> frozenset[str]:
    """The names that one kind of instruction refers to, in ``code`` and the functions within it."""
    own = frozenset(one.argval for one in dis.get_instructions(code) if one.opname == operation)
    return own.union(*(names_used(inner, operation) for inner in code.co_consts if isinstance(inner, CodeType)))


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals that it reads, and the variables of the functions around it."""
    table = function.__globals__
    yield from ((name, table[name]) for name in sorted(names_used(function.__code__, "LOAD_GLOBAL")) if name in table)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not bound yet
            yield name, cell.cell_contents


def reachable_functions(roots: Iterable[object]) -> list[FunctionType]:
    """The user's functions among ``roots``, and those that they name in turn."""
    found: dict[FunctionType, None] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if isinstance(value, functools.partial):
            waiting.append(value.func)
        elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            waiting.append(value.__func__)
        elif isinstance(value, FunctionType) and value not in found:
            waiting.append(getattr(value, "__wrapped__", None))
            if is_users_module(value.__globals__.get("__name__", "")):
                found[value] = None
                waiting += (held for _, held in variables_of(value))
    return list(found)


def users_line() -> str:
    """Where the user's code stands that has led to this call."""
    frame: Any = sys._getframe(1)
    while frame and not is_users_module(frame.f_globals.get("__name__", "builtins")):
        frame = frame.f_back
    return f"line {frame.f_lineno} of {frame.f_code.co_filename}" if frame else ""
