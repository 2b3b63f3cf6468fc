"""python -m benchmarks.bad_device

Bad and healthy devices under tiny transformers models, a row for each claim. It exits with 1 if a target is missed.
Only faults that change the gradient count, and one is repaired if its step ends up with the clean bits: see ledger.py.
"""

import argparse
import sys
import time
from dataclasses import fields
from pathlib import Path

from benchmarks.bad_device import healthy, naming, peers, repairs
from benchmarks.bad_device.results import Results, Sizes
from benchmarks.bad_device.training import FAMILIES, Recipe, quieten

USUAL = [repairs.defaults, repairs.recompute, repairs.noisy, repairs.update, naming.mild, naming.always]
USUAL += [healthy.noise, healthy.harmless, healthy.cost]
ON_REQUEST = [naming.named, naming.rare, naming.bound, healthy.healthy, peers.sdcguard, peers.trainsdc]
ROWS = {row.__name__: row for row in USUAL + ON_REQUEST}


def parse(argv: list[str] | None) -> argparse.Namespace:
    rows = "\n".join(
        f"  {name:<10}{'' if row in USUAL else '(on request) '}{row.__doc__}" for name, row in ROWS.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"rows:\n{rows}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[row.__name__ for row in USUAL], metavar="ROW")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=["llama", "mixtral"])
    parser.add_argument("--results", type=Path, help="a file to go on from and add to; delete it when the code changes")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the faults and steps of the counting rows")
    parser.add_argument("--trials", type=int, default=2, help="devices for each line that waits for one to be named")
    parser.add_argument("--budget", type=float, default=4, help="for those lines; the wait is inverse to it")
    parser.add_argument("--patience", type=int, default=500, help="the longest such wait, in steps")
    parser.add_argument("--steps", type=int, default=1000, help="of the row `healthy`, for each family")
    parser.add_argument("--ranks", type=int, default=1, help="of the row `healthy`")
    options = parser.parse_args(argv)
    if wrong := [name for name, value in vars(options).items() if isinstance(value, int | float) and not value > 0]:
        parser.error(f"--{wrong[0]} must be above 0")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    quieten()
    sizes = Sizes(**{field.name: getattr(options, field.name) for field in fields(Sizes)})
    results, missed, began = Results(options.results), 0, time.perf_counter()
    print("| Case | Family | Result | Target | Met | Seconds |\n|---|---|---|---|---|---|", flush=True)
    for name in options.rows:
        for family in options.family:
            for line in ROWS[name](Recipe(family=family, layers=options.layers, width=options.width), sizes, results):
                met = {True: "yes", False: "NO", None: "undecided" if line.target else ""}[line.is_met]
                seconds, began = time.perf_counter() - began, time.perf_counter()
                print(
                    f"| {line.label} | {family} | {line.result} | {line.target} | {met} | {seconds:.0f} |", flush=True
                )
                missed += line.is_met is False
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
