"""``llmft report RUN``: one HTML page on a run, and its answer in a few lines."""

import argparse
import time
from pathlib import Path

from lightning_llmft.arguments import file_errors, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.documents import replace_file
from lightning_llmft.reports.run.answers import Concern
from lightning_llmft.reports.run.history import read_history
from lightning_llmft.reports.run.page import Report
from lightning_llmft.text import printable

_NAME = "llmft-report.html"


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llmft report",
        description="Writes one HTML page on a finished or live run: can it be trusted, and which device should go.",
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder, with all of its restarts, or an event log")
    parser.add_argument("--out", metavar="FILE", help=f"the page to write (default: {_NAME}, beside the run's logs)")
    arguments = parser.parse_args(argv)
    report, page = write_report(user_path(arguments.run), user_path(arguments.out) if arguments.out else None)
    for question, answer in (
        ("Can this model be trusted?", report.trust),
        ("Which device should go?", report.hardware),
    ):
        print(f"{question} {answer.headline}. {answer.summary}")
        for reason in answer.reasons[:3]:
            if reason.concern != Concern.NONE:
                print(f"  {reason.text}")
    for line in filter(None, (report.drill, *report.notes)):
        print(line)
    print(f"Report: {printable(str(page))}")
    return 0


def write_report(run: Path, out: Path | None = None) -> tuple[Report, Path]:
    with file_errors(f"Cannot read {run}"):
        report = Report(read_history(run), time.time())
        html = report.html()
    page = out or report.history.folder
    if page.is_dir():
        page /= _NAME
    if page.suffix.lower() not in (".html", ".htm"):  # a slip must not replace a log or a checkpoint
        raise ConfigurationError(f"`--out` must be a folder or end in .html, got {page}.")
    with file_errors(f"Cannot write {page}", "Choose another place with --out."):
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, html.encode())
    return report, page
