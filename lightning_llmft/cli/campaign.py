"""``llmft campaign run | report | rerun``."""

import argparse
import json
import sys
from pathlib import Path


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llmft campaign", description="Injects many faults into a training recipe, and reports how it fails."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    start = actions.add_parser("run", help="run a plan, or what is left of it")
    start.add_argument("plan", metavar="PLAN.yaml")
    start.add_argument("--out", metavar="DIR", help="the campaign's folder (default: runs/campaigns/PLAN)")
    start.add_argument("--workers", type=int, help="processes (default: one for each core or GPU)")
    start.add_argument("--dry-run", action="store_true", help="only list the targets and estimate time and disk")
    actions.add_parser("report", help="print the results and write DIR/report.html").add_argument("dir", metavar="DIR")
    again = actions.add_parser("rerun", help="run one trial again and print its row")
    again.add_argument("dir", metavar="DIR")
    again.add_argument("id", metavar="ID", help="as in trials.jsonl, such as full-000012")
    arguments = parser.parse_args(argv)

    from lightning_llmft import campaign  # imports PyTorch, which --help should not wait for

    if arguments.action == "report":
        campaign.report(arguments.dir)
    elif arguments.action == "rerun":
        print(json.dumps(campaign.rerun(arguments.dir, arguments.id)))
    else:
        out = arguments.out or Path("runs/campaigns") / Path(arguments.plan).stem
        try:
            campaign.run(arguments.plan, out, workers=arguments.workers, dry_run=arguments.dry_run)
        except KeyboardInterrupt:
            print("llmft: interrupted. The same command goes on from here.", file=sys.stderr)
            raise
    return 0
