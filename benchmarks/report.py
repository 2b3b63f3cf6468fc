"""python -m benchmarks.report

The time and peak memory of `llmft report` on a long run, and what the `progress` records cost that run. The log is
made up, but the product's own code writes its progress. Exits with 1 from 30 seconds or 1 GB on.
"""

import argparse
import math
import platform
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import numpy as np

from lightning_llmft.detection.features import STATISTICS, Features
from lightning_llmft.detection.history import Deviation
from lightning_llmft.engine.progress import ProgressLog
from lightning_llmft.files.jsonl import JsonLinesWriter
from lightning_llmft.measure.stats import Series
from lightning_llmft.text import byte_size

MOST_SECONDS, MOST_BYTES = 30, 1e9
_BEGAN, _SECONDS_A_STEP, _LAUNCHES, _STEPS_LOST = 1_767_225_600, 2.0, 5, 0.002
_PARTS = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
_PARTS += ["input_layernorm", "post_attention_layernorm"]
# The peak that the system reports for a child would include the memory of this process, from before the exec.
_MEASURED = """
import re, sys, time
from lightning_llmft.cli.main import main
status = main(["report", sys.argv[1]])
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def llama_features(count: int) -> list[Features]:
    """Of healthy steps, with the tensors of Llama 3 8B."""
    inner = [f"model.layers.{layer}.{part}" for layer in range(32) for part in _PARTS]
    modules = ("model.embed_tokens", *inner, "model.norm", "lm_head")
    weights = tuple(f"{name}.weight" for name in modules)
    names = dict.fromkeys(STATISTICS, weights) | {"loss": ("loss",), "total_norm": ("all",), "output_max": modules}
    sizes = {statistic: Series(of, np.ones(len(of))) for statistic, of in names.items()}
    ratios = np.random.default_rng(0).normal(0, 0.06, (count, sum(map(len, names.values()))))
    return [Features({}, sizes, Deviation(row, row, row), sizes["grad_norm"]) for row in ratios]


class _Launch:
    def __init__(self, folder: Path, first_step: int, began: float, ranks: int) -> None:
        self.step, self.now, self._ranks = first_step, began, ranks
        self._events = JsonLinesWriter(folder / "llmft-events.jsonl", 1)
        self._strikes = JsonLinesWriter(folder.parent / "llmft-strikes.jsonl", 1)
        places = list(map(self._place, range(ranks)))
        self.write("start", gradients=291, layers=291, recovery=True, ranks=ranks, bound=280_000, places=places)

    @staticmethod
    def _place(rank: int) -> dict[str, str]:
        return {"host": f"node{rank // 8}", "device": f"GPU-{rank:08x}-8a5d-4c0e-9d55-0c1d2a3b4c5d"}

    def write(self, event: str, **fields: object) -> None:
        self._events.write({"event": event, "time": self._time, "step": self.step} | fields)

    @property
    def _time(self) -> str:
        return datetime.fromtimestamp(self.now, UTC).isoformat(timespec="milliseconds")

    def fault(self, rank: int, layer: int) -> None:
        reason = f"on rank {rank}, the gradient of model.layers.{layer}.mlp.up_proj.weight was 2,100× its usual size"
        message = f"step {self.step}: {reason}. A replay differed, so the fault was transient. Repaired in 2.1 s."
        common = {"verdict": "transient", "rank": rank, "evidence": "proof" if rank == 1 else "suspicion"}
        common |= self._place(rank)
        self.write("alarm", score=80.0, reason=reason, kind="statistics", severe=True, rank=rank)
        self.write("incident", action="replay", message=message, seconds=2.1, **common)
        self._strikes.write({"time": self._time, "step": self.step, "drill": False, "exclude": rank == 1} | common)


def write_run(folder: Path, steps: int, ranks: int, incidents: int, *, edits: bool = False) -> None:
    """Several launches, each of which goes back a little. Half of the faults are rank 1's."""
    random, features = np.random.default_rng(0), llama_features(64)
    losses = (1.8 + 9 / np.sqrt(1 + np.arange(steps) * 300 / steps) + random.normal(0, 0.08, steps)).tolist()
    faults, now = set(random.choice(steps, incidents, replace=False).tolist()), float(_BEGAN)
    for number in range(_LAUNCHES):
        first = max(steps * number // _LAUNCHES - math.ceil(_STEPS_LOST * steps), 0)
        launch = _Launch(folder / f"version_{number}", first, now, ranks)
        with mock.patch("lightning_llmft.engine.progress.time") as clock:
            clock.monotonic = lambda launch=launch: launch.now
            progress = ProgressLog(lambda event, launch=launch: launch.write(event.name, **event.fields()))
            for step in range(first, steps * (number + 1) // _LAUNCHES):
                progress.note_sizes(step, features[step % len(features)], is_finite=True)
                if step in faults:
                    launch.fault(int(random.integers(ranks)) if step % 2 else 1, int(random.integers(32)))
                if edits:
                    launch.write("edit", tensors=["model.norm.weight"], count=1)
                launch.step, launch.now = step + 1, launch.now + _SECONDS_A_STEP
                progress.seconds += 0.02
                progress.end_step(step, losses[step], is_checked=step % 800 == 0)
            progress.finish()
        launch.write("end")
        now = launch.now + 900


def microseconds_a_step(steps: int, first_step: int) -> float:
    features, progress = llama_features(64), ProgressLog(lambda event: None)
    started = time.process_time()
    for step in range(first_step, first_step + steps):
        progress.note_sizes(step, features[step % len(features)], is_finite=True)
        progress.end_step(step, 1.5, is_checked=False)
    return (time.process_time() - started) / steps * 1e6


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--incidents", type=int, default=10_000)
    parser.add_argument("--edits", action="store_true", help="add a record for an edit at every step")
    arguments = parser.parse_args(argv)
    print(f"{platform.machine()} CPU, Python {platform.python_version()}")
    early, later = microseconds_a_step(250, 0), microseconds_a_step(20_000, 10_000)
    print(f"recording a step: {early:.1f} µs in the first 250, and {later:.1f} µs from step 10,000 on")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_run(folder, arguments.steps, arguments.ranks, arguments.incidents, edits=arguments.edits)
        size = sum(file.stat().st_size for file in folder.rglob("*.jsonl"))
        print(f"{arguments.steps:,} steps, {arguments.ranks} ranks, {arguments.incidents:,} faults: {byte_size(size)}")
        started = time.perf_counter()
        result = subprocess.run([sys.executable, "-c", _MEASURED, folder], check=True, stdout=subprocess.PIPE)
        seconds, page = time.perf_counter() - started, (folder / "llmft-report.html").stat().st_size
    processor, kibibytes = map(float, result.stdout.split()[-2:])
    print(f"llmft report: {seconds:.1f} s, of which {processor:.1f} s of processor time")
    print(f"its peak memory: {byte_size(kibibytes * 1024)}; the page: {byte_size(page)}")
    return int(seconds >= MOST_SECONDS or kibibytes * 1024 >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
