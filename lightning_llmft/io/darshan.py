"""Reads Darshan's logs, through PyDarshan. They hold totals for each file and rank, and so no phases."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import file_errors, install_hint
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.io.archives import DAMAGE, decompressed
from lightning_llmft.io.darshan_modules import READ, TIMELINES, WITHOUT_BYTES, Layers
from lightning_llmft.io.jobs import Part
from lightning_llmft.io.schema import Module, Run, Traffic
from lightning_llmft.io.tally import warn_of_gap
from lightning_llmft.text import byte_size, listed

_MAGIC = 6567223
_JOB_AND_PROCESS = re.compile(r"_id(\d+)-(\d+)_")
Record = dict[str, Any]


def is_log(head: bytes) -> bool:
    return _MAGIC in (int.from_bytes(head[8:16], "little"), int.from_bytes(head[8:16], "big"))


def darshan_parts(paths: list[Path], gaps: list[str]) -> list[Part]:
    """A log that cannot be read is left out, unless all are such."""
    if len(paths) == 1:
        return [Part(paths, None)]
    parts, unscheduled = [], set()
    failures: list[str] = []
    for path, header, _ in _logs(paths, (), failures, []):
        job, named = str(header["job"]), _JOB_AND_PROCESS.search(path.name)
        # Outside a scheduler, Darshan takes a process's number for the job's, and a fork inherits that.
        if job in (header["parent"], named and named[2]):
            unscheduled.add((header["user"], job))
        start, end = header["span"]
        span = start, max(start, end)  # the log of a killed process has no end
        parts.append(Part([path], (header["user"], job), span, header["command"], is_child=bool(header["parent"])))
    for part in parts:
        part.is_scheduled = part.scope not in unscheduled
    _report_failures(failures, len(paths), gaps)
    return parts


def read_darshan(paths: list[Path], source: Path) -> Run:
    run, layers, full = Run("darshan", source), Layers(), defaultdict(list)
    failures: list[str] = []
    for path, header, records in _logs(paths, READ, failures, run.gaps):
        for name in sorted(layers.add(header, records)):
            full[name].append(path.name)
    _report_failures(failures, len(paths), run.gaps)
    run.files, run.whole, run.modules = layers.files, Traffic.total(layers.files.values()), dict(layers.modules)
    run.notes.append("Phases are unknown, since Darshan keeps totals. It leaves out system folders.")
    for name, logs in full.items():
        module = run.modules.get(name, Module())
        if name in ("POSIX", "STDIO") or module.counted_read or module.counted_written:
            warn_of_gap(
                run.gaps,
                f"Darshan's {name} module ran out of records in {listed(logs)}: by default it drops a process's files "
                "beyond 1,024, so its figures are too low. Raise MAX_RECORDS and MODMEM in its configuration.",
            )
        else:
            run.notes.append(f"The {name} module is incomplete in {listed(logs)}. The totals do not rest on it.")
    _name_modules(run, run.modules, run.whole)
    if layers.mappings:
        run.notes.append(f"Files were memory-mapped {layers.mappings:,} times. Reads of them escape Darshan.")
    return run


def _name_modules(run: Run, modules: dict[str, Module], whole: Traffic) -> None:
    if not run.files:
        run.notes.append(f"{run.source.name} has no records of files.")
    for name, module in modules.items():
        read = (module.bytes_read or 0) - module.counted_read
        written = (module.bytes_written or 0) - module.counted_written
        if read or written:
            seen = f"{name} saw {byte_size(read)} read and {byte_size(written)} written"
            if read > (whole.bytes_read or 0) or written > (whole.bytes_written or 0):
                run.gaps.append(f"{seen}, more than the layers that are added up. So the totals may be too low.")
            else:
                run.notes.append(f"{seen} that another layer also records. They are counted once.")
    if timelines := [name for name in modules if name in TIMELINES]:
        run.notes.append(f"Not added, as they are timelines of other modules' bytes: {', '.join(timelines)}.")
    if unknown := [name for name in modules if name not in (*READ, *TIMELINES, *WITHOUT_BYTES)]:
        warn_of_gap(run.gaps, f"Whatever moved through these modules is not in the totals: {', '.join(unknown)}.")


def _report_failures(failures: list[str], tried: int, gaps: list[str]) -> None:
    if len(failures) == tried:
        raise ConfigurationError(f"PyDarshan cannot read {listed(failures, separator='; ')}.")
    if failures:
        warn_of_gap(gaps, f"Left out, so the totals may be too low: PyDarshan cannot read {listed(failures, 3, '; ')}.")


def _logs(
    paths: list[Path], modules: Sequence[str], failures: list[str], gaps: list[str]
) -> Iterator[tuple[Path, Record, Iterator[Record]]]:
    """Each log with its header and its records. One program reads all, and another takes over where it crashes."""
    if find_spec("darshan") is None:
        raise ConfigurationError(f"Reading {paths[0]} needs the io extra. {install_hint('io')}")

    def records(path: Path, is_cut: bool, lines: Iterator[Record]) -> Iterator[Record]:
        while "module" in (line := next(lines)):
            yield line
        if is_cut or any(complaint.startswith("Error") for complaint in line["complaints"]):
            warn_of_gap(gaps, f"{path} is cut off or damaged, and was read up to there.")

    with tempfile.TemporaryDirectory() as scratch:
        lines = _lines([_plain(path, Path(scratch, str(place))) for place, path in enumerate(paths)], modules)
        for path in paths:
            if "complaints" in (header := next(lines)):
                failures.append(f"{path}: {header['complaints'][-1].removeprefix('Error: ').rstrip('.')}")
            else:
                yield path, header, (rest := records(path, header["is_cut"], lines))
                list(rest)
        list(lines)


def _plain(path: Path, copy: Path) -> str:
    """Darshan's library reads no log that was compressed afterwards."""
    with file_errors(f"Cannot read {path}"):
        with path.open("rb") as file:
            if is_log(file.read(16)):
                return str(path.resolve())
        with decompressed(path) as file, copy.open("wb") as target, suppress(*DAMAGE):
            shutil.copyfileobj(file, target, 4096)
    return str(copy)


def _lines(paths: list[str], modules: Sequence[str]) -> Iterator[Record]:
    """Those of each log end with its complaints."""
    # -P, so that no file in the working folder stands in for a module.
    command = [sys.executable, "-P", str(Path(__file__).with_name("darshan_records.py")), *modules]
    done = 0
    while done < len(paths):
        with tempfile.TemporaryFile("w+") as listing, tempfile.TemporaryFile("w+", errors="replace") as errors:
            json.dump(paths[done:], listing)
            listing.seek(0)
            with subprocess.Popen(command, stdin=listing, stdout=subprocess.PIPE, stderr=errors) as program:
                for line in program.stdout or ():
                    if line.startswith(b"{") and line.endswith(b"}\n"):
                        done += "complaints" in (record := json.loads(line))
                        yield record
            errors.seek(0)
            if program.returncode == 1 and (said := errors.read().strip()):  # before it came to any log
                raise ConfigurationError(f"PyDarshan does not start: {said.splitlines()[-1].rstrip('.')}.")
        if done < len(paths):
            done += 1
            yield {"complaints": ["Error: it crashed"]}
