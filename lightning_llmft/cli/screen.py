"""``llmft screen``: tests this node's devices. Schedulers read exit status 1 as "bad", so only a proof may give it."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.screen.node import Request, screen
from lightning_llmft.screen.outcome import EXIT_CODES, Outcome
from lightning_llmft.screen.output import as_record, as_text

_MOST_MINUTES = 30 * 24 * 60


def run(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    with Problems("llmft screen") as problems:
        problems.positive("--minutes", arguments.minutes, _MOST_MINUTES, optional=True)
        problems.positive("--drill", arguments.drill, 1, optional=True)
        problems.integer("--expect", arguments.expect, 0, optional=True)
        for name in arguments.device:
            is_device = re.fullmatch(r"cpu|cuda:(0|[1-9][0-9]*)", name)
            problems.require(is_device, f"`--device` must be cpu, or a GPU such as cuda:0, got {name!r}")
    request = Request(
        devices=list(dict.fromkeys(arguments.device)),
        expect=arguments.expect,
        minutes=arguments.minutes,
        drill=arguments.drill,
        evidence=arguments.evidence and user_path(arguments.evidence).absolute(),
    )
    try:
        outcome = screen(request)
    except OSError as error:
        outcome = Outcome(seed=0, drill=request.drill, problems=[f"the test could not be started: {error}"])
    try:
        print(json.dumps(as_record(outcome), indent=2) if arguments.json else as_text(outcome), flush=True)
    except OSError:  # the status still tells, unless Python fails to flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return EXIT_CODES[outcome.verdict]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llmft screen",
        description="Tests this node's devices with training work, within 60 seconds.",
        epilog="Exit status: 0 if all are good, 1 if one is proven bad, 2 if that is unknown.",
    )
    add = parser.add_argument
    add("--device", action="append", default=[], help="test only this one, cpu or cuda:N; may be repeated")
    add("--expect", type=int, metavar="N", help="the GPUs that must be visible (default: by SLURM or the PCI bus)")
    add("--minutes", type=float, help="a burn-in: keep the devices working for this long")
    add("--json", action="store_true", help="print the outcome as JSON")
    add("--evidence", type=Path, metavar="FOLDER", help="save a wrong operator there, for `llmft replay`")
    add("--drill", type=float, metavar="RATE", help="simulate devices that err in this share of operators")
    return parser
