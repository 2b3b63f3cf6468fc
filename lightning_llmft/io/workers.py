"""The traffic of a data loader's worker processes, which belongs to the loader's phase whenever it happens."""

import multiprocessing.process
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from lightning_llmft.io.counters import Counts, nothing, worker_counts

# A fork server's workers take their counts with them, so they are looked at this often.
_POLL_SECONDS = 0.1


@dataclass
class _Worker:
    phase: str
    is_child: bool
    credited: Counts = field(default_factory=nothing)


class Workers:
    """When a child is waited for, all its counts join its parent's. So workers seldom need to be looked at.

    Attributes:
        counts: By phase.
        has_strangers: Whether some were not children, so that their last moments are missing.
    """

    def __init__(self) -> None:
        self._known: dict[int, _Worker] = {}
        self._polled = 0.0
        self.counts: defaultdict[str, Counts] = defaultdict(nothing)
        self.has_strangers = False

    @property
    def pids(self) -> list[int]:
        return list(self._known)

    def need_a_look(self) -> bool:
        return _alive() != self._known.keys() or (self.has_strangers and bool(self._known) and self._is_poll_due())

    def ignore_the_past(self) -> None:
        self.update("data", nothing())
        self.poll()
        self.counts.clear()

    def update(self, phase: str, background: Counts) -> Counts:
        """``phase`` has just ended. Takes the counts of workers that ended with it out of ``background``."""
        alive = _alive()
        for pid in alive - self._known.keys():
            with suppress(psutil.Error):
                is_child = psutil.Process(pid).ppid() == psutil.Process().pid
                self._known[pid] = _Worker("validation" if phase == "validation" else "data", is_child)
                self.has_strangers |= not is_child
        ended = [self._known.pop(pid) for pid in self._known.keys() - alive]
        if children := [one for one in ended if one.is_child]:
            owner = "data" if any(one.phase == "data" for one in children) else "validation"
            self.counts[owner] += background - sum(one.credited for one in children)
            background = nothing()
        if self._known and (phase == "validation" or (self.has_strangers and self._is_poll_due())):
            self.poll()
        return background

    def _is_poll_due(self) -> bool:
        return time.monotonic() - self._polled > _POLL_SECONDS

    def poll(self) -> None:
        self._polled = time.monotonic()
        for pid, worker in self._known.items():
            if (now := worker_counts(pid)) is not None:
                self.counts[worker.phase] += now - worker.credited
                worker.credited = now


def _alive() -> set[int]:
    # Not active_children() or exitcode, which wait for those that have ended, after the counters were read.
    processes: Any = vars(multiprocessing.process)["_children"]
    return {one.pid for one in list(processes) if getattr(one._popen, "returncode", 0) is None}
