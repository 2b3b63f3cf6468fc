"""The operating system's counts of a process's I/O. Only Linux keeps them all."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from lightning_llmft.io.paths import is_data_mapping

# The first six are in the order of /proc/PID/io.
FIELDS = ("bytes_read", "bytes_written", "reads", "writes", "storage_bytes_read", "storage_bytes_written", "seconds")
Counts = np.ndarray
_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) ..(.). \S+ \S+ \d+ +(/.*)$")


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
        self._excluded = nothing()
        self._file: int | None = None
        if process_counts(self._process) is not None:
            with suppress(OSError):
                self._file = os.open("/proc/thread-self/io", os.O_RDONLY)
        self.are_kept = self._file is not None

    @contextmanager
    def sample(self) -> Iterator[tuple[Counts, Counts]]:
        """Yields the counts of the process and of the thread. The block's own I/O is left out of later ones."""
        before, reading = self._thread()
        whole = process_counts(self._process) if self.are_kept else None
        try:
            yield (
                before - self._excluded if whole is None else whole - reading - self._excluded,
                before - self._excluded,
            )
        finally:
            after, reading = self._thread()
            self._excluded += after + reading - before

    def _thread(self) -> tuple[Counts, Counts]:
        """The counts, and what reading them has added since."""
        if self._file is None:
            return nothing(), nothing()
        text = os.pread(self._file, 512, 0)
        return np.array((*map(int, text.split()[1:12:2]), 0.0)), _one_read(len(text))

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None


@functools.cache
def _one_read(size: int) -> Counts:
    return np.array((size, 0, 1, 0, 0, 0, 0.0))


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
