"""python -m benchmarks.io.overhead --model random-gpt2-small --batch-size 4 --max-length 128

The step time of a run with IOProfiler over that of a bare one. They take turns in one process.
Run it on an idle machine.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.overhead import take_turns
from benchmarks.workload import Workload, add_arguments
from lightning_llmft import IOProfiler


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args(argv)
    workload = Workload(options)
    with tempfile.TemporaryDirectory() as folder:
        bare, profiled = take_turns(workload, [[], [IOProfiler(folder, verbose=False)]], 1, options.steps + 1)
        inside = json.loads(Path(folder, "io.json").read_text())["own_seconds"] / (options.steps + 1)
    ratios = [mine / theirs for mine, theirs in zip(profiled.seconds[1:], bare.seconds[1:], strict=True)]
    (low, median, high), step = statistics.quantiles(ratios), statistics.median(bare.seconds[1:])
    print(f"{workload.describe()}\nbare: {step * 1e3:.1f} ms a step")
    print(f"profiled: median ratio {median:.4f} (quartiles {low:.3f}–{high:.3f})")
    print(f"inside the profiler: {inside * 1e6:.0f} µs a step, {inside / step:.3%} of the bare time")


if __name__ == "__main__":
    main()
