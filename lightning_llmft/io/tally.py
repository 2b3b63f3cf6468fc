"""Adds up a tracer's calls as they stream by. It keeps something for each file, and nothing for each call."""

import bisect
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.files.decoding import lines_of
from lightning_llmft.io.phases import PHASES
from lightning_llmft.io.schema import MARK, OUTSIDE, SIZE_LIMITS, SIZE_NAMES, Run, Traffic, is_data_mapping, is_file
from lightning_llmft.text import counted

MOST_FILES = 200_000
OTHER_FILES = "(other files)"
# What a line raises that does not have the expected shape.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def _no_traffic() -> Any:
    """With every figure known, and so ready to be added to."""
    return Traffic(0, 0, 0, 0, 0, 0.0, [0] * len(SIZE_NAMES), 0, 0, 0)


@dataclass(slots=True)
class Process:
    phase: str = OUTSIDE  # its own latest mark, or else what it was started for
    # Where the last read, and the last write, of each file by each thread ended.
    ends: dict[tuple[str, str, bool], int] = field(default_factory=dict)
    thread: str = ""  # the one whose call is being counted


def phase_of_child(phase: str) -> str:
    """What training starts between two batches is a loader's worker."""
    return "data" if phase == "step" else phase


def marked_phase(path: str) -> str | None:
    return name if path.startswith(MARK) and (name := path.removeprefix(MARK)) in (*PHASES, OUTSIDE) else None


def warn_of_gap(gaps: list[str], gap: str) -> None:
    gaps.append(gap)
    warnings.warn(gap, LLMFTWarning, stacklevel=2)


class Tally:
    def __init__(self) -> None:
        self._files: dict[tuple[str, str], Traffic] = {}
        self._others: defaultdict[str, Traffic] = defaultdict(_no_traffic)
        # What the trace has shown that it records.
        self.has_phases = self.has_sizes = self.has_times = self.has_mappings = False
        self.notes: list[str] = []
        self.gaps: list[str] = []

    def read(self, path: Path, tool: str, count: Callable[[str], None]) -> None:
        """``count`` gets each line, and raises on one that ``tool`` did not write."""
        known, unreadable, is_last_whole = len(self.gaps), 0, True
        for line in lines_of(path, lambda gap: warn_of_gap(self.gaps, gap)):
            try:
                count(line)
                is_last_whole = True
            except UNREADABLE:
                unreadable, is_last_whole = unreadable + 1, False
        if not is_last_whole and known == len(self.gaps):
            warn_of_gap(self.gaps, f"{path} is cut off, and was read up to there.")
        if unreadable := unreadable - (not is_last_whole):
            warn_of_gap(self.gaps, f"{path}: passed over {counted(unreadable, 'line')} that {tool} did not write.")

    def _sums(self, process: Process, path: str, seconds: float | None) -> Any:
        key = path, process.phase
        if (sums := self._files.get(key)) is None:
            if not is_file(path):
                sums = self._others[process.phase]
            else:
                key = key if len(self._files) < MOST_FILES else (OTHER_FILES, process.phase)
                sums = self._files.setdefault(key, _no_traffic())
        if seconds is not None:
            sums.seconds, self.has_times = (sums.seconds or 0) + seconds, True
        return sums

    def transfer(
        self, process: Process, path: str, writes: bool, size: int | None, offset: int | None, seconds: float | None
    ) -> None:
        sums = self._sums(process, path, seconds)
        if writes:
            sums.writes, sums.bytes_written = sums.writes + 1, sums.bytes_written + (size or 0)
        else:
            sums.reads, sums.bytes_read = sums.reads + 1, sums.bytes_read + (size or 0)
        if size is None:
            return
        self.has_sizes = True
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
            self._sums(process, path, None).mapped_bytes += length

    def run(self, tool: str, source: Path) -> Run:
        unknown = [] if self.has_sizes else ["bytes_read", "bytes_written", "sizes", "followers", "consecutive"]
        unknown += ["seconds"] * (not self.has_times) + ["mapped_bytes"] * (not self.has_mappings)

        def known(sums: Traffic) -> Traffic:
            return replace(sums, **dict.fromkeys(unknown))

        by_phase = {phase: [known(_no_traffic())] for phase in (*PHASES, OUTSIDE)}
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
