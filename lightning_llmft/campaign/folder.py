"""A campaign's folder. Whenever the process is killed, what is there is either whole or known not to be."""

import errno
import fcntl
import functools
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import file_errors
from lightning_llmft.campaign.outcomes import Band, Course
from lightning_llmft.campaign.plan import Plan
from lightning_llmft.campaign.trials import Target, Trials
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.documents import replace_file

RESULTS_VERSION = 1


def clean_unit(precision: str) -> str:
    return f"clean-{precision}"


def clean_steps_name(precision: str) -> str:
    return f"steps-{precision}.json"


def reference_units(plan: Plan, precision: str, phase: int) -> list[str]:
    return [f"reference-{precision}-{phase}-{number}" for number in range(plan.clean_runs + 1)]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "campaign.json"
        self.rows_file = path / "trials.jsonl"
        self.page = path / "report.html"
        self.log = path / "workers.log"
        self.clean = path / "clean"
        self.scratch = path / "scratch"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and keeps other campaigns out of it."""
        lock_file = self.path / ".lock"
        with file_errors(f"Cannot write to {self.path}"):
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            if not (lock_file.exists() or self.manifest_file.exists()) and any(self.path.iterdir()):
                raise ConfigurationError(f"{self.path} holds other files. Give a new or empty folder.")
            lock = lock_file.open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Some cluster file systems have no locks at all.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise ConfigurationError(f"Another campaign is running in {self.path}.") from None
            for folder in (self.clean, self.scratch):
                folder.mkdir(exist_ok=True)
            for partial in self.clean.glob("*.partial"):
                partial.unlink(missing_ok=True)
            try:
                yield
            except ConfigurationError:
                if is_new and not self.manifest_file.exists():
                    shutil.rmtree(self.path, ignore_errors=True)
                raise
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        if not self.manifest_file.is_file():
            raise ConfigurationError(f"{self.path} holds no campaign: it has no {self.manifest_file.name}.")
        _check_version(manifest := _read(self.manifest_file), self.manifest_file)
        return manifest

    @functools.cached_property
    def plan(self) -> Plan:
        try:
            return Plan.from_json(self.manifest["plan"])
        except (KeyError, TypeError):
            raise ConfigurationError(f"{self.manifest_file} is damaged: its plan is incomplete.") from None

    def trials(self) -> Trials:
        return Trials(self.plan, [Target(**target) for target in self.manifest["targets"]])

    def write_manifest(self, fields: dict[str, Any]) -> None:
        replace_file(self.manifest_file, json.dumps({"version": RESULTS_VERSION} | fields, indent=1).encode())

    def has_rows(self) -> bool:
        """SLURM tasks may hold some that nobody has collected."""
        return any(self.rows()) or any(self.path.glob("slurm/results-*.jsonl"))

    def start_over(self) -> None:
        """For a corrected plan or recipe, before any trial has run."""
        for path in (*self.clean.iterdir(), self.manifest_file):
            path.unlink()
        for name in ("manifest", "plan"):
            vars(self).pop(name, None)

    def is_prepared(self, unit: str) -> bool:
        """Forks are large, so a user may well have deleted them."""
        if not (self.clean / f"{unit}.json").is_file():
            return False
        return all((self.clean / fork["file"]).is_file() for fork in self.prepared(unit).get("forks", {}).values())

    def prepared(self, unit: str) -> dict[str, Any]:
        return _read(self.clean / f"{unit}.json")

    def save_prepared(self, unit: str, result: dict[str, Any]) -> None:
        replace_file(self.clean / f"{unit}.json", encode(result))

    def band(self, precision: str, phase: int) -> Band:
        units = reference_units(self.plan, precision, phase)
        twin, *others = (Course(**self.prepared(unit)) for unit in units)
        return Band(twin, others, higher_is_better=self.plan.higher_is_better)

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for row, _, _ in self._lines())

    def clean_steps(self, precision: str) -> list[dict[str, Any]]:
        return _read(self.clean / clean_steps_name(precision))["steps"]

    def _lines(self) -> Iterator[tuple[dict[str, Any], int, int]]:
        """Rows with their offset and length. A last line that a kill cut short is no row."""
        if not self.rows_file.exists():
            return
        with self.rows_file.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                if line.strip():
                    yield self._row(line, number), offset, len(line)
                offset += len(line)

    def _row(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and "version" in row:
            _check_version(row, self.rows_file)
            if {"id", "trial", "site", "outcome"} <= row.keys():
                return row
        raise ConfigurationError(
            f"{self.rows_file}, line {number} is damaged. Delete that line, and the campaign runs its trial again."
        )

    @contextmanager
    def appending(self) -> Iterator[Any]:
        end = max((offset + length for _, offset, length in self._lines()), default=0)
        with self.rows_file.open("ab") as file:
            file.truncate(end)

            def append(row: dict[str, Any]) -> None:
                if row.get("features"):  # a campaign that an earlier release began has no names for newer ones
                    row = row | {"features": row["features"][: len(self.manifest["feature_names"])]}
                file.write(encode({"version": RESULTS_VERSION} | row) + b"\n")
                file.flush()

            yield append

    def sort_rows(self) -> None:
        """So that the file does not depend on which worker was faster."""
        places = {row["id"]: (offset, length) for row, offset, length in self._lines()}
        with self.rows_file.open("rb") as file:
            lines = (os.pread(file.fileno(), length, offset) for _, (offset, length) in sorted(places.items()))
            replace_file(self.rows_file, lines)


def encode(value: Any) -> bytes:
    """NaN and infinity become null, which keeps a column of numbers one for pandas."""
    return json.dumps(_finite(value), allow_nan=False, separators=(",", ":")).encode()


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    return [_finite(inner) for inner in value] if isinstance(value, list | tuple) else value


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"{path} is missing or damaged: {error}.") from None
    if not isinstance(content, dict):
        raise ConfigurationError(f"{path} is damaged: it holds no JSON object.")
    return content


def _check_version(record: dict[str, Any], path: Path) -> None:
    if record.get("version") != RESULTS_VERSION:
        raise ConfigurationError(
            f"{path} is of version {record.get('version')!r}, and this release reads version {RESULTS_VERSION}. "
            "Upgrade lightning-llmft."
        )
