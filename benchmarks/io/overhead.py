"""python -m benchmarks.io.overhead --model random-gpt2-small --batch-size 4 --max-length 128

The step time of a run with IOProfiler over that of a bare one. They take turns in one process.
Run it on an idle machine.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.turns import LightningRun, take_turns
from benchmarks.workload import Workload, add_arguments
from lightning_llmft import IOProfiler


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args(argv)
    workload = Workload(options)
    with tempfile.TemporaryDirectory() as folder:
        profiler, steps = IOProfiler(folder, verbose=False), options.steps + 2
        with LightningRun(*workload.build([], steps)) as bare, LightningRun(*workload.build([profiler], steps)) as run:
            bare.advance(1)
            run.advance(1)
            step, ratios = take_turns({"bare": bare, "profiled": run}, 1, options.steps)
        inside = json.loads(Path(folder, "io.json").read_text())["own_seconds"] / run.steps
    print(f"{workload.describe()}\nbare: {step * 1e3:.1f} ms a step")
    print(f"profiled: {ratios['profiled']}")
    print(f"inside the profiler: {inside * 1e6:.0f} µs a step, {inside / step:.3%} of the bare time")


if __name__ == "__main__":
    main()
