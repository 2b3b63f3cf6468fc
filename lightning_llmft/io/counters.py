"""The operating system's counts of the I/O of a process and its data loaders' workers. Only Linux keeps them all."""

import multiprocessing.process
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lightning_llmft.io.schema import is_data_mapping

# The first six are in the order of /proc/PID/io.
FIELDS = ("bytes_read", "bytes_written", "reads", "writes", "storage_bytes_read", "storage_bytes_written", "seconds")
Counts = np.ndarray
_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) ..(.). \S+ \S+ \d+ +(/.*)$")
# A fork server's workers take their counts with them, so they are looked at this often.
_POLL_SECONDS = 0.1


def nothing() -> Counts:
    return np.zeros(len(FIELDS))


def counts_of(process: psutil.Process, seconds: float) -> Counts:
    """They include every child that the process has waited for."""
    found = process.io_counters()
    calls = found.read_chars, found.write_chars, found.read_count, found.write_count
    return np.array((*calls, found.read_bytes, found.write_bytes, seconds))


def process_counts(process: psutil.Process) -> Counts | None:
    """With the processor time of its children that have ended. ``None`` where the system does not count."""
    try:
        times = os.times()
        return counts_of(process, times.children_user + times.children_system)
    except (AttributeError, psutil.Error, OSError, RuntimeError, ValueError):
        return None


def worker_counts(pid: int) -> Counts | None:
    with suppress(AttributeError, psutil.Error, OSError, RuntimeError, ValueError):
        process = psutil.Process(pid)
        return counts_of(process, sum(process.cpu_times()[:2]))
    return None


class OwnCounters:
    """This process's and this thread's, less what reading them and writing the profile takes."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._excluded = [0] * len(FIELDS)
        self._file: int | None = None
        if process_counts(self._process) is not None:
            with suppress(OSError):
                self._file = os.open("/proc/thread-self/io", os.O_RDONLY)
        self.are_kept = self._file is not None

    def thread(self) -> list[int]:
        """The quick part of ``sample``. Plain lists, since after a step NumPy's code is out of every cache."""
        if self._file is None:
            return [0] * len(FIELDS)
        text = os.pread(self._file, 512, 0)
        counts = [int(word) - own for word, own in zip([*text.split()[1:12:2], b"0"], self._excluded, strict=True)]
        self._excluded[0] += len(text)
        self._excluded[2] += 1
        return counts

    @contextmanager
    def sample(self) -> Iterator[tuple[Counts, list[int]]]:
        """Yields the counts of the process and of the thread. The block's own I/O is left out of later ones."""
        before = self.thread()
        whole = process_counts(self._process) if self.are_kept else None
        try:
            yield np.array(before, float) if whole is None else whole - self._excluded, before
        finally:
            spent = [now - then for now, then in zip(self.thread(), before, strict=True)]
            self._excluded = [own + more for own, more in zip(self._excluded, spent, strict=True)]

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None


def mapped_files(pid: int) -> dict[str, int]:
    """The bytes of each data file that a process has mapped. Not by psutil, which walks every page table."""
    try:
        mappings = _MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes())
    except OSError:
        return {}
    code = {path for _, _, executable, path in mappings if executable == b"x"}
    sizes: dict[str, int] = {}
    for start, end, _, raw in mappings:
        if raw not in code and is_data_mapping(path := os.fsdecode(raw)):
            sizes[path] = sizes.get(path, 0) + int(end, 16) - int(start, 16)
    return sizes


@dataclass
class _Worker:
    phase: str
    is_child: bool
    credited: Counts = field(default_factory=nothing)


class Workers:
    """A data loader's processes, whose traffic belongs to the loader's phase whenever it happens.

    When a child is waited for, all its counts join its parent's. So workers seldom need to be looked at.
    """

    def __init__(self) -> None:
        self._known: dict[int, _Worker] = {}
        self._polled = 0.0
        self.counts: defaultdict[str, Counts] = defaultdict(nothing)  # by phase
        self.has_non_children = False  # whether some were not children, so that their last moments are missing

    @property
    def pids(self) -> list[int]:
        return list(self._known)

    def need_update(self) -> bool:
        return _alive() != self._known.keys() or (self.has_non_children and bool(self._known) and self._is_poll_due())

    def reset(self) -> None:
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
                self.has_non_children |= not is_child
        ended = [self._known.pop(pid) for pid in self._known.keys() - alive]
        if children := [one for one in ended if one.is_child]:
            owner = "data" if any(one.phase == "data" for one in children) else "validation"
            self.counts[owner] += background - sum(one.credited for one in children)
            background = nothing()
        if self._known and (phase == "validation" or (self.has_non_children and self._is_poll_due())):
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
