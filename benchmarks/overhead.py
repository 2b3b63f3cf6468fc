"""python -m benchmarks.overhead

Step time of a real model's protected runs, and of peers', over that of a bare run. The runs live in one process and
take turns, a block of steps each, so that they meet the same noise. Run it on an idle machine.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import SpikeDetection
from zclip import ZClip

from benchmarks.turns import LightningRun, take_turns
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


def compare(workload: Workload, names: list[str], block: int, blocks: int, warm_up: int) -> None:
    steps = (warm_up + blocks) * block + 1
    with ExitStack() as exits:
        runs = {name: exits.enter_context(LightningRun(*workload.build(VARIANTS[name](), steps))) for name in names}
        for run in runs.values():
            run.advance(warm_up * block)
        step, ratios = take_turns(runs, block, blocks)
    print(f"bare: {step * 1000:.1f} ms a step, over {blocks} blocks of {block} steps")
    for name, ratio in ratios.items():
        print(f"{name}: {ratio}")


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
    compare(workload, ["bare", *arguments.variants], arguments.block, arguments.blocks, arguments.warm_up)


if __name__ == "__main__":
    main()
