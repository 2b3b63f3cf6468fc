"""The operating system's counts of a process's I/O. Only Linux keeps them all."""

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
