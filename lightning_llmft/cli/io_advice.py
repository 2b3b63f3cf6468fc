"""``llmft io advise``: the best intervals for snapshots and checkpoints, from measured costs."""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import Problems
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.io.advice import Level, plan, read_failures
from lightning_llmft.io.sources import load
from lightning_llmft.text import aligned, counted, duration

_HOUR = 3600
_COSTS = {
    "step": "one optimizer step, with its wait for data",
    "snapshot": "one snapshot",
    "checkpoint": "one checkpoint",
    "restart": "getting back to work after a crash, with the wait in the queue",
}
# With none seen in a time T, the mean time between failures is over T / 3, at 95% confidence.
_RULE_OF_THREE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", type=Path, metavar="PATH", help="I/O profiles of the job, or folders with them")
    add("--crash-hours", type=float, help="the job's mean time between failures that need a restart")
    add("--fault-hours", type=float, help="the job's mean time between faults that need a rollback")
    add("--events", nargs="+", type=Path, metavar="LOG", help="event logs or their folders, for the rates not given")
    add("--nodes", nargs="+", type=int, help="sizes to advise on (default: 8, 64 and 512 times the job's)")
    for name, meaning in _COSTS.items():
        add(f"--{name}-seconds", type=float, help=f"{meaning} (default: as measured)")


def advise(arguments: argparse.Namespace) -> None:
    with Problems("llmft io advise") as problems:
        for name in ("crash_hours", "fault_hours", *(f"{cost}_seconds" for cost in _COSTS)):
            value = getattr(arguments, name)
            if value != 0 or name != "restart_seconds":
                problems.positive(f"--{name.replace('_', '-')}", value, 1e9, optional=True)
        for count in arguments.nodes or ():
            problems.integer("--nodes", count, 1, maximum=1e9)
        given = arguments.crash_hours, arguments.fault_hours, arguments.events
        problems.require(any(one is not None for one in given), "give --crash-hours, --fault-hours or --events")
    runs = load(arguments.paths, ("profiler",)).runs
    profiles = [run.profile for run in runs if run.profile and run.profile["steps"]]
    if arguments.paths and not profiles:
        raise ConfigurationError("There is no IOProfiler's profile with a completed step in those paths.")
    costs = {name: _cost(name, getattr(arguments, f"{name}_seconds"), profiles) for name in _COSTS}
    if not (step := costs["step"]):
        raise ConfigurationError("Name an I/O profile, or give --step-seconds.")
    hours, notes = _hours_between_failures(arguments)
    faults = _level("snapshot", hours["fault"], costs["snapshot"], costs["snapshot"], notes)
    crashes = _level("checkpoint", hours["crash"], costs["checkpoint"], costs["restart"], notes)
    if not (faults or crashes):
        raise ConfigurationError(" ".join(notes))
    if crashes and arguments.restart_seconds is None:
        lasts = "last as long as `setup` did" if profiles else "cost nothing"
        notes.append(f"A restart is taken to {lasts}. Give its time, with the queue, as --restart-seconds.")
    if not all(one.get("complete") or len(one.get("ranks", ())) == one.get("world_size") for one in profiles):
        notes.append("A profile lacks some of its ranks, so the job may have more nodes. Name the whole folder.")
    snapshots = max((profile["phases"]["snapshot"]["count"] for profile in profiles), default=0)
    if faults and arguments.snapshot_seconds is None and snapshots < 2:
        notes.append("Only the first snapshot was measured, which lacks the optimizer's state. Profile a longer run.")
    print("Costs: " + ", ".join(f"{name} {seconds:.3g} s" for name, seconds in costs.items() if seconds) + ".\n")
    nodes = max((profile["nodes"] for profile in profiles), default=1) or 1
    rows = [["nodes", "between faults", "between crashes", "snapshot every", "checkpoint every", "useful time"]]
    for count in dict.fromkeys([nodes, *(arguments.nodes or (8 * nodes, 64 * nodes, 512 * nodes))]):
        label = f"{count:,}{' (this job)' * (count == nodes)}"
        rows.append([label, *_cells(step, faults and faults.on(count / nodes), crashes and crashes.on(count / nodes))])
    print(f"{aligned(rows)}\n")
    intervals = [_interval(name, profiles) for name in ("snapshot", "checkpoint")]
    if all(interval or not level for interval, level in zip(intervals, (faults, crashes), strict=True)):
        print(f"At the profiled run's intervals, {plan(step, faults, crashes, *intervals).useful_share:.1%} is useful.")
    print(*notes, "More nodes are taken to fail in proportion, with the same cost of a step and of a save.", sep="\n")


def _cost(name: str, given: float | None, profiles: list[dict[str, Any]]) -> float | None:
    def measured(profile: dict[str, Any]) -> float | None:
        phases = profile["phases"]
        if name == "step":
            return (phases["step"]["waited_seconds"] + phases["data"]["waited_seconds"]) / profile["steps"]
        if name == "restart":
            return phases["setup"]["waited_seconds"]
        return phases[name]["waited_seconds"] / phases[name]["count"] if phases[name]["count"] else None

    found = [seconds for seconds in map(measured, profiles) if seconds is not None]
    return statistics.median(found) if given is None and found else given


def _interval(phase: str, profiles: list[dict[str, Any]]) -> int | None:
    """One save shows no interval."""
    found = [one["steps"] / count for one in profiles if (count := one["phases"][phase]["count"]) > 1]
    return max(1, round(statistics.median(found))) if found else None


def _hours_between_failures(arguments: argparse.Namespace) -> tuple[dict[str, float | None], list[str]]:
    hours, notes = {"fault": arguments.fault_hours, "crash": arguments.crash_hours}, []
    if arguments.events:
        seen = read_failures(arguments.events)
        for kind, count, noun in (("fault", seen.rollbacks, "rollback"), ("crash", seen.crashes, "crash or stop")):
            if hours[kind] is None:
                hours[kind] = seen.seconds / _HOUR / (count or _RULE_OF_THREE)
                doubt = f"uncertain by about {1 / math.sqrt(count):.0%}" if count else "only an upper bound (95%)"
                notes.append(f"The logs cover {_span(seen.seconds)}, with {count:,} × {noun}, so that rate is {doubt}.")
        if seen.injected:
            notes.append(f"They include {counted(seen.injected, 'injected flip')}, which count like real ones.")
    return hours, notes


def _level(
    save: str, hours: float | None, cost: float | None, recovery: float | None, notes: list[str]
) -> Level | None:
    if hours is not None and cost is None:
        notes.append(f"No {save} was measured. Profile a run that takes one, or give --{save}-seconds.")
    return None if hours is None or cost is None else Level(hours * _HOUR, cost, recovery or 0.0)


def _cells(step: float, faults: Level | None, crashes: Level | None) -> list[str]:
    best = plan(step, faults, crashes)
    means = [_span(level.between_failures) if level else "–" for level in (faults, crashes)]
    intervals = [f"{counted(steps, 'step')} ({_span(steps * step)})" if steps else "–" for steps in best[:2]]
    return [*means, *intervals, f"{best.useful_share:.1%}"]


def _span(seconds: float) -> str:
    return f"{seconds:.2g} seconds" if seconds < 10 else duration(seconds)
