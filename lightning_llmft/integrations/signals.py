"""Holding signals back. A handler that saves a checkpoint would find a rollback or an update half done."""

import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

USER_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class HeldSignals:
    """Wraps the Python handlers that ``numbers`` have now. ``must_wait`` decides as each signal arrives."""

    def __init__(self, numbers: Iterable[int], must_wait: Callable[[int], bool], exits: ExitStack) -> None:
        self._must_wait = must_wait
        self._held: list[int] = []
        self.handlers: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        exits.callback(self.deliver)
        for number in set(numbers):
            if callable(handler := signal.getsignal(number)):
                self.handlers[number] = handler
                signal.signal(number, self._handle)
                exits.callback(self._restore, number)

    def _restore(self, number: int) -> None:
        if signal.getsignal(number) == self._handle and threading.current_thread() is threading.main_thread():
            signal.signal(number, self.handlers[number])

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._must_wait(number):
            self._held.append(number)
        else:
            self.handlers[number](number, frame)

    def drop(self, number: int) -> None:
        self._held = [held for held in self._held if held != number]

    def deliver(self) -> None:
        while self._held:
            number = self._held.pop(0)
            self.handlers[number](number, None)
