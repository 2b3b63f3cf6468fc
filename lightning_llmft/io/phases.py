"""Says what a run is busy with, to an I/O profiler if this thread has one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# `step` is all the rest of training.
PHASES = ("setup", "data", "step", "validation", "checkpoint", "snapshot")
# Gets the phase, and whether that begins, as opposed to going on after another.
Listener = Callable[[str, bool], None]


class _Current(threading.local):
    listener: Listener | None = None

    def __init__(self) -> None:
        self.base = "setup"
        self.nested: list[str] = []

    def announce(self, *, begins: bool) -> None:
        if self.listener:
            self.listener(self.nested[-1] if self.nested else self.base, begins)


_current = _Current()


def listen(listener: Listener) -> Callable[[], None]:
    """Returns the function that ends it. There is one listener, the latest."""

    def stop() -> None:
        if _current.listener is listener:
            _current.listener = None

    _current.listener, _current.base = listener, "setup"
    return stop


def switch_to(name: str) -> None:
    """Sets the phase that holds outside every ``phase`` block."""
    _current.base = name
    _current.announce(begins=True)


def enter(name: str) -> None:
    _current.nested.append(name)
    _current.announce(begins=True)


def leave() -> None:
    _current.nested.pop()
    _current.announce(begins=False)


@contextmanager
def phase(name: str) -> Iterator[None]:
    enter(name)
    try:
        yield
    finally:
        leave()


def within(name: str) -> Callable[..., Any]:
    """A wrapper that runs a method in that phase."""

    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with phase(name):
            return original(*args, **kwargs)

    return run
