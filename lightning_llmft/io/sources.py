"""From the paths that a user names to runs. A file is known by its content."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_llmft.arguments import file_errors, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import lines_of
from lightning_llmft.files.documents import read_document
from lightning_llmft.io import strace
from lightning_llmft.io.darshan import read_darshan
from lightning_llmft.io.dftracer import read_dftracer
from lightning_llmft.io.profile import PROFILE_FORMAT, read_profile
from lightning_llmft.io.schema import Run
from lightning_llmft.io.tracing import MANIFEST_FORMAT, MANIFEST_NAME, MANIFEST_VERSION, TOOLS

_DARSHAN_MAGIC = 6567223
_FIRST_LINES = 20
_FOLDER_DEPTH = 4


@dataclass
class Study:
    """Runs of one job."""

    runs: list[Run] = field(default_factory=list)
    plain_seconds: list[float] = field(default_factory=list)  # that the command took each time without a tracer
    commands: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def load(paths: list[Path], tools: tuple[str, ...] = ("profiler", *TOOLS)) -> Study:
    study, named = Study(), []
    for path in {path.resolve(): path for path in map(user_path, paths)}.values():
        if not path.exists():
            raise ConfigurationError(f"{path} does not exist.")
        found = _files_below(path) if path.is_dir() else [path]
        kinds = {file: kind_of(file) for file in found}
        if not any(kinds.values()):
            what = "holds" if path.is_dir() else "is"
            raise ConfigurationError(f"{path} {what} no I/O profile, DFTracer trace, Darshan log or strace output.")
        manifests = [file for file, kind in kinds.items() if kind == "manifest"]
        for manifest in manifests:
            _add_traced(study, manifest, tools)
        traced = {manifest.parent for manifest in manifests}
        named += [(file, kind) for file, kind in kinds.items() if kind in tools and traced.isdisjoint(file.parents)]
    study.runs += _runs_of(named)
    if len(set(map(tuple, study.commands))) > 1:
        study.notes.append("The commands differ, yet their runs are compared as repeats of one job.")
    return study


def _files_below(folder: Path) -> list[Path]:
    levels = (folder.glob("/".join("*" * depth)) for depth in range(1, _FOLDER_DEPTH + 1))
    return sorted(path for level in levels for path in level if not path.name.startswith(".") and path.is_file())


def kind_of(path: Path) -> str | None:
    if re.search(r"\.pfw(\.gz)?$", path.name):  # a process that was killed may leave nothing readable
        return "dftracer"
    with file_errors(f"Cannot read {path}"), path.open("rb") as file:
        magic = file.read(16)[8:]
    if _DARSHAN_MAGIC in (int.from_bytes(magic, "little"), int.from_bytes(magic, "big")):
        return "darshan"
    try:
        lines = list(itertools.islice(lines_of(path), _FIRST_LINES))
    except ConfigurationError:
        return None
    text = "".join(lines)
    if MANIFEST_FORMAT in text and path.name == MANIFEST_NAME:
        return "manifest"
    if text.startswith("{") and (PROFILE_FORMAT in text or path.name == "io.json"):
        return "profiler"
    if re.search(r'"cat": ?"(dftracer|POSIX|STDIO)"', text):
        return "dftracer"
    lines = [line for line in lines if not line.startswith("> ")]
    calls = sum(bool(strace.LINE.fullmatch(line) and re.search(r"\) += [-?\d]", line)) for line in lines)
    return "strace" if calls and 3 * calls >= len(lines) else None


def _runs_of(files: Sequence[tuple[Path, str | None]]) -> list[Run]:
    """DFTracer's files in one folder are one run, and so are those of strace -ff."""
    groups: dict[tuple[str | None, Path], list[Path]] = {}
    for path, kind in dict(files).items():
        is_part = kind == "strace" and path.suffix[1:].isdigit() and int(path.suffix[1:]) > 99
        key = path.parent if kind == "dftracer" else path.with_suffix(".*") if is_part else path
        if kind == "profiler":
            key = path.with_name(re.sub(r"^io-rank\d+", "io", path.name))
        groups.setdefault((kind, key), []).append(path)
    return [_read(kind, paths, source) for (kind, source), paths in groups.items()]


def _read(kind: str | None, paths: list[Path], source: Path) -> Run:
    if kind == "profiler":
        return read_profile(sorted(paths, key=lambda path: len(path.name)))
    if kind == "strace":
        return strace.read_strace(sorted(paths, key=lambda path: (len(path.name), path.name)))
    return (read_darshan if kind == "darshan" else read_dftracer)(paths, source)


def _add_traced(study: Study, path: Path, tools: tuple[str, ...]) -> None:
    manifest = read_document(path, MANIFEST_FORMAT, MANIFEST_VERSION)
    try:
        entries = [
            (one["tool"], Path(one["folder"]).name, float(one["seconds"]), one["status"]) for one in manifest["runs"]
        ]
        study.commands.append(list(map(str, manifest["command"])))
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigurationError(f"{path} is damaged ({error!r}).") from error
    for tool, name, seconds, status in (entry for entry in entries if entry[0] in tools):
        folder = path.parent / name
        if status:
            study.notes.append(f"{folder} is left out: the command ended with status {status}.")
            continue
        if tool == "profiler":
            study.plain_seconds.append(seconds)
        # A profile that was taken under a tracer counts the tracer's own writes.
        if files := [file for file in _files_below(folder) if kind_of(file) == tool]:
            runs = _runs_of([(file, tool) for file in files]) if tool == "profiler" else [_read(tool, files, folder)]
            study.runs += [replace(run, seconds=seconds) for run in runs]
        else:
            lack = "The job has no IOProfiler." if tool == "profiler" else f"{tool} wrote nothing to {folder}."
            study.notes += [lack] * (lack not in study.notes)
