"""The file io.json: making it from the ranks' records, reading it, and whether it shows a wait for I/O."""

import itertools
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.documents import read_document
from lightning_llmft.io.phases import PHASES
from lightning_llmft.io.schema import Run, Traffic
from lightning_llmft.text import byte_size, listed

PROFILE_NAME = "io.json"
PROFILE_FORMAT, PROFILE_VERSION = "lightning-llmft io profile", 1
# Ranks wait side by side, so these are the slowest rank's.
_NOT_SUMMED = ("count", "waited_seconds")
_COMPARED = ("bytes_read", "bytes_written", "reads", "writes")
_STORAGE = ("storage_bytes_read", "cached_bytes_read")
# The kernel reads ahead, and so a little more than it was asked for.
_UNEXPLAINED_FACTOR, _UNEXPLAINED_BYTES = 1.5, 10_000_000
# Below this share of the training time, even storage without any delay would gain little.
BOUND_FROM = 0.1
# Ranks make their profilers apart, and then wait for each other: by default for half an hour at most.
_LATEST_RANK_SECONDS = 1800
_NEIGHBOURS = 64
_WAITS = {"data": "batches", "checkpoint": "checkpoints", "snapshot": "snapshots"}


def profile_of(ranks: list[dict[str, Any]], *, started: float, steps: int, size: int, complete: bool) -> dict[str, Any]:
    phases = {
        phase: {key: _over_ranks(key, [rank["phases"][phase][key] for rank in ranks]) for key in figures}
        for phase, figures in ranks[0]["phases"].items()
    }
    phases["step"]["count"] = steps
    mapped = {path: length for rank in ranks for path, length in rank["mapped_files"].items()}
    notes = list(dict.fromkeys(note for rank in ranks for note in rank["notes"]))
    if mapped:
        notes.append(
            f"Reads of memory-mapped files escape `bytes_read`, and show in `storage_bytes_read` only when they miss "
            f"the page cache. {byte_size(sum(mapped.values()))} were mapped: {listed(mapped)}."
        )
    for phase, figures in phases.items():
        asked, fetched = figures["bytes_read"] or 0, figures["storage_bytes_read"] or 0
        if fetched > _UNEXPLAINED_FACTOR * asked + _UNEXPLAINED_BYTES:
            notes.append(
                f"In `{phase}`, storage gave {byte_size(fetched)} and read calls took {byte_size(asked)}. The rest is "
                "memory-mapped files, libraries among them, or read-ahead."
            )
    if not complete:
        part = f" It holds {len(ranks):,} of {size:,} ranks." if len(ranks) < size else ""
        notes.append(f"The run had not come to a normal end when this was written.{part}")
    return {
        "format": PROFILE_FORMAT,
        "version": PROFILE_VERSION,
        "started": datetime.fromtimestamp(started, UTC).isoformat(timespec="seconds"),
        "complete": complete,
        "steps": steps,
        "world_size": size,
        "nodes": len({rank["host"] for rank in ranks}),
        "own_seconds": max(rank["own_seconds"] for rank in ranks),
        "phases": phases,
        "mapped_files": mapped,
        "notes": notes,
        "ranks": ranks,
    }


def _over_ranks(key: str, values: list[Any]) -> Any:
    return None if None in values else max(values) if key in _NOT_SUMMED else sum(values)


def write_profile(path: Path, profile: dict[str, Any]) -> None:
    # Not replace_file, whose wait for the disk would hold up training.
    scratch = path.with_name(f".{path.name}")
    scratch.write_text(json.dumps(profile, indent=1) + "\n")
    scratch.replace(path)


def keep_earlier(*paths: Path) -> None:
    """Renames what an earlier run has left, from io.json to io.1.json and so on."""
    for number in itertools.count(1):
        if not any(path.with_suffix(f".{number}.json").exists() for path in paths):
            break
    for path in filter(Path.exists, paths):
        path.rename(path.with_suffix(f".{number}.json"))


@dataclass
class _Ranks:
    """Profiles of one run."""

    paths: dict[Path, int]  # with the first rank in each
    ranks: set[int]
    size: int
    started: float

    def take(self, other: "_Ranks") -> bool:
        if fits := self.is_near(other) and self.ranks.isdisjoint(other.ranks):
            self.paths |= other.paths
            self.ranks |= other.ranks
        return fits

    def is_near(self, other: "_Ranks") -> bool:
        return self.size == other.size and abs(self.started - other.started) <= _LATEST_RANK_SECONDS


def profile_runs(paths: list[Path]) -> list[list[Path]]:
    """The ranks of a killed run leave a profile each: side by side, or in a folder for each node."""
    by_name: defaultdict[Path, list[_Ranks]] = defaultdict(list)
    whole = []
    for path in paths:
        profile = read_document(path, PROFILE_FORMAT, PROFILE_VERSION)
        try:
            ranks = {int(rank["rank"]) for rank in profile["ranks"]}
            started = datetime.fromisoformat(profile["started"]).timestamp()
            own = _Ranks({path: min(ranks)}, ranks, int(profile["world_size"]), started)
        except (LookupError, TypeError, ValueError, OverflowError):  # `read_profile` says so, if it matters
            whole.append([path])
            continue
        namesakes = by_name[path.with_name(re.sub(r"^io-rank\d+", "io", path.name))]
        if not any(other.take(own) for other in namesakes):
            namesakes.append(own)
    runs, lacking = [], []
    for namesakes in by_name.values():
        runs += (finished := [run for run in namesakes if len(run.ranks) >= run.size])
        # A rank deletes its own profile after a normal end, unless it is killed just then.
        lacking += [one for one in namesakes if len(one.ranks) < one.size and not any(map(one.is_near, finished))]
    found = [sorted(run.paths, key=run.paths.__getitem__) for run in runs + _joined(lacking)]
    places = {path: place for place, path in enumerate(paths)}
    return sorted(whole + found, key=lambda run: places[run[0]])


def _joined(lacking: list[_Ranks]) -> list[_Ranks]:
    """Those that began closest together are joined first."""
    runs = sorted(lacking, key=lambda run: run.started)
    pairs = [(one, other) for other in range(len(runs)) for one in range(max(other - _NEIGHBOURS, 0), other)]
    owners = list(range(len(runs)))
    for one, other in sorted(pairs, key=lambda pair: runs[pair[1]].started - runs[pair[0]].started):
        taker, taken = owners[one], owners[other]
        if taker != taken and runs[taker].take(runs[taken]):
            owners = [taker if owner == taken else owner for owner in owners]
    return [runs[owner] for owner in dict.fromkeys(owners)]


def read_profile(paths: list[Path]) -> Run:
    """Several ``paths`` are what the ranks of one killed run have left."""
    path, (profile, *others) = paths[0], (read_document(one, PROFILE_FORMAT, PROFILE_VERSION) for one in paths)
    try:
        if others and not profile["complete"]:
            ranks = [rank for one in (profile, *others) for rank in one["ranks"]]
            started = datetime.fromisoformat(profile["started"]).timestamp()
            profile = profile_of(
                ranks, started=started, steps=profile["steps"], size=profile["world_size"], complete=False
            )
        figures = {phase: profile["phases"][phase] for phase in PHASES}
        counters = [one[key] or 0 for one in figures.values() for key in (*_COMPARED, *_STORAGE)]
        times = [one[key] for one in figures.values() for key in _NOT_SUMMED]
        numbers = [*counters, *times, *(profile[key] for key in ("steps", "nodes", "own_seconds"))]
        if not all(math.isfinite(number) and number >= 0 for number in [*numbers, *profile["mapped_files"].values()]):
            raise ValueError("a figure is negative or not finite")
        phases = {phase: Traffic(**{key: one[key] for key in _COMPARED}) for phase, one in figures.items()}
        return Run("profiler", path, phases=phases, notes=list(map(str, profile["notes"])), profile=profile)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigurationError(f"{path} is a damaged I/O profile: {cause}.") from error


def bound_by_io(profile: dict[str, Any]) -> str:
    phases = profile["phases"]
    waits = {phase: phases[phase]["waited_seconds"] for phase in _WAITS}
    if not profile["steps"] or not (total := sum(waits.values()) + phases["step"]["waited_seconds"]):
        return "No step was completed, so it is unknown whether training is bound by I/O."
    share, worst = sum(waits.values()) / total, max(waits, key=lambda phase: waits[phase])
    parts = ", ".join(f"{waits[phase] / total:.1%} for {what}" for phase, what in _WAITS.items() if waits[phase])
    text = (
        f"Training is {'' if share >= BOUND_FROM else 'not '}bound by I/O: it waited {share:.1%} of its time ({parts})."
    )
    if share >= BOUND_FROM and worst == "data" and (fetched := phases["data"]["storage_bytes_read"]) is not None:
        if fetched <= 0.01 * (phases["data"]["bytes_read"] or 0):
            text += " Next to nothing came from a local disk, so suspect decoding, too few workers, or the network."
        else:
            text += f" {byte_size(fetched)} of the batches came from storage."
    return text
