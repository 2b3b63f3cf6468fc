"""python -m benchmarks.overhead

Step time of protected runs over that of a bare run. The runs live in one process and take turns, a block of
steps each, so that they meet the same noise. Run it on an idle machine.
"""

import argparse
import gc
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import SpikeDetection
from lightning.pytorch.profilers import PassThroughProfiler
from zclip import ZClip

from benchmarks.workload import Workload, add_arguments
from lightning_llmft import DualRecovery, FaultDetector, MatmulChecker


class ZClipping(Callback):
    def __init__(self) -> None:
        self._zclip = ZClip(max_grad_norm=None, warmup_steps=1)

    def on_before_optimizer_step(self, trainer: Trainer, module: torch.nn.Module, _: object) -> None:
        self._zclip.step(module)


VARIANTS: dict[str, Callable[[], list[Callback]]] = {
    "bare": list,
    "detector": lambda: [FaultDetector(verbose=False)],
    "closed loop": lambda: [FaultDetector(verbose=False), DualRecovery()],
    "with MatmulChecker": lambda: [FaultDetector(verbose=False), DualRecovery(), MatmulChecker(verbose=False)],
    "duplicate execution": lambda: [FaultDetector(verbose=False), DualRecovery(audit_every=1)],
    "SpikeDetection": lambda: [SpikeDetection(rtol=100)],
    "ZClip": lambda: [ZClipping()],
}


class Turns(PassThroughProfiler):
    """Times a block of steps, then lets the next run go. A callback's hook would cost extra checksums."""

    def __init__(self, block: int, mine: threading.Semaphore, following: threading.Semaphore) -> None:
        super().__init__()
        self._block, self._mine, self._following = block, mine, following
        self._started = 0.0
        self.seconds: list[float] = []
        self.inside: list[float] = []

    def fit(self, trainer: Trainer, *arguments: Any) -> None:
        self._trainer = trainer
        self._mine.acquire()
        try:
            torch.manual_seed(0)
            trainer.fit(*arguments)
        finally:
            self._following.release(10**6)  # also after an error, nobody is left waiting

    def stop(self, action_name: str) -> None:
        if action_name != "run_training_batch" or self._trainer.global_step % self._block:
            return
        devices = [device for device in [self._trainer.strategy.root_device] if device.type == "cuda"]
        for device in devices:
            torch.cuda.synchronize(device)
        self.seconds.append(time.perf_counter() - self._started)
        detectors = [callback for callback in self._trainer.callbacks if isinstance(callback, FaultDetector)]
        self.inside.append(sum(detector.state_dict()["counts"]["seconds"] for detector in detectors))
        with torch.random.fork_rng(devices):
            self._following.release()
            self._mine.acquire()
        self._started = time.perf_counter()


def take_turns(workload: Workload, variants: list[list[Callback]], block: int, blocks: int) -> list[Turns]:
    batons = [threading.Semaphore(number == 0) for number in range(len(variants))]
    turns = [Turns(block, baton, batons[(number + 1) % len(batons)]) for number, baton in enumerate(batons)]
    fits = [workload.build(one, block * blocks, profiler=turn) for one, turn in zip(variants, turns, strict=True)]
    with ThreadPoolExecutor(len(fits)) as threads:
        list(threads.map(lambda turn, fit: turn.fit(*fit), turns, fits))
    return turns


def measure_time(workload: Workload, names: list[str], block: int, blocks: int, warm_up: int) -> None:
    turns = take_turns(workload, [VARIANTS[name]() for name in names], block, warm_up + blocks)
    bare = turns[0].seconds[warm_up:]
    print(f"bare: {sum(bare) / (block * blocks) * 1000:.1f} ms a step, over {blocks} blocks of {block} steps")
    for name, turn in list(zip(names, turns, strict=True))[1:]:
        seconds = turn.seconds[warm_up:]
        ratios = [mine / theirs for mine, theirs in zip(seconds, bare, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        inside = turn.inside[-1] - turn.inside[warm_up - 1]
        print(
            f"{name}: median ratio {median:.3f} (quartiles {low:.3f}–{high:.3f}); all blocks together "
            f"{sum(seconds) / sum(bare):.3f}"
            + (f"; inside the callbacks {inside / sum(bare):.1%} of the bare time" if inside else "")
        )


def measure_device_memory(workload: Workload) -> None:
    peaks = {}
    for name, make in VARIANTS.items():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        Trainer.fit(*workload.build(make(), 4))
        peaks[name] = torch.cuda.max_memory_allocated() - held
    bare = peaks.pop("bare")
    others = "; ".join(f"{name} {peak / bare - 1:+.3%}" for name, peak in peaks.items())
    print(f"peak device memory: bare {bare / 1e9:.2f} GB; {others}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--block", type=int, default=5, help="steps in a block")
    parser.add_argument("--blocks", type=int, default=10, help="with 50 steps in all, one snapshot is counted")
    parser.add_argument("--warm-up", type=int, default=1, help="blocks left out; the first holds the self-test")
    others = list(VARIANTS)[1:]
    parser.add_argument("--variants", nargs="+", choices=others, default=others, help="each needs a model's memory")
    arguments = parser.parse_args(argv)
    if arguments.block < 1 or arguments.warm_up < 1 or arguments.blocks < 2:
        parser.error("--block and --warm-up must be at least 1, and --blocks at least 2")

    workload = Workload(arguments)
    print(workload.describe())
    measure_time(workload, ["bare", *arguments.variants], arguments.block, arguments.blocks, arguments.warm_up)
    if arguments.accelerator != "cpu":
        measure_device_memory(workload)


if __name__ == "__main__":
    main()
