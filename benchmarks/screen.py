"""python -m benchmarks.screen

The default `llmft screen` on simulated bad devices, and on healthy ones under noise. Each run is the work and the
verdict of one device's process, but all share this one to save its start. It exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.bad_device.noise import NOISES
from benchmarks.setups import hardware
from lightning_llmft.faults.erring import erring
from lightning_llmft.faults.fault import SHAPES
from lightning_llmft.files.jsonl import JsonLinesWriter
from lightning_llmft.pytorch.operators import intercept
from lightning_llmft.reports.page import Share
from lightning_llmft.screen.formats import FORMATS, formats_of
from lightning_llmft.screen.messages import Order
from lightning_llmft.screen.node import USUAL_SECONDS
from lightning_llmft.screen.outcome import Device
from lightning_llmft.screen.worker import examine

RATE = 0.001
_TYPES = {one.name: one.dtype for one in FORMATS}


class Case(NamedTuple):
    """``settings`` has the stand-in's arguments for each run. ``target`` is the share that must end as ``verdict``."""

    label: str
    settings: list[dict[str, Any]]
    verdict: str
    target: float | None


def cases(formats: list[str], bad: int, healthy: int) -> Iterator[Case]:
    def in_each_shape(runs: int = bad, **more: Any) -> list[dict[str, Any]]:
        return [{"rate": RATE, "shape": shape} | more for shape in SHAPES for _ in range(runs)]

    yield Case("Errs in 1 of 1,000 operators", in_each_shape(), "bad", 0.95)
    for name in formats:
        yield Case(f"The same, in {name} alone", in_each_shape(format=name), "bad", 0.95)
    few = max(bad // 4, 1)
    yield Case("The same, in attention alone", in_each_shape(few, family="attention"), "bad", None)
    yield Case("Errs in every operator", in_each_shape(few, rate=1.0), "bad", 1.0)
    for rate, share in ((1.0, "all"), (0.01, "1 of 100"), (RATE, "1 of 1,000")):
        settings = in_each_shape(few, rate=rate, repeats_exactly=True)
        yield Case(f"Errs on {share} inputs, and repeats that exactly", settings, "bad", None)
    for noise in ("all passes", "one pass of ten"):
        yield Case(f"Healthy, with noise in {noise}", [{"noise": noise}] * healthy, "good", 1.0)


@contextmanager
def _noisy(noise: str, seed: int) -> Iterator[list]:
    stop = intercept(NOISES[noise](seed), as_hardware=True)
    try:
        yield []
    finally:
        stop()


def _stand_in(seed: int, noise: str = "", format: str = "", **errors: Any) -> AbstractContextManager[list]:
    return _noisy(noise, seed) if noise else erring(seed=seed, dtype=_TYPES.get(format), **errors)


def screen_once(name: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    device, began = Device(name), time.process_time()
    order = Order(device=name, seed=seed, stop_at=time.monotonic() + USUAL_SECONDS)
    with _stand_in(seed, **settings) as struck:
        examine(order, lambda kind, **fields: device.hear({"kind": kind} | fields))
    seconds = time.process_time() - began
    return {"verdict": device.verdict, "reason": device.reason, "errors": len(struck), "seconds": seconds}


def _earlier_runs(path: Path | None) -> dict[str, dict[str, Any]]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {run["key"]: run for run in (json.loads(line) for line in lines if line.endswith("}"))}


def _line(case: Case, runs: list[dict[str, Any]]) -> tuple[str, bool]:
    share = Share(sum(run["verdict"] == case.verdict for run in runs), len(runs))
    is_met = case.target is None or share.value >= case.target
    others = Counter(run["verdict"] for run in runs if run["verdict"] != case.verdict)
    cells = [
        case.label,
        f"{share.count} of {share.total} {case.verdict}" + "".join(f", {n} {name}" for name, n in others.items()),
        share.range,
        "" if case.target is None else f"{case.target:.0%}{'' if is_met else ', MISSED'}",
        f"{sum(run['seconds'] for run in runs) / len(runs):.2f} s",
    ]
    return f"| {' | '.join(cells)} |", is_met


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bad", type=int, default=32, help="runs for each shape of error, in each line")
    parser.add_argument("--healthy", type=int, default=100, help="runs for each kind of noise")
    parser.add_argument("--results", type=Path, help="a file to go on from and add to; delete it when the code changes")
    options = parser.parse_args(argv)
    if min(options.bad, options.healthy) < 1:
        parser.error("--bad and --healthy must be at least 1")
    torch.set_num_threads(1)
    # The stand-in knows a format by its type, which TF32 shares with fp32.
    formats = [one.name for one in formats_of(torch.device(options.device)) if one.name != "tf32"]
    known, are_met = _earlier_runs(options.results), []
    print(f"{hardware(options.device)}\n\n| Device | Verdicts | 95% interval | Target | Processor time of a run |")
    print("|---|---|---|---|---|", flush=True)
    for case in cases(formats, options.bad, options.healthy):
        runs = []
        for number, settings in enumerate(case.settings):
            if (key := json.dumps([options.device, settings, number])) not in known:
                known[key] = {"key": key} | screen_once(options.device, zlib.crc32(key.encode()), settings)
                if options.results:
                    JsonLinesWriter(options.results, version=1).write(known[key])
            runs.append(known[key])
        line, is_met = _line(case, runs)
        print(line, flush=True)
        are_met.append(is_met)
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
