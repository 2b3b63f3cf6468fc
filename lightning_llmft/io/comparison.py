"""Which figures hold across runs and tools, and why the others do not."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_llmft.io.phases import PHASES
from lightning_llmft.io.schema import OUTSIDE, Run, Traffic
from lightning_llmft.text import byte_size

WHOLE = "whole run"
ROBUST, AGREES, DIFFERS, VARIES, ONE_TOOL = "robust", "agrees", "differs", "varies", "one tool"


class Metric(NamedTuple):
    """Values agree if they are within ``share`` of the largest, or within ``floor``."""

    label: str
    unit: str
    share: float
    floor: float


METRICS = {
    "bytes_read": Metric("bytes read", "bytes", 0.02, 10_000),
    "bytes_written": Metric("bytes written", "bytes", 0.02, 10_000),
    "mapped_bytes": Metric("bytes mapped", "bytes", 0.02, 10_000),
    "reads": Metric("reads", "calls", 0.05, 5),
    "writes": Metric("writes", "calls", 0.05, 5),
    "sequential_share": Metric("sequential share", "share", 0, 0.05),
    "metadata_share": Metric("metadata share", "share", 0, 0.05),
    "seconds": Metric("time in calls", "seconds", 0.1, 0),
}


@dataclass(frozen=True)
class Figure:
    """``values`` has one number for each run, by tool. A tool that cannot see the figure is not in it."""

    phase: str
    name: str
    values: dict[str, list[float]]
    verdict: str
    reason: str


def compare(runs: list[Run]) -> list[Figure]:
    """Leaves out what is nothing for every tool."""
    figures = []
    for phase in (*PHASES, OUTSIDE, WHOLE):
        for name in METRICS:
            values: dict[str, list[float]] = {}
            for run in runs:
                if (value := getattr(traffic_in(run, phase), name, None)) is not None:
                    values.setdefault(run.tool, []).append(value)
            if any(any(found) for found in values.values()):
                figures.append(Figure(phase, name, values, *_judge(runs, phase, name, values)))
    return figures


def traffic_in(run: Run, phase: str) -> Traffic | None:
    return run.whole if phase == WHOLE else (run.phases or {}).get(phase)


def _agree(metric: Metric, values: Iterable[float]) -> bool:
    found = list(values)
    return max(found) - min(found) <= max(metric.share * max(found), metric.floor)


def _judge(runs: list[Run], phase: str, name: str, values: dict[str, list[float]]) -> tuple[str, str]:
    metric = METRICS[name]
    medians = {tool: statistics.median(found) for tool, found in values.items()}
    blind = "reads of them escape every tool" if name == "mapped_bytes" else ""
    if unsteady := [tool for tool, found in values.items() if not _agree(metric, found)]:
        cause = "caches and other load" if name == "seconds" else "the job itself, or what an earlier run left behind"
        return VARIES, f"between runs of {' and '.join(unsteady)}: {cause}"
    if len(medians) == 1:
        return ONE_TOOL, blind
    if not _agree(metric, medians.values()):
        return DIFFERS, "; ".join(_reasons(runs, phase, name, medians)) or "no known cause"
    return ROBUST if min(map(len, values.values())) > 1 else AGREES, blind


def _reasons(runs: list[Run], phase: str, name: str, medians: dict[str, float]) -> list[str]:
    metric, reasons = METRICS[name], []
    if name == "seconds":
        return ["strace stops the job at each call, and counts some of that"] * ("strace" in medians) or [
            "each tool times its own choice of calls"
        ]
    tracers = {tool: value for tool, value in medians.items() if tool != "profiler"}
    if "profiler" in medians and not _agree(metric, [medians["profiler"], best := max(tracers.values())]):
        others = [getattr(run.other_traffic.get(phase), name, 0) or 0 for run in runs if run.tool == "strace"]
        extra = statistics.median(others) if others else 0
        if medians["profiler"] > best and (not others or 2 * extra >= medians["profiler"] - best):
            amount = f" ({byte_size(extra) if metric.unit == 'bytes' else f'{extra:,.0f} calls'})" if others else ""
            reasons.append(f"the profiler also counts pipes and /proc{amount}")
        else:
            reasons.append("the profiler assigns other threads' and processes' traffic by rules of its own")
    if _agree(metric, tracers.values()):
        return reasons
    for tool in (tool for tool, value in tracers.items() if value < max(tracers.values()) or metric.unit != "bytes"):
        if any(run.gaps for run in runs if run.tool == tool):
            reasons.append(f"{tool}'s record is incomplete")
        elif tool == "dftracer":
            reasons.append(_DFTRACER.get(name, "DFTracer sees calls to the C library, not to the kernel"))
        elif tool == "darshan":
            reasons.append("Darshan leaves out system folders, and counts the standard streams")
    return reasons


_DFTRACER = {
    "metadata_share": "DFTracer misses stat calls under glibc 2.33 and later",
    "bytes_read": "DFTracer misses what the C library reads by itself, and duplicated descriptors",
    "bytes_written": "DFTracer misses inherited output and duplicated descriptors",
    "mapped_bytes": "DFTracer misses what the C library maps by itself",
}
