"""The training process's side of `llmft check`: measures a few steps, and lets the job go no further."""

import glob
import json
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_llmft import run_notes
from lightning_llmft.callbacks.base import LLMFTCallback
from lightning_llmft.callbacks.dual_recovery import DualRecovery
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.fault_injector import FaultInjector
from lightning_llmft.callbacks.feature_extractor import FeatureExtractor
from lightning_llmft.callbacks.io_profiler import IOProfiler
from lightning_llmft.faults.fault import Fault
from lightning_llmft.integrations.lightning.host import collectives_of
from lightning_llmft.integrations.lightning.standalone import StandaloneCallback
from lightning_llmft.integrations.parts import only_one
from lightning_llmft.measure.scan import checksums
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.devices import platform_of
from lightning_llmft.pytorch.modules import plain_name
from lightning_llmft.pytorch.operator_census import OperatorCensus
from lightning_llmft.pytorch.shards import local
from lightning_llmft.run_notes import LEAST_STEPS, CheckPlan

# Seconds. `llmft check` ends the whole command long before, unless it runs on another host.
_WAIT_FOR_THE_END = 60


class Inspection(Callback, StandaloneCallback):
    """Lightning calls its hooks. Other loops call ``before_batch`` and ``end_early``."""

    def __init__(self, plan: CheckPlan) -> None:
        self._plan, self._scratch = plan, run_notes.scratch()
        self._detector: FaultDetector | None = None
        self._recovery: DualRecovery | None = None
        self._numbers: list[int] = []
        self._clocks: list[Any] = []
        self._counts: list[Counter[str]] = []
        self._census: OperatorCensus | None = None
        self._found: dict[str, Any] = {"digests": [], "peaks": []}

    @classmethod
    def if_asked(cls) -> "Inspection | None":
        return cls(plan) if (plan := run_notes.check_plan()) else None

    def callbacks(self, given: Sequence[Any]) -> list[Any]:
        """In place of ``given``. Ours write to the scratch folder and alert nobody, and a bare run has none of them."""
        left_out = (FaultInjector, IOProfiler) if self._plan.drill else LLMFTCallback
        kept = [callback for callback in given if not isinstance(callback, left_out)]
        if not (drill := self._plan.drill):
            return kept
        if extractor := only_one(kept, FeatureExtractor):
            extractor.path = None
        if (detector := only_one(kept, FaultDetector)) is None:
            kept.append(detector := FaultDetector())
        detector.event_log, detector.evidence = self._scratch / "events.jsonl", "none"
        detector.verbose = detector.stop_on_alarm = False
        self._detector, self._recovery = detector, only_one(kept, DualRecovery)
        self._found["settings"] = {"budget": detector.budget, "false_alarm_rate": detector.false_alarm_rate}
        if recovery := self._recovery:
            self._found["settings"] |= {"snapshot_every": recovery.snapshot_every, "audit_every": recovery.audit_every}
            recovery.strike_log, recovery.on_incident, recovery.max_strikes = (
                self._scratch / "strikes.jsonl",
                None,
                None,
            )
            recovery.snapshot_every = min(recovery.snapshot_every, drill.snapshot_after)
            recovery.snapshot_dir = recovery.snapshot_dir and recovery.snapshot_dir / self._scratch.parent.name
        fault = Fault(
            site="weight", step=drill.step, parameter=glob.escape(drill.weight) or None, bits="top_exponent", rank=0
        )
        return [*kept, FaultInjector([fault])]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        planned = None if self._numbers else trainer.estimated_stepping_batches
        self.before_batch(pl_module, trainer.global_step, collectives_of(trainer), planned)

    def on_train_end(self, *_: Any) -> None:
        self.end_early()

    def before_batch(self, model: nn.Module, step: int, collectives: Collectives, planned: float | None) -> None:
        """``planned`` is the length of the whole job, where that is known."""
        if self._numbers and step == self._numbers[-1]:
            return
        self._numbers.append(step)
        self._clocks.append(_now(collectives.device))
        self._counts.append(self._tally())
        done, plan = len(self._numbers) - 1, self._plan
        if done == 0:
            self._begin(model, collectives, planned if planned and 0 < planned < math.inf else None)
        elif done == plan.checked_step:
            self._note_memory(collectives)
            if self._detector and self._detector._sampling:
                self._detector._sampling.check_next()
        elif done == plan.drill_step:
            self._note_weights(model, collectives)
        elif done == plan.steps:
            self._note_weights(model, collectives)
            self._note_memory(collectives)
            self._conclude(collectives)
        elif self._census:
            self._census.stop()
            self._found["operators"] = {"checked": self._census.checked, "others": self._census.others}
            run_notes.leave_measured(collectives.rank, self._found)
            self._end(collectives)

    def _tally(self) -> Counter[str]:
        if not (self._detector and self._detector._sampling):
            return Counter()
        return Counter({**self._detector._counts, "checked": int(self._detector._sampling.is_checked)})

    def _begin(self, model: nn.Module, collectives: Collectives, planned: float | None) -> None:
        if planned and not self._plan.drill:  # a step must begin after the last that is measured, and after the census
            self._plan = self._plan._replace(steps=min(self._plan.steps, int(planned) - self._numbers[0] - 2))
            if self._plan.steps < LEAST_STEPS:
                self._stop_short(int(planned) - self._numbers[0])
        names = [name for name, weight in _trained(model).items() if weight.numel()]
        weights = [name for name in names if name.endswith("weight")] or names
        self._found |= {
            "planned": planned,
            "weight": collectives.broadcast(weights[len(weights) // 2] if weights else ""),
        }
        self._found |= {
            "rank": collectives.rank,
            "ranks": collectives.size,
            "platform": platform_of(collectives.device),
        }
        run_notes.leave("training", "")
        if collectives.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(collectives.device)

    def _note_memory(self, collectives: Collectives) -> None:
        device = collectives.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        ranks = collectives.gather((peak, psutil.Process().memory_info().rss))
        self._found["peaks"].append(dict(zip(("device", "host"), map(max, zip(*ranks, strict=True)), strict=True)))

    def _note_weights(self, model: nn.Module, collectives: Collectives) -> None:
        self._found["digests"].append(collectives.gather(sum(checksums(_trained(model)).result().values())))

    def _conclude(self, collectives: Collectives) -> None:
        self._found["numbers"] = self._numbers
        self._found["steps"] = [
            {"seconds": _between(*clocks), "checked": bool(after["checked"])}
            | {name: after[name] - before[name] for name in ("snapshots", "replays", "rerun_steps")}
            | {"inside": after["seconds"] - before["seconds"]}
            for clocks, (before, after) in zip(pairwise(self._clocks), pairwise(self._counts), strict=True)
        ]
        if self._detector and (log := self._detector.event_log) and collectives.rank == 0:
            self._found["events"] = list(map(json.loads, log.read_text().splitlines()))
        run_notes.leave_measured(collectives.rank, self._found)
        if self._plan.drill:
            self._end(collectives)
        # Last, since counting changes bits and speed. If it fails, all else is known already.
        self._census = OperatorCensus()
        self._census.start()

    def end_early(self) -> None:
        """The job's training is over, and the job must not go on to save its results."""
        self._stop_short(len(self._numbers))

    def _stop_short(self, steps: int) -> NoReturn:
        least = LEAST_STEPS + 2
        advice = f"`--steps {steps - 2}` fits it" if steps >= least else f"the check needs {least}"
        run_notes.leave("unprotected", f"the job has only {steps} steps, and {advice}.")
        _wait_for_the_end()

    def _end(self, collectives: Collectives) -> NoReturn:
        if self._recovery and self._recovery.snapshot_dir:
            collectives.all(True)  # ranks may share the folder
            shutil.rmtree(self._recovery.snapshot_dir, ignore_errors=True)
        collectives.all(True)
        _wait_for_the_end()


def _wait_for_the_end() -> NoReturn:
    """Neither a return nor an exception: the script's `finally`, or the shell's next line, might save the model."""
    run_notes.leave("done", "")
    time.sleep(_WAIT_FOR_THE_END)
    os._exit(1)


def _trained(model: nn.Module) -> dict[str, Tensor]:
    """This rank's part of each. ZeRO 3 keeps that beside the parameter."""
    weights = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {plain_name(name): local(getattr(weight, "ds_tensor", weight)) for name, weight in weights}


def _now(device: torch.device) -> Any:
    """On a GPU's own clock, which needs no wait."""
    if device.type != "cuda":
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(device))
    return event


def _between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
