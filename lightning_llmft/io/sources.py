"""From the paths that a user names to runs. A file is known by its content."""

import hashlib
import itertools
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.decoding import lines_of
from lightning_llmft.files.documents import read_document
from lightning_llmft.io import archives, strace
from lightning_llmft.io.darshan import darshan_parts, is_log, read_darshan
from lightning_llmft.io.dftracer import dftracer_parts, read_dftracer
from lightning_llmft.io.jobs import Part, into_runs, paths_of
from lightning_llmft.io.profile import PROFILE_FORMAT, profile_runs, read_profile
from lightning_llmft.io.schema import Run
from lightning_llmft.io.strace_files import number_of, strace_parts
from lightning_llmft.io.tally import warn_of_gap
from lightning_llmft.io.tracing import MANIFEST_FORMAT, MANIFEST_NAME, MANIFEST_VERSION, TOOLS
from lightning_llmft.text import listed

_FIRST_LINES = 20
_FOLDER_DEPTH = 4
_ARCHIVE_DEPTH = 2
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_IDENTIFYING_BYTES = 2**16
_CLOCK = re.compile(rb"\d\d:\d\d:\d\d|\d{9}\.\d")
Kinds = dict[Path, str]


@dataclass
class Study:
    """Runs of one job."""

    runs: list[Run] = field(default_factory=list)
    plain_seconds: list[float] = field(default_factory=list)  # that the command took each time without a tracer
    commands: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def load(paths: list[Path], tools: tuple[str, ...] = ("profiler", *TOOLS), *, run_per_path: bool = False) -> Study:
    """With ``run_per_path``, all that a tool wrote below one of the ``paths`` is one run, whatever it shows."""
    study = Study()
    with tempfile.TemporaryDirectory(prefix="llmft-io-") as scratch:
        finder = _Finder(Path(scratch), study.notes)
        with _with_names(finder.shown):
            named = {path.resolve(): path for path in map(user_path, paths)}.values()
            loose = [_add_traced_runs(study, finder.find(path), tools) for path in named]
            if not run_per_path:
                loose = [{file: kind for kinds in loose for file, kind in kinds.items()}]
            for kinds, tool in itertools.product(loose, tools):
                if files := [file for file, kind in kinds.items() if kind == tool]:
                    study.runs += _runs_of(tool, files, run_per_path, study.notes)
    if len(set(map(tuple, study.commands))) > 1:
        study.notes.append("The commands differ, yet their runs are compared as repeats of one job.")
    study.notes = list(map(finder.shown, study.notes))
    for run in study.runs:
        run.source, *run.parts = (Path(finder.shown(str(path))) for path in (run.source, *run.parts))
        run.notes, run.gaps = list(map(finder.shown, run.notes)), list(map(finder.shown, run.gaps))
    return study


@contextmanager
def _with_names(shown: Callable[[str], str]) -> Iterator[None]:
    """Errors and warnings name a member by its archive, not by the scratch folder that it was unpacked to."""
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    except ConfigurationError as error:
        raise ConfigurationError(shown(str(error))) from error
    finally:
        for warning in caught:
            warnings.warn(shown(str(warning.message)), warning.category, stacklevel=4)


class _Finder:
    """Finds each file once, in folders and in archives."""

    def __init__(self, scratch: Path, notes: list[str]) -> None:
        self._scratch, self._notes = scratch, notes
        self._archives: dict[Path, Path] = {}  # by the folder that has their members
        self._found: set[Path] = set()
        self._by_content: defaultdict[tuple[str, bytes], list[Path]] = defaultdict(list)

    def shown(self, text: str) -> str:
        for folder, archive in reversed(self._archives.items()):
            text = text.replace(str(folder), str(archive))
        return text

    def find(self, path: Path) -> Kinds:
        if not path.exists():
            raise ConfigurationError(f"{path} does not exist.")
        kind = "folder" if path.is_dir() else kind_of(path)
        if kind == "folder":
            kinds = self._among(_files_below(path), 0)
        else:
            kinds = self._unpacked(path, 1) if kind == "archive" else {path: kind} if kind else {}
        if not kinds:
            what = {"folder": "holds", "archive": "is an archive that holds"}.get(kind or "", "is")
            raise ConfigurationError(f"{path} {what} no I/O profile, DFTracer trace, Darshan log or strace output.")
        if unfinished := [file for file, kind in kinds.items() if kind == "unfinished"]:
            cause = "Left out, as Darshan logs without a header, such as a kill leaves"
            warn_of_gap(self._notes, f"{cause}: {_names(unfinished)}.")
        return self._new({file: kind for file, kind in kinds.items() if kind != "unfinished"})

    def _among(self, files: list[Path], depth: int) -> Kinds:
        """Archives beside traces are more often a data set or a copy than further traces."""
        kinds = {file: kind for file in files if (kind := _listed_kind(file))}
        packed = [file for file, kind in kinds.items() if kind == "archive"]
        kinds = {file: kind for file, kind in kinds.items() if kind != "archive"}
        if not kinds and depth < _ARCHIVE_DEPTH:
            return {file: kind for archive in packed for file, kind in self._unpacked(archive, depth + 1).items()}
        if packed:
            self._notes.append(f"These archives were not read. If they hold traces, name them too: {_names(packed)}.")
        return kinds

    def _unpacked(self, archive: Path, depth: int) -> Kinds:
        (folder := self._scratch / f"{len(self._archives)}.unpacked").mkdir()
        self._archives[folder] = archive
        return self._among(archives.unpack(archive, folder, _listed_kind, self._notes), depth)

    def _new(self, kinds: Kinds) -> Kinds:
        new, copies = {}, []
        for file, kind in kinds.items():
            if file.resolve() in self._found:
                continue
            self._found.add(file.resolve())
            head = archives.head_of(file, _IDENTIFYING_BYTES)
            twins = self._by_content[_COMPRESSED.sub("", file.name), hashlib.sha256(head).digest()]
            # Two runs can leave the same strace output, if it has no time stamps.
            may_recur = kind == "strace" and not _CLOCK.search(head)
            if any(not may_recur or self._is_packed_form(file, twin) for twin in twins):
                copies.append(file)
            else:
                twins.append(file)
                new[file] = kind
        if copies:
            self._notes.append(f"Left out, as copies of files that are counted: {_names(copies)}.")
        # What a copied manifest lists is a copy too.
        copied = {file.parent for file in copies if kinds[file] == "manifest"}
        return {file: kind for file, kind in new.items() if copied.isdisjoint(file.parents)}

    def _is_packed_form(self, one: Path, other: Path) -> bool:
        return one.parent == other.parent or (self._scratch in one.parents) != (self._scratch in other.parents)


def _names(paths: list[Path]) -> str:
    return listed(map(str, paths))


def _files_below(folder: Path) -> list[Path]:
    levels = (folder.glob("/".join("*" * depth)) for depth in range(1, _FOLDER_DEPTH + 1))
    return sorted(path for level in levels for path in level if not path.name.startswith(".") and path.is_file())


def _listed_kind(path: Path) -> str | None:
    """A checkpoint is a zip archive too, so one that the user did not name must also be called an archive."""
    kind = kind_of(path)
    return None if kind == "archive" and not archives.ARCHIVE_NAME.search(path.name) else kind


def kind_of(path: Path) -> str | None:
    if archives.is_archive(head := archives.head_of(path)):
        return "archive"
    # By name too, since a process that was killed may leave nothing readable.
    if re.search(r"\.pfw(\.gz)?$", path.name):
        return "dftracer"
    if is_log(head):
        return "darshan"
    if path.suffix in (".darshan", ".darshan_partial"):  # Darshan writes the header last
        return "unfinished"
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
    if calls and 3 * calls >= len(lines):
        return "strace"
    return "archive" if not head and archives.ARCHIVE_NAME.search(path.name) else None  # cut off at its very start


def _runs_of(tool: str, files: list[Path], are_one_run: bool, notes: list[str]) -> list[Run]:
    said: list[str] = []
    if tool == "profiler":
        runs = [replace(read_profile(paths), parts=paths) for paths in profile_runs(files)]
        if are_one_run and len(runs) > 1:
            said.append(f"A profile names its ranks, so these stay apart: {_names([run.source for run in runs])}.")
    else:
        parts = _parts(tool, files, said)
        groups = [parts] if are_one_run else into_runs(parts, said)
        runs = [_read(tool, group) for group in groups]
    for run in runs:
        if len(run.parts) > 1:
            run.notes.insert(0, f"Added up as one run: {listed(map(str, run.parts), 1)}.")
    notes += [f"{tool}: {note}" for note in said]
    return runs


def _parts(tool: str, files: list[Path], gaps: list[str]) -> list[Part]:
    if tool == "darshan":
        return darshan_parts(files, gaps)
    return strace_parts(files) if tool == "strace" else dftracer_parts(files)


def _read(tool: str, parts: list[Part], source: Path | None = None) -> Run:
    paths = paths_of(parts)
    if tool == "strace":
        run = strace.read_strace([{path: number_of(path) for path in part.paths} for part in parts])
    elif tool == "darshan":
        run = read_darshan(paths, source or paths[0])
    else:
        run = read_dftracer(paths, source or paths[0].parent)
    return replace(run, parts=paths)


def _add_traced_runs(study: Study, kinds: Kinds, tools: tuple[str, ...]) -> Kinds:
    """Those that ``llmft io trace`` has listed. Returns the other files."""
    manifests = [file for file, kind in kinds.items() if kind == "manifest"]
    for manifest in manifests:
        _add_traced(study, manifest, tools)
    traced = {manifest.parent for manifest in manifests}
    return {file: kind for file, kind in kinds.items() if traced.isdisjoint(file.parents)}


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
            if tool == "profiler":
                runs = _runs_of(tool, files, False, study.notes)
            else:
                runs = [_read(tool, _parts(tool, files, study.notes), folder)]
            study.runs += [replace(run, seconds=seconds) for run in runs]
        else:
            lack = "The job has no IOProfiler." if tool == "profiler" else f"{tool} wrote nothing to {folder}."
            study.notes += [lack] * (lack not in study.notes)
