"""The I/O report, as tables for a terminal and for a page."""

import shlex
import statistics
from collections import defaultdict
from typing import Any

from lightning_llmft.io.comparison import AGREES, DIFFERS, METRICS, ROBUST, VARIES, WHOLE, Figure, traffic_in
from lightning_llmft.io.phases import PHASES
from lightning_llmft.io.profile import bound_by_io
from lightning_llmft.io.schema import OUTSIDE, SIZE_NAMES, Run, Traffic
from lightning_llmft.io.sources import Study
from lightning_llmft.io.tracing import TOOLS
from lightning_llmft.reports.page import Page, Table
from lightning_llmft.text import aligned, byte_size, counted, printable

_UNKNOWN = "unknown"
_MOST_FILES = 30
_TONES = {ROBUST: "good", AGREES: "good", DIFFERS: "bad", VARIES: "bad", _UNKNOWN: "faint"}
_VERDICTS = (
    "Medians over runs. A figure is robust if it is stable over several runs of each of several tools: within 2% for "
    "bytes, 5% for calls, 5 points for shares and 10% for times. With a single run it can only agree. "
    "Up to 10 kB or 5 calls are no difference."
)


def io_page(study: Study, figures: list[Figure]) -> Page:
    by_tool = {tool: runs for tool in ("profiler", *TOOLS) if (runs := [one for one in study.runs if one.tool == tool])}
    profiles = sorted((run.profile for run in study.runs if run.profile), key=_training_seconds)
    typical = profiles[(len(profiles) - 1) // 2] if profiles else None
    facts = {"command": "; ".join(dict.fromkeys(map(shlex.join, study.commands)))} if study.commands else {}
    facts["runs"] = ", ".join(f"{len(runs)} of {tool}" for tool, runs in by_tool.items())
    facts["verdict"] = bound_by_io(typical) if typical else _bound_by_traces(study)
    notes = [f"{run.tool}: {note}" for run in study.runs for note in (*run.gaps, *run.notes)]
    tables = [_side_by_side(list(by_tool), figures), _overheads(study, by_tool)]
    tables += [_phases(typical), _ranks(typical)] if typical else []
    firsts = [runs[0] for runs in by_tool.values() if runs[0].files is not None]
    return Page(
        title="I/O of a training run",
        facts={name: printable(value) for name, value in facts.items()},
        notes=list(dict.fromkeys(map(printable, study.notes + notes + _mapping_notes(firsts) + _code_notes(firsts)))),
        tables=[
            table for table in [*tables, _modules(firsts), _sizes(firsts), *map(_files, firsts)] if len(table.rows) > 1
        ],
        tones=_TONES,
    )


def as_text(page: Page) -> str:
    """The tables of sizes and files are too wide for a terminal."""
    shown = [table for table in page.tables if not table.title.startswith(("Access sizes", "Files"))]
    parts = [f"{table.title}\n{aligned(table.rows)}" for table in shown]
    facts = "\n".join(f"{name.capitalize()}: {value}" for name, value in page.facts.items())
    return "\n\n".join(filter(None, [*parts, "\n".join(f"Note: {note}" for note in page.notes), facts]))


def _shown(value: float | None, unit: str) -> str:
    if value is None:
        return _UNKNOWN
    if unit == "seconds":
        return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:,.1f} s"
    return byte_size(value) if unit == "bytes" else f"{value:.0%}" if unit == "share" else f"{value:,.0f}"


def _training_seconds(profile: dict[str, Any]) -> float:
    return sum(profile["phases"][phase]["waited_seconds"] for phase in PHASES if phase != "setup")


def _bound_by_traces(study: Study) -> str:
    timed = [run for run in study.runs if run.seconds and run.whole and run.whole.seconds is not None]
    if not timed:
        return "Whether the run is bound by I/O is unknown without an IOProfiler."
    share, tool = min(((run.whole.seconds or 0) / (run.seconds or 1), run.tool) for run in timed if run.whole)
    return f"By {tool}, I/O calls took {share:.1%} of the command's time. An IOProfiler would tell how long it waited."


def _mapping_notes(runs: list[Run]) -> list[str]:
    notes = []
    for run in runs:
        mapped = [
            (one.mapped_bytes, path, phase) for (path, phase), one in (run.files or {}).items() if one.mapped_bytes
        ]
        if mapped:
            size, path, phase = max(mapped, key=lambda entry: entry[0])
            files, when = counted(len({one[1] for one in mapped}), "file"), f", in `{phase}`" if phase else ""
            seen = f"It saw {files} mapped, most of all {path} ({byte_size(size)}{when})."
            notes.append(f"{run.tool}: Reads of memory-mapped files escape it. {seen}")
    return notes


def _code_notes(runs: list[Run]) -> list[str]:
    notes = []
    for run in runs:
        read = {path: one.bytes_read or 0 for (path, phase), one in (run.files or {}).items() if phase == "data"}
        code = sum(size for path, size in read.items() if path.endswith((".py", ".pyc")))
        if code > 0.01 * sum(read.values()):
            notes.append(f"{run.tool}: {byte_size(code)} of what `data` read is Python code, not samples.")
    return notes


def _side_by_side(tools: list[str], figures: list[Figure]) -> Table:
    rows = [["phase", "figure", *tools, "verdict", "likely reason"]]
    for figure in figures:
        metric = METRICS[figure.name]
        medians = (statistics.median(figure.values[tool]) if tool in figure.values else None for tool in tools)
        cells = [_shown(median, metric.unit) for median in medians]
        rows.append([figure.phase, metric.label, *cells, figure.verdict, figure.reason])
    return Table("The tools side by side", rows, _VERDICTS)


def _overheads(study: Study, by_tool: dict[str, list[Run]]) -> Table:
    rows = [["tool", "runs", "command took", "overhead", "measured as"]]
    plain = statistics.median(study.plain_seconds) if study.plain_seconds else None
    for tool, runs in by_tool.items():
        times = [run.seconds for run in runs if run.seconds]
        seconds, overhead, method = statistics.median(times) if times else None, _UNKNOWN, ""
        if shares := [
            run.profile["own_seconds"] / max(_training_seconds(run.profile), 1e-9) for run in runs if run.profile
        ]:
            overhead, method = f"{statistics.median(shares):+.2%}", "its own time, over the training time"
        elif seconds and plain:
            overhead, method = f"{seconds / plain - 1:+.0%}", "the command's time, over that without a tracer"
        spread = f" ({_shown(min(times), 'seconds')} to {_shown(max(times), 'seconds')})" if len(times) > 1 else ""
        rows.append([tool, str(len(runs)), _shown(seconds, "seconds") + spread, overhead, method])
    return Table("Overhead", rows)


def _phases(profile: dict[str, Any]) -> Table:
    rows = [["phase", "times", "training waited", "read from the page cache", "read from storage", "written"]]
    for phase in PHASES:
        one = profile["phases"][phase]
        sizes = [_shown(one[key], "bytes") for key in ("cached_bytes_read", "storage_bytes_read", "bytes_written")]
        rows.append([phase, _shown(one["count"], "calls"), _shown(one["waited_seconds"], "seconds"), *sizes])
    return Table("Phases, in the profiler's run of median length", rows)


def _ranks(profile: dict[str, Any]) -> Table:
    rows = [["rank", "host", "waited for batches", "read", "written"]]
    try:
        ranks = sorted(profile["ranks"], key=lambda rank: -rank["phases"]["data"]["waited_seconds"])
        for rank in ranks[:8] if len(ranks) > 1 else ():
            figures = [Traffic(one["bytes_read"], one["bytes_written"]) for one in rank["phases"].values()]
            total, waited = Traffic.total(figures), _shown(rank["phases"]["data"]["waited_seconds"], "seconds")
            sizes = [_shown(size, "bytes") for size in (total.bytes_read, total.bytes_written)]
            rows.append([printable(str(rank["rank"])), printable(str(rank["host"])), waited, *sizes])
    except (KeyError, TypeError, AttributeError):  # someone has cut them out of the file
        del rows[1:]
    return Table("The ranks that waited longest", rows)


def _modules(runs: list[Run]) -> Table:
    rows = [["module", "read", "written", "read, in the totals", "written, in the totals", "records"]]
    for name, one in (entry for run in runs for entry in (run.modules or {}).items()):
        if one.bytes_read or one.bytes_written or one.is_partial:
            sizes = one.bytes_read, one.bytes_written, one.counted_read, one.counted_written
            records = "incomplete" if one.is_partial else "complete"
            rows.append([printable(name), *(_shown(size, "bytes") for size in sizes), records])
    return Table("Darshan's modules", rows, "In its first run. Bytes that pass through several are counted once.")


def _sizes(runs: list[Run]) -> Table:
    rows = [["phase", "tool", *SIZE_NAMES]]
    for phase in (*PHASES, OUTSIDE, WHOLE):
        for run in runs:
            if (traffic := traffic_in(run, phase)) and traffic.sizes and any(traffic.sizes):
                rows.append([phase, run.tool, *(f"{count:,}" for count in traffic.sizes)])
    return Table("Access sizes", rows, "Reads and writes by size, in each tool's first run.")


def _files(run: Run) -> Table:
    by_phase = defaultdict(list)
    for (path, phase), traffic in (run.files or {}).items():
        if size := sum(one or 0 for one in (traffic.bytes_read, traffic.bytes_written, traffic.mapped_bytes)):
            by_phase[phase].append((size, path, traffic))
    rows = [["phase", *(metric.label for metric in METRICS.values()), "file"]]
    for phase in (one for one in (*PHASES, OUTSIDE, None) if one in by_phase):
        for _, path, traffic in sorted(by_phase[phase], key=lambda entry: -entry[0])[: _MOST_FILES // len(by_phase)]:
            cells = [_shown(getattr(traffic, name), metric.unit) for name, metric in METRICS.items()]
            rows.append([phase or _UNKNOWN, *cells, printable(path)])
    return Table(f"Files, by {run.tool}", rows, "The busiest of each phase, in its first run. --json has them all.")
