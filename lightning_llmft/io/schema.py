"""What any tool saw of a run, and the paths with a meaning of their own. ``None`` is *unknown*, never zero."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

# The upper ends of Darshan's bins, since its logs keep nothing finer.
SIZE_LIMITS = (100, 2**10, 10 * 2**10, 100 * 2**10, 2**20, 4 * 2**20, 10 * 2**20, 100 * 2**20, 2**30)
SIZE_NAMES = ("0–100 B", "100 B–1 KiB", "1–10 KiB", "10–100 KiB", "100 KiB–1 MiB", "1–4 MiB", "4–10 MiB", "10–100 MiB")
SIZE_NAMES += ("100 MiB–1 GiB", "over 1 GiB")  # type: ignore[assignment]
# Before the profiler was made, and after it has finished.
OUTSIDE = "outside"
MARK = "/llmft-phase/"
# Set by `llmft io trace`, so that each run's profile lands beside its trace.
FOLDER_VARIABLE = "LLMFT_IO_DIR"
_NO_FILE = re.compile(r"/(proc|sys)/|/dev/(?!shm/)|/dev/shm/(torch_|sem\.|__KMP)|/memfd:|[^/]")
_NO_DATA = re.compile(r".*(\.so(\.[\d.]+)?|\.so\.cache| \(deleted\))$|/usr/(lib|share)/(.*/)?(locale|gconv)/|/etc/")


@dataclass(slots=True)
class Traffic:
    """Attributes:
    metadata_ops: Calls that move no data: opens, seeks, stats, syncs and the like. Closes are not counted.
    seconds: Inside those calls and the reads and writes, summed over threads.
    sizes: Reads and writes in each of the bins ``SIZE_NAMES``.
    followers: Reads that follow a read of the same file by the same thread (for Darshan, rank), and likewise writes.
    consecutive: Those of them that begin where the one before ended.
    mapped_bytes: Mapped into memory. No tool sees how much of that was touched.
    """

    bytes_read: int | None = None
    bytes_written: int | None = None
    reads: int | None = None
    writes: int | None = None
    metadata_ops: int | None = None
    seconds: float | None = None
    sizes: list[int] | None = None
    followers: int | None = None
    consecutive: int | None = None
    mapped_bytes: int | None = None

    @classmethod
    def total(cls, parts: Iterable["Traffic"]) -> "Traffic":
        """A figure is unknown only if no part knows it."""
        whole, names = cls(), [one.name for one in fields(cls)]
        for part in parts:
            for name in names:
                if (value := getattr(part, name)) is not None and (known := getattr(whole, name)) is not None:
                    value = list(map(sum, zip(known, value, strict=True))) if name == "sizes" else known + value
                if value is not None:
                    setattr(whole, name, value)
        return whole

    @property
    def sequential_share(self) -> float | None:
        return self.consecutive / self.followers if self.followers and self.consecutive is not None else None

    @property
    def metadata_share(self) -> float | None:
        if self.metadata_ops is None or self.reads is None or self.writes is None:
            return None
        return self.metadata_ops / calls if (calls := self.metadata_ops + self.reads + self.writes) else None


@dataclass(slots=True)
class Module:
    """The bytes that one of Darshan's modules holds, and how many of them are in the run's totals."""

    bytes_read: int | None = None
    bytes_written: int | None = None
    counted_read: int = 0
    counted_written: int = 0
    is_partial: bool = False

    def add(self, traffic: Traffic, counts: bool) -> None:
        if traffic.bytes_read is not None:
            self.bytes_read = (self.bytes_read or 0) + traffic.bytes_read
            self.counted_read += counts * traffic.bytes_read
        if traffic.bytes_written is not None:
            self.bytes_written = (self.bytes_written or 0) + traffic.bytes_written
            self.counted_written += counts * traffic.bytes_written


@dataclass
class Run:
    """Attributes:
    tool: ``profiler``, ``dftracer``, ``strace`` or ``darshan``.
    phases: ``None`` if the tool cannot tell them apart.
    whole: Of the whole command, which the profiler does not see.
    files: By path and phase.
    other_traffic: By phase, through pipes, sockets and the kernel's own files.
    gaps: Why its figures may be too low.
    profile: All of io.json.
    seconds: That the command took, if ``llmft io trace`` ran it.
        parts: The files that were added up.
        modules: Darshan's, by name.
    """

    tool: str
    source: Path
    phases: dict[str, Traffic] | None = None
    whole: Traffic | None = None
    files: dict[tuple[str, str | None], Traffic] | None = None
    other_traffic: dict[str, Traffic] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    profile: dict[str, Any] | None = None
    seconds: float | None = None
    parts: list[Path] = field(default_factory=list)
    modules: dict[str, Module] | None = None


def mark(phase: str) -> None:
    """Asks for a file that does not exist. Tracers record that, and so learn the phase on their own clock."""
    os.access(MARK + phase, os.F_OK)


def is_file(path: str) -> bool:
    """As opposed to a pipe, a socket, a device or the kernel's own pages."""
    return bool(path) and not _NO_FILE.match(path)


def is_data_mapping(path: str) -> bool:
    return is_file(path) and not _NO_DATA.match(path)
