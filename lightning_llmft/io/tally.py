"""Adds up a tracer's calls as they stream by. It keeps something for each file, and nothing for each call."""

import bisect
import warnings
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.io.phases import PHASES
from lightning_llmft.io.schema import MARK, OUTSIDE, SIZE_LIMITS, SIZE_NAMES, Run, Traffic, is_data_mapping, is_file

MOST_FILES = 200_000
OTHER_FILES = "(other files)"


@dataclass(slots=True)
class _Sums:
    moved: list[int] = field(default_factory=lambda: [0, 0])
    calls: list[int] = field(default_factory=lambda: [0, 0])
    sizes: list[int] = field(default_factory=lambda: [0] * len(SIZE_NAMES))
    metadata_ops: int = 0
    seconds: float = 0.0
    followers: int = 0
    consecutive: int = 0
    mapped: int = 0

    def traffic(self) -> Traffic:
        rest = self.metadata_ops, self.seconds, self.sizes, self.followers, self.consecutive, self.mapped
        return Traffic(self.moved[0], self.moved[1], self.calls[0], self.calls[1], *rest)


@dataclass(slots=True)
class Process:
    """Attributes:
    phase: Its own latest mark, or else what it was started for.
    ends: Where the last read, and the last write, of each file by each thread ended.
    thread: The one whose call is being counted.
    """

    phase: str = OUTSIDE
    ends: dict[tuple[str, str, bool], int] = field(default_factory=dict)
    thread: str = ""


def phase_of_child(phase: str) -> str:
    """What training starts between two batches is a loader's worker."""
    return "data" if phase == "step" else phase


def marked_phase(path: str) -> str | None:
    return name if path.startswith(MARK) and (name := path.removeprefix(MARK)) in (*PHASES, OUTSIDE) else None


def warn_of_gap(gaps: list[str], gap: str) -> None:
    gaps.append(gap)
    warnings.warn(gap, LLMFTWarning, stacklevel=2)


class Tally:
    """Attributes:
    has_phases, has_sizes, has_times, has_mappings: What the trace has shown that it records.
    """

    def __init__(self) -> None:
        self._files: dict[tuple[str, str], _Sums] = {}
        self._others: defaultdict[str, _Sums] = defaultdict(_Sums)
        self.has_phases = self.has_sizes = self.has_times = self.has_mappings = False
        self.notes: list[str] = []
        self.gaps: list[str] = []

    def _sums(self, process: Process, path: str, seconds: float | None) -> _Sums:
        key = path, process.phase
        if (sums := self._files.get(key)) is None:
            if not is_file(path):
                sums = self._others[process.phase]
            else:
                key = key if len(self._files) < MOST_FILES else (OTHER_FILES, process.phase)
                sums = self._files.setdefault(key, _Sums())
        if seconds is not None:
            sums.seconds, self.has_times = sums.seconds + seconds, True
        return sums

    def transfer(
        self, process: Process, path: str, writes: bool, size: int | None, offset: int | None, seconds: float | None
    ) -> None:
        sums = self._sums(process, path, seconds)
        sums.calls[writes] += 1
        if size is None:
            return
        self.has_sizes = True
        sums.moved[writes] += size
        sums.sizes[bisect.bisect_left(SIZE_LIMITS, size)] += 1
        if offset is not None:
            if (end := process.ends.get(key := (process.thread, path, writes))) is not None:
                sums.followers += 1
                sums.consecutive += offset == end
            if end is not None or len(process.ends) < MOST_FILES:
                process.ends[key] = offset + size

    def metadata(self, process: Process, path: str, seconds: float | None, *, counts: bool = True) -> None:
        self._sums(process, path, seconds).metadata_ops += counts

    def mapping(self, process: Process, path: str, length: int) -> None:
        if is_data_mapping(path):
            self._sums(process, path, None).mapped += length

    def run(self, tool: str, source: Path) -> Run:
        unknown = [] if self.has_sizes else ["bytes_read", "bytes_written", "sizes", "followers", "consecutive"]
        unknown += ["seconds"] * (not self.has_times) + ["mapped_bytes"] * (not self.has_mappings)

        def known(sums: _Sums) -> Traffic:
            return replace(sums.traffic(), **dict.fromkeys(unknown))

        by_phase = {phase: [known(_Sums())] for phase in (*PHASES, OUTSIDE)}
        files: dict[tuple[str, str | None], Traffic] = {}
        for (path, phase), sums in self._files.items():
            by_phase[phase].append(files.setdefault((path, phase if self.has_phases else None), known(sums)))
        phases = {phase: Traffic.total(parts) for phase, parts in by_phase.items()}
        if len(self._files) > MOST_FILES:
            self.notes.append(f"Files beyond the first {MOST_FILES:,} are counted together, as {OTHER_FILES}.")
        if not self.has_phases:
            self.notes.append("Phases are unknown: the job had no IOProfiler, or its `access` calls were not traced.")
        others = {phase: known(sums) for phase, sums in self._others.items()}
        whole = Traffic.total(phases.values())
        return Run(tool, source, phases if self.has_phases else None, whole, files, others, self.notes, self.gaps)
