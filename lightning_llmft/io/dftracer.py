"""Reads DFTracer's traces: one file for each process, with one JSON record a line."""

import bisect
import itertools
import json
import posixpath
import re
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_llmft.files.decoding import lines_of
from lightning_llmft.io.jobs import Part
from lightning_llmft.io.schema import MARK, OUTSIDE, Run
from lightning_llmft.io.tally import UNREADABLE, Process, Tally, marked_phase, phase_of_child
from lightning_llmft.text import listed

# Release 2.2 numbers the kinds of record that earlier ones spelt as letters.
_CALL, _DEFINITION = (1, "X"), (4, "M")
_SECONDS = {"NS": 1e-9, "US": 1e-6, "MS": 1e-3, "SEC": 1.0}
_TRANSFER = re.compile(r"(p|f)?(read|write)v?(64)?")
_COPY = re.compile(r"sendfile(64)?|copy_file_range")
_METADATA = re.compile(r".*(open|stat|seek|sync|access|link|dir|trunc|creat|rename|remove|chmod|chown|advise|alloc).*")
_UNNAMED = "/(file without a name)"
_FIRST_LINES = 50
_TIME = re.compile(r'"ts": ?"?(\d+)')


@dataclass
class _Birth:
    """What a file's first records say of its process."""

    host: str = ""
    pid: int | None = None
    parent: int | None = None
    command: str = ""
    time: float | None = None
    tick: float = 1e-6


def _birth(path: Path) -> _Birth:
    birth = _Birth()
    for line in itertools.islice(lines_of(path), _FIRST_LINES):
        with suppress(*UNREADABLE):
            name, details = (record := _record(line))["name"], record.get("args", {})
            birth.host = str(details.get("hhash") or details.get("hostname") or birth.host)
            if name == "CM" and details["name"] == "time_metric":
                birth.tick = _SECONDS[details["value"]]
            elif name == "start" and record["cat"] == "dftracer":
                birth.pid, birth.time = int(record["pid"]), float(record["ts"]) * birth.tick
                birth.command = str(details.get("cmd_hash") or details.get("cmd") or "")
                birth.parent = int(details["ppid"])
                break
    return birth


def dftracer_parts(paths: list[Path]) -> list[Part]:
    """DFTracer records no job. Files in one folder are taken for one run, unless their times say otherwise."""
    births = {path: _birth(path) for path in paths}
    traced = {(path.parent, birth.host, birth.pid) for path, birth in births.items() if birth.pid is not None}
    parts = []
    for path, birth in births.items():
        span = None
        if birth.time is not None:
            times = (float(found[1]) for line in deque(lines_of(path), _FIRST_LINES) if (found := _TIME.search(line)))
            span = birth.time, max(birth.time, max(times, default=0) * birth.tick)
        is_child = (path.parent, birth.host, birth.parent) in traced or "-fork.pfw" in path.name
        parts.append(Part([path], path.parent, span, birth.command, is_child=is_child))
    return parts


def read_dftracer(paths: list[Path], source: Path) -> Run:
    tally, names = Tally(), dict[Any, str]()
    readers: defaultdict[str, _Reader] = defaultdict(lambda: _Reader(tally, names))
    # One for each host, since two may use the same process number.
    by_path = {path: readers[_birth(path).host] for path in paths}
    for path, reader in by_path.items():
        reader.survey(path)
    for path, reader in by_path.items():
        reader.read(path)
    tally.has_mappings = tally.has_sizes
    if empty := [str(path) for path in paths if next(lines_of(path), None) is None]:
        tally.gaps.append(f"Empty, as after a kill, so the calls of their processes are missing: {listed(empty)}.")
    if unfinished := [pid for reader in readers.values() for pid in reader.born.keys() - reader.ended]:
        tally.gaps.append(
            f"The trace of process {listed(map(str, sorted(unfinished)))} has no end, so its last calls may be missing."
        )
    if not tally.has_sizes:
        tally.notes.append("Bytes are unknown. Trace with DFTRACER_INC_METADATA=1, and without aggregation.")
    return tally.run("dftracer", source)


class _Reader:
    def __init__(self, tally: Tally, names: dict[Any, str]) -> None:
        self.tally = tally
        self.born: dict[int, tuple[int, float]] = {}
        self.ended: set[int] = set()
        self._names = names
        self._folders: dict[int, Any] = {}
        self._tick = 1e-6
        # By process: when what a child would be started for changed, and to what.
        self._changes: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)

    def survey(self, path: Path) -> None:
        """A child uses names that its parent's file defines, and its phase is in that file too."""
        for line in lines_of(path):
            if any(word in line for word in ('"FH"', '"CM"', '"access"', '"start"', '"end"', MARK)):
                with suppress(*UNREADABLE):  # `read` reports it
                    self._survey(_record(line))

    def _survey(self, record: dict[str, Any]) -> None:
        name, details, pid = record["name"], record.get("args", {}), int(record["pid"])
        if record["ph"] in _DEFINITION:
            if name == "FH":
                self._names[details["value"]] = str(details["name"])
            elif name == "CM" and details["name"] == "time_metric":
                self._tick = _SECONDS[details["value"]]
        elif record.get("cat") == "dftracer" and name == "start":
            self.born.setdefault(pid, (int(details.get("ppid", 0)), float(record["ts"])))
            self._folders[pid] = details.get("cwd")
        elif record.get("cat") == "dftracer" and name == "end":
            self.ended.add(pid)
        elif phase := marked_phase(self._name(details)):
            changes = self._changes[pid]
            if not changes or changes[-1][1] != phase_of_child(phase):
                changes.append((float(record["ts"]), phase_of_child(phase)))

    def _name(self, details: dict[str, Any]) -> str:
        return str(details.get("fname") or self._names.get(details.get("fhash"), _UNNAMED))

    def _first_phase(self, pid: int) -> str:
        for _ in range(len(self.born)):
            if pid not in self.born:
                break
            pid, moment = self.born[pid]
            if earlier := bisect.bisect(self._changes[pid], (moment, "")):
                return self._changes[pid][earlier - 1][1]
        return OUTSIDE

    def read(self, path: Path) -> None:
        processes: dict[int, Process] = {}
        positions: dict[tuple[str, str], int] = {}

        def count(line: str) -> None:
            if (
                (record := _record(line)) is not None
                and record["ph"] in _CALL
                and record.get("cat") in ("POSIX", "STDIO")
            ):
                if (pid := int(record["pid"])) not in processes:
                    processes[pid] = Process(self._first_phase(pid))
                self._call(processes[pid], pid, record, positions)

        self.tally.read(path, "DFTracer", count)

    def _call(self, process: Process, pid: int, record: dict[str, Any], positions: dict[tuple[str, str], int]) -> None:
        name, details, seconds = record["name"], record.get("args", {}), float(record["dur"]) * self._tick
        folder = self._folders.get(pid)
        path = posixpath.normpath(posixpath.join(self._names.get(folder, "/(working folder)"), self._name(details)))
        process.thread = str(record.get("tid", pid))
        stream = process.thread, path  # descriptors are not recorded
        result = max(int(details["ret"]), 0) if "ret" in details else None
        if phase := marked_phase(path):
            process.phase, self.tally.has_phases = phase, True
        elif match := _TRANSFER.fullmatch(name):
            size = result * int(details.get("size", 1)) if result and match[1] == "f" else result
            offset = int(details["offset"]) if match[1] == "p" and "offset" in details else positions.get(stream)
            self.tally.transfer(process, path, match[2] == "write", size, offset, seconds)
            if match[1] != "p" and offset is not None:
                positions[stream] = offset + (size or 0)
        elif _COPY.fullmatch(name):  # only one of its two files is named
            source, target = (_UNNAMED, path) if name.startswith("send") else (path, _UNNAMED)
            self.tally.transfer(process, source, False, result, None, seconds / 2)
            self.tally.transfer(process, target, True, result, None, seconds / 2)
        elif name in ("mmap", "mmap64"):
            self.tally.mapping(process, path, int(details.get("length", 0)))
        elif name in ("close", "fclose"):
            positions.pop(stream, None)
            self.tally.metadata(process, path, seconds, counts=False)
        elif name == "chdir":
            self._names[path], self._folders[pid] = path, path
        elif _METADATA.fullmatch(name):
            if "open" in name and name != "opendir":
                positions[stream] = 0
            elif name.startswith("lseek") and result is not None:
                positions[stream] = result
            elif "seek" in name:  # fseek does not return where it went
                positions.pop(stream, None)
            self.tally.metadata(process, path, seconds)


def _record(line: str) -> Any:
    """``None`` for a bracket around the records."""
    return json.loads(text) if (text := line.strip("[], ")) else None
