"""python -m benchmarks.memory --batch-size 8

The device memory that the closed loop keeps, over the bare run's peak: the most by which the allocator's total exceeds
a bare run's at the start of a step, after its forward pass and after its backward pass. Exits with 1 above the aim.

A CPU takes an accelerator's path here, and its snapshots go to a folder. Its figure still errs high, since the batches
and generator states of the latest steps count too, which a run on a GPU keeps on the host.
"""

import argparse
import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from lightning.pytorch import Callback

from benchmarks.accelerator import accelerator_path
from benchmarks.gauges import MemoryGauge
from benchmarks.workload import Workload, add_arguments
from lightning_llmft import DualRecovery, FaultDetector

AIM = 1e-4
STEPS = 3
MOMENTS = ("at the start", "after the forward pass", "after the backward pass")


class Marks(Callback):
    def __init__(self, gauge: MemoryGauge) -> None:
        self._gauge = gauge

    def _mark(self, *_: object) -> None:
        self._gauge.mark()

    on_train_batch_start = on_before_backward = on_after_backward = _mark


def measure(workload: Workload, device: str, folder: Path | None) -> MemoryGauge:
    """A protected run writes to ``folder``."""
    gauge = MemoryGauge(device)
    callbacks: list[Callback] = [Marks(gauge)]
    if folder:
        recovery = DualRecovery(snapshot_every=2, snapshot_dir=folder, observers=[Marks])
        callbacks += [FaultDetector(verbose=False, event_log=folder / "events.jsonl"), recovery]
    with accelerator_path() if device == "cpu" else nullcontext(), gauge.running():
        trainer, module, data = workload.build(callbacks, STEPS)
        trainer.fit(module, data)
    return gauge


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    options = parser.parse_args(argv)
    workload = Workload(options)
    bare = measure(workload, options.accelerator, None)
    with tempfile.TemporaryDirectory() as folder:
        protected = measure(workload, options.accelerator, Path(folder))
        events = map(json.loads, Path(folder, "events.jsonl").read_text().splitlines())
        snapshots = next(event["snapshot_bytes"] for event in events if event["event"] == "start")
    peak, last = max(bare.peaks), slice(-len(MOMENTS), None)
    kept = [mine - theirs for mine, theirs in zip(protected.held[last], bare.held[last], strict=True)]
    print(
        f"{workload.describe()}\nbare peak {peak / 1e9:.3g} GB; snapshots take {snapshots / 1e9:.3g} GB off the device"
    )
    print("kept: " + ", ".join(f"{size / 1e3:,.0f} kB {moment}" for size, moment in zip(kept, MOMENTS, strict=True)))
    print(f"the peak within the passes rises by {(max(protected.peaks[-2:]) - max(bare.peaks[-2:])) / 1e3:,.0f} kB")
    is_met = max(kept) < AIM * peak
    print(f"at most {max(kept) / peak:.4%} of the bare peak is kept: {'under' if is_met else 'OVER'} {AIM:.2%}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
