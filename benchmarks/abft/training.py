"""python -m benchmarks.abft.training --model random-llama-small --batch-size 4 --max-length 64 --learning-rate 1e-3

What MatmulChecker adds to the detector's recall, on the same faults in linear layers' products. Every step is audited,
so both runs follow the clean run, and each fault's harm is measured against its replay.
"""

import argparse
import math
import random

import torch
from lightning.pytorch import Callback

from benchmarks.workload import Workload, add_arguments
from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, MatmulChecker

WARM_UP = 70
BANDS = (0.0, 0.001, 0.01, 0.1, 1.0)


class Harm(Callback):
    """‖g_faulty - g_clean‖ / ‖g_clean‖, from a step's first two attempts."""

    def __init__(self, by_step: dict[int, float]) -> None:
        first: dict[int, torch.Tensor] = {}

        # A closure, since a callback's attributes are rewound with the step.
        def note(step: int, gradient: torch.Tensor) -> None:
            if step in first:
                harm = float((first.pop(step) - gradient).norm() / gradient.norm())
                by_step[step] = harm if math.isfinite(harm) else math.inf
            elif step not in by_step:
                first[step] = gradient

        self._note = note

    def on_after_backward(self, trainer, module) -> None:
        gradients = [weight.grad.flatten() for weight in module.parameters() if weight.grad is not None]
        self._note(trainer.global_step, torch.cat(gradients).double())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--faults", type=int, default=600)
    options = parser.parse_args(argv)
    workload, draw, steps = Workload(options), random.Random(0), range(WARM_UP, WARM_UP + options.faults)
    products, counts = ("forward", "input_grad", "weight_grad"), (1, 1, 10, 100)
    faults = [
        Fault(
            step=step,
            site="matmul",
            product=draw.choice(products),
            bits=draw.randrange(23, 32),
            count=draw.choice(counts),
        )
        for step in steps
    ]
    caught, harms = {}, {}
    for label, more in (("detector", []), ("with MatmulChecker", [MatmulChecker(verbose=False)])):
        detector, harm = FaultDetector(verbose=False), Harm(harms)
        callbacks = [FaultInjector(faults), detector, DualRecovery(audit_every=1), harm, *more]
        trainer, module, data = workload.build(callbacks, steps.stop)
        trainer.fit(module, data)
        caught[label] = {alarm.step for alarm in detector.alarms}
    print(f"{workload.describe()}\n| Harm | Faults | {' | '.join(caught)} |\n|---|---|---|---|")
    for least in BANDS:
        band = {step for step in steps if harms[step] >= least}
        cells = (f"{len(band & found) / max(len(band), 1):.1%}" for found in caught.values())
        print(f"| {f'at least {least:g}' if least else 'any'} | {len(band)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
