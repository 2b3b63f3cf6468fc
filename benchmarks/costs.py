"""python -m benchmarks.costs --batch-size 8

Where the closed loop's time goes, over the rest of the same steps, by the library's own count and profiler ranges.
Neither holds the probes of layer outputs, which run inside the forward pass; `benchmarks.overhead` has those too. This
is steadier than comparing two runs, but only on a CPU, since a GPU works while the host goes on. Run it on an idle
machine.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gauges import ranges
from benchmarks.setups import counts_of, protection
from benchmarks.turns import LightningRun, PlainCopy
from benchmarks.workload import Workload, add_arguments
from lightning_llmft import DualRecovery, FaultDetector


def time_steps(workload: Workload, warm_up: int, steps: int, snapshot_every: int) -> tuple[list[Counter], PlainCopy]:
    """For each step, the seconds of the ``whole``, ``inside`` the callbacks and of each phase, and its snapshots."""
    callbacks, found = protection(snapshot_every=snapshot_every), []

    @contextmanager
    def timing() -> Iterator[None]:
        before = counts_of(callbacks)
        with ranges("llmft.") as phases:
            started = time.perf_counter()
            yield
            whole = time.perf_counter() - started
        added = counts_of(callbacks) - before
        found.append(phases + Counter(whole=whole, inside=added["seconds"], snapshots=added["snapshots"]))

    with LightningRun(*workload.build(callbacks, warm_up + steps + 1)) as run:
        run.advance(warm_up)
        for _ in range(steps):
            run.advance(1, within=timing())
    return found, PlainCopy(run.model, run.device)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--warm-up", type=int, default=2, help="steps left out; the first holds the self-test")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args(argv)
    if options.warm_up < 1 or options.steps < 2:
        parser.error("--warm-up must be at least 1, and --steps at least 2")
    workload = Workload(options)
    # The last of these snapshots reuses buffers, as all but the first two of a run do.
    steps, copy = time_steps(workload, options.warm_up, options.steps, snapshot_every=2)
    plain = [step for step in steps if not step["snapshots"]]
    snapshot = [step for step in steps if step["snapshots"]][-1]

    bare = statistics.median(step["whole"] - step["inside"] for step in plain)
    inside = statistics.median(step["inside"] for step in plain)
    names = [name for name in plain[0] if name not in ("whole", "inside")]
    phases = ", ".join(f"{name} {statistics.median(step[name] for step in plain) / bare:.2%}" for name in names)
    snapshots = max(0.0, snapshot["inside"] - inside) / DualRecovery().snapshot_every
    replays = FaultDetector().false_alarm_rate * (bare + inside)
    copy.advance(1)
    started = time.perf_counter()
    copy.advance(3)
    copying = (time.perf_counter() - started) / 3
    print(f"{workload.describe()}\nbare: {bare:.3g} s a step")
    print(f"every step {inside / bare:.2%}" + f" ({phases})" * bool(phases))
    print(f"snapshots {snapshots / bare:.2%}, replays {replays / bare:.2%}")
    print(f"closed loop {(inside + snapshots + replays) / bare:.2%}; a plain copy of the state {copying / bare:.2%}")


if __name__ == "__main__":
    main()
