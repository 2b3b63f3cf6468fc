"""Tells the processes of one run, which are added up, from repeats of it, which are compared."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from lightning_llmft.text import listed

_OVERRIDE = "If that is wrong, name one path for each run, with --run-per-path."
_RANK_ARGUMENT = re.compile(r"--local[-_]rank[= ;]\d+")
_WORKER = re.compile(r"from multiprocessing\.")


@dataclass
class Part:
    """What a tool wrote of one process, or of one with its children.

    Attributes:
        scope: Shared by parts that are one run unless they show otherwise: a job's id, say, or a folder.
        span: When it began and ended, in seconds.
        is_scheduled: Its scope is a scheduler's job, so other scopes are other jobs even if they ran beside it.
        is_child: Another process of the job started it, so it cannot begin a run.
    """

    paths: list[Path]
    scope: Hashable
    span: tuple[float, float] | None = None
    command: str = ""
    is_scheduled: bool = False
    is_child: bool = False

    @property
    def can_lead(self) -> bool:
        return not (self.is_child or _WORKER.search(self.command))


def paths_of(parts: Iterable[Part]) -> list[Path]:
    return [path for part in parts for path in part.paths]


def into_runs(parts: list[Part], notes: list[str]) -> list[list[Part]]:
    """Of one tool's parts. Whatever has to be assumed goes to ``notes``."""
    scopes: defaultdict[Hashable, list[Part]] = defaultdict(list)
    for part in parts:
        scopes[part.scope].append(part)
    runs = [run for members in scopes.values() for run in _repeats(members, notes)]
    loose = [run for run in runs if _span(run) and not run[0].is_scheduled]
    runs = [run for run in runs if not _span(run) or run[0].is_scheduled]
    if beside := next((together for together in _concurrent(runs, touching=False) if len(together) > 1), None):
        notes.append(f"{_names(beside)} ran together under different job ids, and are compared as repeats. {_OVERRIDE}")
    for together in _with_workers(_concurrent(loose, touching=False), notes):
        runs.append([part for run in together for part in run])
        if len(together) > 1:
            notes.append(
                f"No job id joins {_names(together)}. Going by their times, they are added up as one run. {_OVERRIDE}"
            )
    places = {id(part): place for place, part in enumerate(parts)}
    runs = [sorted(run, key=lambda part: places[id(part)]) for run in runs]
    runs.sort(key=lambda run: places[id(run[0])])
    if len(runs) > 1 and (untimed := [run for run in runs if not _span(run)]):
        notes.append(f"Without time stamps, each of these is taken for a repeat: {_names(untimed)}. {_OVERRIDE}")
    if len({command for run in runs if (command := _command(run))}) > 1:
        notes.append(f"The commands differ, yet {_names(runs)} are compared as repeats of one job. {_OVERRIDE}")
    return runs


def _repeats(parts: list[Part], notes: list[str]) -> list[list[Part]]:
    """One allocation or folder may hold the stages of a run, or several runs. Only the latter repeat their commands."""
    found = _with_workers(_concurrent([[part] for part in parts if part.span], touching=True), notes)
    launches = [[part for (part,) in together] for together in found]
    commands = list(map(_command, launches))
    stages = next((count for count in range(1, len(commands)) if _has_period(commands, count)), len(commands) or 1)
    runs = [
        [part for launch in launches[first : first + stages] for part in launch]
        for first in range(0, len(launches) or 1, stages)
    ]
    runs[-1] += (untimed := [part for part in parts if not part.span])
    if untimed and len(runs) > 1:
        notes.append(f"Without time stamps, these count towards the last run: {_names([[one] for one in untimed])}.")
    if len(runs) > 1:
        notes.append(f"{_names(runs)} ran the same command one after another, and are compared as repeats. {_OVERRIDE}")
    elif stages > 1:
        notes.append(
            f"{_names(launches)} ran different commands one after another, and are added up as the stages of one run. "
            f"{_OVERRIDE}"
        )
    return runs


def _has_period(commands: list[str], count: int) -> bool:
    return commands == commands[:count] * (len(commands) // count)


def _concurrent(units: list[list[Part]], touching: bool) -> list[list[list[Part]]]:
    """Those that share half of the shorter one's time. Less is a straggler, or two hosts' clocks.

    Args:
        touching: Whether an instant in common will do for a unit that takes no time, as on a clock of whole seconds.
    """
    groups: list[list[list[Part]]] = []
    first, last = -math.inf, -math.inf
    spans = [(span, unit) for unit in units if (span := _span(unit))]
    for (start, end), unit in sorted(spans, key=lambda entry: (entry[0][0], -entry[0][1])):
        if groups and 2 * (min(end, last) - start) >= min(end - start, last - first) and (touching or start < last):
            groups[-1].append(unit)
            last = max(last, end)
        else:
            groups.append([unit])
            first, last = start, end
    return groups


def _with_workers(groups: list[list[list[Part]]], notes: list[str]) -> list[list[list[Part]]]:
    """A loader starts new workers for each epoch, and a parent that is killed leaves no record to span them."""
    joined: list[list[list[Part]]] = []
    orphans = []
    for group in groups:
        if joined and not any(part.can_lead for unit in group for part in unit):
            joined[-1] += group
            orphans += group
        else:
            joined.append(group)
    if orphans:
        notes.append(
            f"These workers outlived the record of their parent, and count towards the run before them: "
            f"{_names(orphans)}. {_OVERRIDE}"
        )
    return joined


def _span(parts: list[Part]) -> tuple[float, float] | None:
    spans = [part.span for part in parts if part.span]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None


def _lead(parts: list[Part]) -> Part:
    """The first of the processes that last: a launcher or a rank, not a short command of the job's script."""
    spans = [(part.span or (0, 0), part) for part in parts if part.can_lead] or [((0, 0), parts[0])]
    longest = max(end - start for (start, end), _ in spans)
    return min((entry for entry in spans if 2 * (entry[0][1] - entry[0][0]) >= longest), key=lambda entry: entry[0])[1]


def _command(parts: list[Part]) -> str:
    return _RANK_ARGUMENT.sub("", _lead(parts).command)


def _names(units: list[list[Part]]) -> str:
    return listed(str(_lead(unit).paths[0]) for unit in units)
