"""python -m benchmarks.costs --batch-size 8

Where the closed loop's time goes, over the rest of the same steps. It is steadier than comparing two runs, but only a
CPU shows it, since a GPU works while the host goes on. Run it on an idle machine.
"""

import argparse
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from lightning.pytorch.profilers import PassThroughProfiler

from benchmarks.workload import Workload, add_arguments
from lightning_llmft import DualRecovery, FaultDetector
from lightning_llmft.abft.roofline import measure_roofline
from lightning_llmft.detection.probes import Probes
from lightning_llmft.detection.scoring import DEFAULT_RATE
from lightning_llmft.engine.engine import Engine
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.recorder import Recorder
from lightning_llmft.engine.seal import StateGuard

PARTS = {
    "probes": (Probes, "_note_output", "attach", "detach", "read"),
    "scoring": (Monitor, "assess", "accept", "calibrate", "watch_loss", "late_alarm"),
    "checksums": (StateGuard, "reseal", "start_check", "check_gap"),
    "snapshot": (Recorder, "snapshot"),
    "journal": (Engine, "begin_micro_batch", "after_backward", "end_micro_batch"),
}


class Clock(PassThroughProfiler):
    """Attributes:
    steps: For each, the seconds of each part without the parts within it, and the bytes of the probed outputs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Counter] = []
        self._open, self._since = ["between"], time.perf_counter()

    def _charge(self) -> None:
        now = time.perf_counter()
        if self.steps:
            self.steps[-1][self._open[-1]] += now - self._since
        self._since = now

    def start(self, action_name: str) -> None:
        if action_name == "run_training_batch":
            self._charge()
            self.steps.append(Counter())
            self._open = ["bare"]

    def stop(self, action_name: str) -> None:
        if action_name == "run_training_batch":
            self._charge()
            self._open = ["between"]

    def running(self) -> ExitStack:
        exits = ExitStack()
        for part, (owner, *names) in PARTS.items():
            for name in names:
                exits.enter_context(mock.patch.object(owner, name, self._timed(part, getattr(owner, name))))
        return exits

    def _timed(self, part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._charge()
            self._open.append(part)
            try:
                return method(*args, **kwargs)
            finally:
                self._charge()
                self._open.pop()
                if method.__name__ == "_note_output" and isinstance(args[2], torch.Tensor):
                    self.steps[-1]["outputs"] += args[2].nbytes

        return run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--warm-up", type=int, default=1, help="steps left out; the first holds the self-test")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args(argv)
    workload, clock, steps = Workload(options), Clock(), options.warm_up + options.steps
    every = DualRecovery().snapshot_every
    # The last of these snapshots reuses buffers, as all but the first two of a run do.
    callbacks = [FaultDetector(verbose=False), DualRecovery(snapshot_every=max(1, (steps - 1) // 3))]
    with clock.running():
        trainer, module, data = workload.build(callbacks, steps, profiler=clock)
        trainer.fit(module, data)

    def typical(part: str) -> float:
        return statistics.median(step[part] for step in clock.steps[options.warm_up :])

    # A snapshot's step also verifies the state before it.
    last = next(step for step in reversed(clock.steps) if step["snapshot"])
    seconds = {part: typical(part) for part in PARTS}
    seconds["snapshot"] = (last["snapshot"] + max(0.0, last["checksums"] - seconds["checksums"])) / every
    bare = typical("bare")
    seconds["replays"] = DEFAULT_RATE * (bare + sum(seconds.values()))
    trained = sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
    state = sum(weight.nbytes for weight in module.parameters()) + 2 * trained
    floor = (2 * state + trained + typical("outputs")) / measure_roofline(torch.device("cpu"), torch.float32).bandwidth
    print(f"{workload.describe()}\nbare: {bare:.3g} s a step")
    print(", ".join(f"{part} {value / bare:.2%}" for part, value in seconds.items()))
    print(
        f"probes and scoring {(seconds['probes'] + seconds['scoring']) / bare:.2%}; closed loop "
        f"{sum(seconds.values()) / bare:.2%}; reading every byte once for each check would take {floor / bare:.2%}"
    )


if __name__ == "__main__":
    main()
