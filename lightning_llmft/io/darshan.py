"""Reads Darshan's logs, through PyDarshan. They hold totals for each file and rank, and so no phases."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import install_hint
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.io.darshan_records import MODULES
from lightning_llmft.io.schema import Run, Traffic
from lightning_llmft.io.tally import warn_of_gap

_MOST_FILES = 1024
_BINS = ("0_100", "100_1K", "1K_10K", "10K_100K", "100K_1M", "1M_4M", "4M_10M", "10M_100M", "100M_1G", "1G_PLUS")
_METADATA = ("OPENS", "SEEKS", "STATS", "FSYNCS", "FDSYNCS", "FLUSHES", "RENAME_SOURCES")


def read_darshan(paths: list[Path], source: Path) -> Run:
    """Adds up the POSIX and STDIO modules. MPI-IO and HDF5 go through the former."""
    if find_spec("darshan") is None:
        raise ConfigurationError(f"Reading {paths[0]} needs the io extra. {install_hint('io')}")
    run = Run("darshan", source)
    run.notes.append("Phases are unknown, since Darshan keeps totals. It leaves out system folders.")
    files: dict[tuple[str, str | None], Traffic] = {}
    mapped = 0
    for path in paths:
        records, by_rank = _records(path, run.gaps), Counter[tuple[str, int]]()
        header = next(records)
        for record in records:
            key = record["path"], None
            files[key] = Traffic.total([files.get(key, Traffic()), _traffic(record)])
            by_rank[record["module"], record["rank"]] += 1
            mapped += max(record.get("MMAPS", 0), 0)
        if header["full"] or _MOST_FILES in by_rank.values():
            warn_of_gap(
                run.gaps,
                f"Darshan ran out of records in {path.name}: by default it drops a process's files beyond "
                f"{_MOST_FILES:,}, so its figures are too low. Raise MAX_RECORDS and MODMEM in its configuration.",
            )
        if not set(MODULES) & set(header["modules"]):
            run.notes.append(f"{path.name} has neither POSIX nor STDIO records.")
    if mapped:
        run.notes.append(f"Files were memory-mapped {mapped:,} times. Reads of them escape Darshan.")
    run.files, run.whole = files, Traffic.total(files.values())
    return run


def _records(path: Path, gaps: list[str]) -> Iterator[dict[str, Any]]:
    # -P, so that no file in the working folder stands in for a module.
    command = [sys.executable, "-P", str(Path(__file__).with_name("darshan_records.py")), str(path.resolve())]
    header = None
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as program:
            for line in program.stdout or ():
                if line.startswith(b"{") and line.endswith(b"}\n"):
                    record = json.loads(line)
                    header = header or record
                    yield record
        errors.seek(0)
        complaints = errors.read().decode(errors="replace").strip().splitlines()
    if header is None:
        raise ConfigurationError(f"PyDarshan cannot read {path}: {(complaints or ['it crashed'])[-1].rstrip('.')}.")
    if header["is_cut"] or program.returncode or any(line.startswith("Error") for line in complaints):
        warn_of_gap(gaps, f"{path} is cut off or damaged, and was read up to there.")


def _traffic(record: dict[str, Any]) -> Traffic:
    def known(name: str) -> Any:
        return value if (value := record.get(name, -1)) >= 0 else None  # -1 stands for "not recorded"

    reads, writes = known("READS"), known("WRITES")
    traffic = Traffic(known("BYTES_READ"), known("BYTES_WRITTEN"), reads, writes)
    traffic.metadata_ops = sum(known(name) or 0 for name in _METADATA)
    traffic.seconds = sum(known(f"F_{name}_TIME") or 0.0 for name in ("READ", "WRITE", "META"))
    if record["module"] == "POSIX":
        traffic.sizes = [sum(known(f"SIZE_{verb}_{size}") or 0 for verb in ("READ", "WRITE")) for size in _BINS]
        traffic.consecutive = sum(known(name) or 0 for name in ("CONSEC_READS", "CONSEC_WRITES"))
        traffic.followers = sum(max((calls or 0) - 1, 0) for calls in (reads, writes))
    return traffic
