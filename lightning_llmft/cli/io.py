"""``llmft io``: traces a job under several tools, compares them, and advises on snapshots and checkpoints."""

import argparse
import contextlib
import json
import shlex
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from lightning_llmft.arguments import Problems, file_errors, user_path
from lightning_llmft.cli import io_advice
from lightning_llmft.cli.output import new_run_folder, plain_warnings
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.io import tracing
from lightning_llmft.io.comparison import Figure, compare
from lightning_llmft.io.schema import SIZE_NAMES, Run, Traffic
from lightning_llmft.io.sources import Study, kind_of, load
from lightning_llmft.reports.io_tables import as_text, io_page
from lightning_llmft.text import printable, say

REPORT_FORMAT, REPORT_VERSION = "lightning-llmft io report", 1
_PAGE_NAME = "io-report.html"


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="llmft io", description="What a training run reads and writes.")
    actions = parser.add_subparsers(dest="action", required=True)
    trace = actions.add_parser(
        "trace", help="run a job under each installed tool", usage="llmft io trace [options] -- COMMAND..."
    )
    trace.add_argument("--out", type=Path, default=Path("runs/io"), help="gets a new folder (default: runs/io)")
    trace.add_argument("--repeat", type=int, default=1, help="runs under each tool; 2 or more show what is robust")
    trace.add_argument("--tools", nargs="+", choices=tracing.TOOLS, help="(default: all that are installed)")
    trace.add_argument("--warm-up", action="store_true", help="first run the job once more, to fill the caches")
    trace.add_argument("command", nargs="+", metavar="COMMAND")
    report = actions.add_parser("report", help="compare profiles and traces of one job")
    report.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="profiles, traces and logs, or folders or archives of them"
    )
    report.add_argument(
        "--run-per-path", action="store_true", help="add up all below each PATH (default: group by job and time)"
    )
    report.add_argument("--html", type=Path, help=f"(default: {_PAGE_NAME} in the first folder, or in this one)")
    report.add_argument("--json", type=Path, help="also write every figure, for each file too")
    io_advice.add_arguments(actions.add_parser("advise", help="how often to take snapshots and checkpoints"))
    arguments = parser.parse_args(argv)
    with plain_warnings():
        if arguments.action == "trace":
            _trace(arguments)
        elif arguments.action == "report":
            with contextlib.suppress(BrokenPipeError):  # as under `| head`
                _report(arguments.paths, arguments.html, arguments.json, arguments.run_per_path)
        else:
            io_advice.advise(arguments)
    return 0


def _say(message: str) -> None:
    say(printable(message))


def _trace(arguments: argparse.Namespace) -> None:
    command, wanted = arguments.command, list(dict.fromkeys(arguments.tools or tracing.TOOLS))
    missing = {tool: tracing.HOW_TO_INSTALL[tool] for tool in wanted if tracing.locate(tool) is None}
    with Problems("llmft io trace") as problems:
        problems.integer("--repeat", arguments.repeat, 1)
        problems.require(shutil.which(command[0]), f"there is no program {command[0]!r}")
        for tool, cure in missing.items():
            problems.require(not arguments.tools, f"{tool} is not installed: {cure}")
    for tool, cure in missing.items():
        _say(f"{tool} is not installed, and is left out. To use it, {cure}.")
    folder = new_run_folder(user_path(arguments.out))
    if arguments.warm_up:
        _say("warming up")
        with tempfile.TemporaryDirectory() as scratch:
            tracing.run_once(command, "profiler", Path(scratch))
    tracing.trace(command, [tool for tool in wanted if tool not in missing], arguments.repeat, folder, _say)
    print(f"The traces are in {folder}. Next: llmft io report {shlex.quote(str(folder))}")


def _report(paths: list[Path], html: Path | None, data: Path | None, run_per_path: bool) -> None:
    study = load(paths, run_per_path=run_per_path)
    if not study.runs:
        raise ConfigurationError(" ".join(["There is no run to report on.", *study.notes]))
    figures = compare(study.runs)
    page = io_page(study, figures)
    first = user_path(paths[0])
    html = html or (first if first.is_dir() else Path()) / _PAGE_NAME
    for target in filter(None, (html, data)):
        if user_path(target).is_file() and kind_of(user_path(target)):
            raise ConfigurationError(f"{target} is a profile, a trace or an archive. Write the report to another file.")
    _write(html, page.html())
    if data:
        _write(data, json.dumps(_document(study, figures), indent=1) + "\n")
    print(f"{as_text(page)}\nThe page is in {html}", flush=True)


def _write(path: Path, text: str) -> None:
    with file_errors(f"Cannot write {path}", "Name another with --html or --json."):
        user_path(path).parent.mkdir(parents=True, exist_ok=True)
        user_path(path).write_text(text, encoding="utf-8")


def _document(study: Study, figures: list[Figure]) -> dict[str, object]:
    contents = {"runs": list(map(_run, study.runs)), "figures": list(map(asdict, figures)), "notes": study.notes}
    return {"format": REPORT_FORMAT, "version": REPORT_VERSION, "size_bins": SIZE_NAMES, **contents}


def _run(run: Run) -> dict[str, object]:
    def figures(traffic: Traffic) -> dict[str, object]:
        return asdict(traffic) | {name: getattr(traffic, name) for name in ("sequential_share", "metadata_share")}

    return {
        "tool": run.tool,
        "source": str(run.source),
        "parts": list(map(str, run.parts)),
        "modules": run.modules and {name: asdict(module) for name, module in run.modules.items()},
        "seconds": run.seconds,
        "notes": run.gaps + run.notes,
        "whole": run.whole and figures(run.whole),
        "phases": run.phases and {phase: figures(traffic) for phase, traffic in run.phases.items()},
        "files": run.files
        and [{"path": path, "phase": phase} | figures(one) for (path, phase), one in run.files.items()],
    }
