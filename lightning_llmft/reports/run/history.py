"""Finds a run's logs, and works out which launches the newest model descends from."""

import functools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.reports.run.launches import Happening, Launch, Place, add_flips, read_launches
from lightning_llmft.reports.run.records import Log, NewerLog, Record
from lightning_llmft.text import listed, printable

_EVENTS, _STRIKES = "llmft-events", "llmft-strikes"
_LOG_NAME = re.compile(r"(.+?)(-rank\d+)?(\.(?:jsonl|ndjson)(?:\.gz|\.bz2|\.xz)?)")
_VERSION_FOLDER = re.compile(r"version_\d+")
# Lightning's default_root_dir, which has the strike log, is above lightning_logs/version_N.
_LEVELS_UP = 2
_UNREADABLE_ARCHIVES = b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"\x04\x22\x4d\x18"


class Part(NamedTuple):
    """A launch whose steps before ``until`` are in the model. The rest were lost at a stop or a restart."""

    launch: Launch
    until: float

    def kept(self, happenings: list[Happening]) -> list[Happening]:
        return [one for one in happenings if one.step < self.until]


@dataclass
class History:
    """Attributes:
    launches: All that were found, oldest first.
    lineage: Those that made the newest model, oldest first.
    strikes: The strike logs' records.
    """

    path: Path
    launches: list[Launch]
    lineage: list[Part]
    strikes: list[Record]
    logs: list[Log]

    @property
    def newest(self) -> Launch:
        return self.lineage[-1].launch

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def first_step(self) -> int:
        return self.lineage[0].launch.first_step

    def relative(self, path: Path) -> str:
        return printable(os.path.relpath(path, self.folder))


def read_history(path: Path) -> History:
    if not path.exists():
        raise ConfigurationError(f"There is no file or folder {path}.")
    if not (path.is_dir() or path.is_file()):
        raise ConfigurationError(f"{path} is neither a file nor a folder. Save the log as a file first.")
    files = _files_below(path) if path.is_dir() else [path]
    logs, launches, strikes = list[Log](), list[Launch](), list[list[Record]]()
    for file in files:
        log, kind = Log(file), _kind_of(file, is_named=file == path)
        if kind == _STRIKES:
            strikes.append(list(log.records(of_strikes=True)))
        elif kind == _EVENTS and (found := read_launches(log)):
            logs.append(log)
            launches += found
            for other in _rank_files(file):
                add_flips(Log(other), found)
    if not launches:
        raise ConfigurationError(_why_nothing(path, files))
    # A copy of a log, such as its archive, holds the same launches or strikes.
    longest = {(one.began, one.first_step, one.model): one for one in sorted(launches, key=lambda one: one.last_seen)}
    launches = sorted(longest.values(), key=lambda one: one.began)
    strikes = [*{repr(found[0].fields): found for found in sorted(strikes, key=len)}.values()]
    _refuse_several_runs(path, launches)
    records = [record for found in (*strikes, _strikes_nearby(path, launches)) for record in found]
    return History(path, launches, _lineage(launches), records, logs)


def _files_below(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, name) for name in sorted(names) if _LOG_NAME.fullmatch(name)]
    return [file for file in files if file.is_file() and not file.name.startswith(".")]


def _kind_of(file: Path, *, is_named: bool) -> str | None:
    """A log may have any name, so its first record tells. Of other files, a data set say, a few lines are read."""
    is_ours = is_named or file.name.startswith((_EVENTS, _STRIKES))
    if is_ours and _is_archive(file):  # one without compression would read as a damaged log
        return None
    try:
        if next(Log(file).records(), None):
            return _EVENTS
        return _STRIKES if next(Log(file).records(of_strikes=True), None) else None
    except NewerLog:
        if is_ours:
            raise
    except ConfigurationError as error:
        if is_ours and isinstance(error.__cause__, OSError):
            raise
    return None


def _is_archive(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) in _UNREADABLE_ARCHIVES or ".tar" in file.suffixes or file.suffix == ".tgz"


def _rank_files(log: Path) -> list[Path]:
    name = _LOG_NAME.fullmatch(log.name)
    stem = name[1] + (name[2] or "") if name else log.stem
    pattern = re.compile(re.escape(stem) + r"-rank\d+(\..*)?")
    return sorted(file for file in log.parent.iterdir() if pattern.fullmatch(file.name) and file.is_file())


def _strikes_nearby(path: Path, launches: list[Launch]) -> list[Record]:
    """A strike log outside ``path`` may serve other runs too, so only this run's devices count."""
    folder = (path if path.is_dir() else path.parent).resolve()
    folders = [] if path.is_dir() else [folder]
    if _VERSION_FOLDER.fullmatch(folder.name):
        folders += folder.parents[:_LEVELS_UP]
    used = {place for one in launches for place in (*one.places, *(incident.place for incident in one.incidents))}
    logs = [Log(file) for folder in folders if (file := folder / f"{_STRIKES}.jsonl").is_file()]
    records = (record for log in logs for record in log.records(of_strikes=True))
    return [record for record in records if Place(record.text("host"), record.text("device")) in used]


def _why_nothing(path: Path, files: list[Path]) -> str:
    """About the file that was named, or else the one that should have been the log."""
    expected = files if path in files else [file for file in files if file.name.startswith(f"{_EVENTS}.")]
    if not expected:
        return (
            f"{path} holds no event log. A run with a FaultDetector writes {_EVENTS}.jsonl beside its other logs. "
            "If you gave it a name that does not end in .jsonl, name that file."
        )
    file = expected[0]
    with file.open("rb") as stream:
        head = stream.read(1 << 16)
    if not head.strip(b"\xef\xbb\xbf \t\r\n"):
        return f"{file} is empty: the run has not begun, or its log was not copied whole."
    if _is_archive(file):
        return f"{file} is an archive. Unpack it first: only a log packed alone, with gzip, bzip2 or xz, is read."
    kind = _kind_of(file, is_named=True)
    if kind == _STRIKES:
        return f"{file} is a strike log, which `llmft strikes` lists. For a report, name the run's folder."
    if kind == _EVENTS:
        return (
            f"{file} holds only injected faults. Either it is another rank's file, and you should name the run's "
            "folder, or the run had no FaultDetector."
        )
    if b'{"version": 1, "event"'.startswith(head[:22]) and head.count(b"\n") <= 1:
        return f"{file} is cut off within its first line, so it says nothing about the run."
    return (
        f"{file} is no event log of lightning-llmft: it does not begin with records that have an `event` and a `step`."
    )


@functools.cache
def _family(log: Path) -> tuple[str, ...]:
    """Launches in the same file, or in the folders version_N of one place, are tries at the same job."""
    parts = log.with_name(re.sub(r"\.(gz|bz2|xz)$", "", log.name)).parts
    return tuple(part for part in parts if not _VERSION_FOLDER.fullmatch(part))


def _parent(launch: Launch, earlier: list[Launch]) -> Launch | None:
    """The latest launch that can have written the checkpoint from which this one began."""
    step = launch.first_step
    # A launch that was killed may have come further than its log says.
    possible = [one for one in earlier if one.first_step < step and (step <= one.last_step or not one.has_ended)]
    kin = [one for one in possible if _family(one.log) == _family(launch.log)]
    alike = [one for one in kin or possible if one.model == launch.model]
    return next(reversed(alike or kin), None)


def _lineage(launches: list[Launch]) -> list[Part]:
    launch, stop = launches[-1], launches[-1].stop
    parts = [Part(launch, stop.step if stop and stop.checkpoint else math.inf)]
    while parent := _parent(launch, launches[: launches.index(launch)]):
        parts.append(Part(parent, launch.first_step))
        launch = parent
    return parts[::-1]


def _refuse_several_runs(path: Path, launches: list[Launch]) -> None:
    """An answer about the wrong model is worse than none."""
    runs = {_family(launch.log): launch for launch in launches}
    if len(runs) == 1:
        return
    for at, launch in enumerate(launches):
        if (parent := _parent(launch, launches[:at])) and _family(parent.log) != _family(launch.log):
            runs.pop(_family(parent.log), None)
    if len(runs) > 1:
        logs = [launch.log for launch in runs.values()]
        folders = [log.parent.parent if _VERSION_FOLDER.fullmatch(log.parent.name) else log.parent for log in logs]
        are_apart = len(set(folders)) == len(folders) and path not in folders
        names = listed((printable(str(one)) for one in (folders if are_apart else logs)), 10, "\n  ")
        raise ConfigurationError(f"{path} holds {len(runs):,} separate runs. Name one of them:\n  {names}")
