"""Divides one rank's I/O and time among the phases of its run, and writes them as a trace that Perfetto opens."""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from lightning_llmft.io.counters import FIELDS, Counts, OwnCounters, Workers, mapped_files, nothing, process_counts
from lightning_llmft.io.phases import PHASES
from lightning_llmft.io.schema import OUTSIDE, mark

# Bounds the file at about 40 MB. Validations, checkpoints and snapshots are recorded beyond it.
MOST_SPANS = 250_000
TIMELINE_VERSION = 1
_END = b"\n]}\n"
_SAVE_SECONDS = 60
_MOST_MAPPED = 20
# Between these two only the training thread is read, and the whole process every so often.
_ROUTINE, _SAMPLE_SECONDS = ("data", "step"), 1.0
_WRITES = np.array(["writ" in name for name in FIELDS])
# Logs and pipes carry less than this in that time.
_ASYNC_CHECKPOINT_BYTES = 100_000


class Timeline:
    """The file is whole after every ``flush``, so a killed run leaves one."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path, self._rank = path, rank
        self._waiting: list[tuple[str, float, float, float, float]] = []
        self._size = self._spans = 0

    @property
    def is_backed_up(self) -> bool:
        return len(self._waiting) >= 2000

    @property
    def is_cut(self) -> bool:
        return self._spans > MOST_SPANS

    def add(self, phase: str, started: float, seconds: float, read: float, written: float) -> None:
        self._spans += 1
        if not self.is_cut or phase not in ("data", "step"):
            self._waiting.append((phase, started, seconds, read, written))

    def flush(self) -> None:
        spans, self._waiting = self._waiting, []
        text = "".join(
            f',\n{{"name":"{phase}","ph":"X","pid":{self._rank},"tid":0,"ts":{started * 1e6:.0f},'
            f'"dur":{int(seconds * 1e6) - (seconds > 1e-6)},'  # rounding must not make neighbours overlap
            f'"args":{{"bytes_read":{read:.0f},"bytes_written":{written:.0f}}}}}'
            for phase, started, seconds, read, written in spans
        )
        if not self._size:
            name = {"name": "process_name", "ph": "M", "pid": self._rank, "args": {"name": f"rank {self._rank}"}}
            text = f'{{"otherData":{{"version":{TIMELINE_VERSION}}},"traceEvents":[\n{json.dumps(name)}{text}'
        with self._path.open("r+b" if self._size else "wb") as file:
            file.seek(self._size)
            file.write(text.encode() + _END)
            file.truncate()
        self._size += len(text)


class Origin(NamedTuple):
    """Where ``setup`` begins. It can be pickled, and is void in another process."""

    pid: int
    time: float
    counts: Counts | None

    @classmethod
    def now(cls) -> "Origin":
        mark("setup")
        return cls(os.getpid(), time.time(), process_counts(psutil.Process()))


class Meter:
    """``save`` is called now and then, so that a killed run leaves a profile."""

    def __init__(self, origin: Origin, rank: int, timeline: Timeline, save: Callable[[], None]) -> None:
        origin = origin if origin.pid == os.getpid() else Origin.now()
        self._rank, self._timeline, self._save = rank, timeline, save
        self._counters, self._workers = OwnCounters(), Workers()
        self._counts = {phase: nothing() for phase in PHASES}
        self._waited = dict.fromkeys(PHASES, 0.0)
        self._entries = Counter({"setup": 1})
        self._mapped: dict[str, int] = {}
        self._next_look = dict.fromkeys(PHASES, 1) | {"data": 4}
        self._phase, self._own_seconds = "setup", 0.0
        self._epoch = time.time() - time.perf_counter()
        self.started, self._since = origin.time, origin.time - self._epoch
        self._saved = self._sampled = time.perf_counter()
        with self._counters.sample() as (process, self._thread):
            self._workers.reset()
        self._others = process - self._thread
        if origin.counts is not None:
            self._counts["setup"] += process - origin.counts

    def switch(self, phase: str, begins: bool) -> None:
        if phase == (ended := self._phase):
            return
        now = time.perf_counter()
        mark(phase)
        self._entries[phase] += begins
        # A mapping lasts, as a rule, so ever rarer looks find it.
        looks = phase == OUTSIDE or (ended != "step" and self._entries[ended] >= self._next_look[ended])
        is_routine = phase in _ROUTINE and ended in _ROUTINE and now - self._sampled < _SAMPLE_SECONDS
        if is_routine and not looks and not self._workers.need_update():
            self._count_thread(self._counters.thread(), now)
        else:
            with self._counters.sample() as (process, thread):
                self._count_thread(thread, now)
                self._count_others(process - thread)
                self._sampled = now
                if looks:
                    self._next_look[ended] *= 4
                    self._find_mappings()
                if phase == OUTSIDE or now - self._saved > _SAVE_SECONDS or self._timeline.is_backed_up:
                    self._workers.poll()
                    self._saved = now
                    self._save()
        self._phase, self._since = phase, time.perf_counter()
        self._own_seconds += self._since - now

    def _count_thread(self, thread: list[int], now: float) -> None:
        phase, before, self._thread = self._phase, self._thread, thread
        if thread != before:
            self._counts[phase] += np.subtract(thread, before)
        self._waited[phase] += now - self._since
        read, written = thread[0] - before[0], thread[1] - before[1]
        self._timeline.add(phase, self._epoch + self._since, now - self._since, read, written)

    def _count_others(self, others: Counts) -> None:
        """Other threads, and children that have ended."""
        phase, background = self._phase, self._workers.update(self._phase, others - self._others)
        self._others = others
        if phase in _ROUTINE:
            # They prefetch batches, and write the checkpoints that training does not wait for.
            writes = background * _WRITES
            is_checkpoint = self._entries["checkpoint"] and writes[1] >= _ASYNC_CHECKPOINT_BYTES
            self._counts["checkpoint" if is_checkpoint else "step"] += writes
            self._counts["data"] += background - writes
        else:
            self._counts[phase] += background

    def _find_mappings(self) -> None:
        for pid in (os.getpid(), *self._workers.pids):
            self._mapped |= mapped_files(pid)
        self._mapped = dict(Counter(self._mapped).most_common(_MOST_MAPPED))

    def close(self) -> None:
        self.switch(OUTSIDE, False)
        self._counters.close()

    def record(self) -> dict[str, Any]:
        """This rank's part of the profile."""
        phases = {}
        for phase in PHASES:
            *counts, worked = (self._counts[phase] + self._workers.counts[phase]).clip(min=0).tolist()
            figures = {name: round(value) for name, value in zip(FIELDS, counts, strict=False)}
            figures["cached_bytes_read"] = max(0, figures["bytes_read"] - figures["storage_bytes_read"])
            phases[phase] = (figures if self._counters.are_kept else dict.fromkeys(figures)) | {
                "count": self._entries[phase],
                "seconds": self._waited[phase] + worked,
                "waited_seconds": self._waited[phase],
            }
        notes = {
            "This system keeps no I/O counters, so only times are known.": not self._counters.are_kept,
            "The workers' bytes include their pipes, and the Python code that each reads as it starts.": any(
                counts.any() for counts in self._workers.counts.values()
            ),
            "A fork server started the workers, so what each did after it was last looked at is missing.": (
                self._workers.has_non_children
            ),
            f"The timeline leaves out steps and batches after its first {MOST_SPANS:,} spans.": self._timeline.is_cut,
        }
        return {
            "rank": self._rank,
            "host": socket.gethostname(),
            "own_seconds": self._own_seconds,
            "phases": phases,
            "mapped_files": self._mapped,
            "notes": [note for note, holds in notes.items() if holds],
        }
