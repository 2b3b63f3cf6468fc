"""Arguments as users give them, with checks that report every problem at once."""

import difflib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from os import PathLike
from pathlib import Path

from lightning_llmft.errors import ConfigurationError


class Problems:
    """Collects what is wrong with the arguments of ``owner``; leaving the ``with`` block raises them."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self.found: list[str] = []

    def __enter__(self) -> "Problems":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None and self.found:
            raise ConfigurationError(f"{self._owner}: " + "; ".join(self.found) + ".")

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            self.found.append(problem)

    def integer(
        self, name: str, value: object, minimum: int, *, maximum: float = math.inf, optional: bool = False
    ) -> None:
        if optional and value is None:
            return
        valid = isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum
        limit = "" if maximum == math.inf else f" and at most {maximum:g}"
        self.require(valid, f"`{name}` must be an integer of at least {minimum}{limit}, got {value!r}")

    def flag(self, name: str, value: object) -> None:
        self.require(isinstance(value, bool), f"`{name}` must be True or False, got {value!r}")

    def path(self, name: str, value: object) -> None:
        self.require(value is None or isinstance(value, str | PathLike), f"`{name}` must be a path, got {value!r}")

    def list_of(self, name: str, value: object, kinds: type | tuple[type, ...], described: str) -> None:
        valid = isinstance(value, list | tuple) and all(isinstance(item, kinds) for item in value)
        self.require(valid, f"`{name}` must be a list of {described}, got {value!r}")

    def positive(self, name: str, value: object, maximum: float = math.inf, *, optional: bool = False) -> None:
        if optional and value is None:
            return
        valid = isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= maximum
        limit = "" if maximum == math.inf else f" and at most {maximum:g}"
        self.require(valid, f"`{name}` must be a number above 0{limit}, got {value!r}")

    def not_negative(self, name: str, value: object) -> None:
        valid = isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0
        self.require(valid, f"`{name}` must be a number of at least 0, got {value!r}")

    def one_of(self, name: str, value: object, allowed: Iterable[str]) -> None:
        options = list(allowed)
        if value not in options:
            self.found.append(f"`{name}` {not_among(value, options)}")


def not_among(value: object, options: Sequence[str]) -> str:
    return f"must be one of {', '.join(map(repr, options))}, got {value!r}{suggestion(value, options)}"


def suggestion(word: object, known: Iterable[str]) -> str:
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(str(word).lower(), names, n=1)
    return f" (did you mean {names[near[0]]!r}?)" if near else ""


def install_hint(extra: str) -> str:
    return f'In a clone of the project, run: pip install ".[{extra}]"'


@contextmanager
def file_errors(failure: str, advice: str = "") -> Iterator[None]:
    """For a path that the user gave, whose faults are theirs to correct."""
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"{failure}: {error.strerror or error}. {advice}".rstrip()) from error


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. ``Path.expanduser`` would raise on a file named ``~notes.csv``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
