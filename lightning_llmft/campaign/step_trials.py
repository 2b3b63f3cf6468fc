"""Trials of one forward and backward pass, slipped into a clean run before its updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_llmft import FaultInjector, FeatureExtractor
from lightning_llmft.callbacks.assembly import protect_fit
from lightning_llmft.campaign.lab import Fork, Lab, quiet_detector
from lightning_llmft.campaign.outcomes import HARMFUL
from lightning_llmft.campaign.trials import Trial, flip_columns
from lightning_llmft.core.state import plain_name
from lightning_llmft.detection.probes import Reading
from lightning_llmft.engine.attributes import AttributeWatch
from lightning_llmft.engine.journal import Journal
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.recorder import Recorder
from lightning_llmft.engine.rerun import Rerunner
from lightning_llmft.engine.seal import Values
from lightning_llmft.engine.watcher import Watcher
from lightning_llmft.recovery.side_state import SideStateKeeper
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.stores import HostStore

# Surrounds one trial, and gives the dict that takes its columns.
Running = Callable[[str], AbstractContextManager[dict[str, Any]]]


def step_trials(lab: Lab, trials: Sequence[Trial], fork: Fork | None, running: Running) -> None:
    """All of ``trials`` have one precision and phase."""

    class Extractor(FeatureExtractor):
        state_key = FeatureExtractor.__qualname__  # takes the fork's history

        def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
            track = lab.plan.protection.get("track", ())
            protect_fit(trainer, self, lambda monitor, **_: _Striker(monitor, trainer, trials, track, running))

    lab.fit(lab.module(), trials[0].precision, [Extractor(), quiet_detector()], fork)


class _Striker(Watcher):
    """Where DualRecovery would replay a step to clear it, this replays it once for each fault."""

    def __init__(
        self, monitor: Monitor, trainer: Trainer, trials: Sequence[Trial], track: Sequence[str], running: Running
    ) -> None:
        super().__init__(monitor)
        self._trainer, self._running = trainer, running
        self._waiting: dict[int, list[Trial]] = defaultdict(list)
        for trial in trials:
            self._waiting[trial.step].append(trial)
        state, journal = self.loop.state, Journal()
        side = SideStateKeeper(state.model, self.loop.sources, track)
        self._attributes = AttributeWatch(self.loop, self.sink, side)
        self._attributes.note_snapshot()
        self._recorder = Recorder(monitor, journal, Snapshots(state, HostStore(None)), side, self._attributes, 1)
        self._rerunner = Rerunner(monitor, journal, side, self._attributes)
        self._buffers: Values | None = None

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool) -> None:
        if self.loop.step in self._waiting:
            if self._buffers is None:
                state = self.loop.state
                names = [name for name, slot in state.model_slots().items() if slot.kind == "buffer"]
                self._buffers = Values(state, {*names, *self.guard.self_updating}, on_host=False)
                self._attributes.note_snapshot()
            self._recorder.begin_micro_batch(batch, label, adds_to_gradients)

    def end_micro_batch(self, *, ends_step: bool) -> None:
        super().end_micro_batch(ends_step=ends_step)
        if self._buffers is not None:
            self._recorder.end_micro_batch(ends_step)
            if ends_step:
                self._buffers = None
                self._trainer.should_stop |= not self._waiting

    def judge(self, attempt: Attempt) -> Reading | None:
        if self._buffers is None:
            return super().judge(attempt)
        self.adopt(attempt.changed)  # no fault has struck yet
        self._buffers.names = [name for name in self._buffers.names if name in self.guard.self_updating]
        clean = {name: _dense(gradient).clone() for name, gradient in self.loop.state.gradients().items()}
        norm = _norm(list(clean.values()))
        with self._rerunner.excursion():
            for trial in self._waiting.pop(self.loop.step):
                with self._running(trial.id) as columns:
                    columns.update(self._strike(trial, clean, norm))
            attempt = self._run_again()
        return super().judge(attempt)

    def _run_again(self) -> Attempt:
        assert self._buffers is not None
        self._buffers.put_back()
        return self._rerunner.window(rewind=True)

    def _strike(self, trial: Trial, clean: dict[str, Tensor], clean_norm: float) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        injector = FaultInjector([trial.fault()], seed=trial.seed)
        stored = None
        if trial.site == "weight":
            weights = dict(module.named_parameters(remove_duplicate=False))
            weight = next(value for name, value in weights.items() if plain_name(name) == trial.parameter)
            stored = weight, weight.detach().clone()
        with injector._installed(trainer, lambda flips: None):
            injector.on_train_batch_start(trainer, module, None, 0)
            attempt = self._run_again()
        features, alarm = self.monitor.assess(trial.step, attempt.reading)
        if stored:
            stored[0].data.copy_(stored[1])
            self.guard.reseal()
        harm = _distance(self.loop.state.gradients(), clean) / clean_norm if 0 < clean_norm < math.inf else None
        return flip_columns(injector.flips) | {
            "outcome": "unmeasured" if harm is None else "harmless" if harm < HARMFUL else "harmful",
            "harm": harm,
            "finite": attempt.reading.is_finite,
            "alarm": "checksum" if attempt.changed else alarm and alarm.kind,
            "features": [float(f"{value:.7g}") for value in features.values.values()],
        }


def _dense(gradient: Tensor) -> Tensor:
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def _distance(faulty: dict[str, Tensor], clean: dict[str, Tensor]) -> float:
    """Overwrites ``faulty``. A gradient that only one side has, such as an expert's, counts in full."""
    differences = {name: _dense(gradient) for name, gradient in faulty.items()}
    if shared := [name for name in differences if name in clean]:
        torch._foreach_sub_([differences[name] for name in shared], [clean[name] for name in shared])
    return _norm(list((clean | differences).values()))


def _norm(tensors: list[Tensor]) -> float:
    if not tensors:
        return 0.0
    # The wide type is several times slower, and needed only where the squares overflow.
    for dtype in (torch.promote_types(tensors[0].dtype, torch.float32), torch.float64):
        if not math.isinf(norm := float(torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype)).double().norm())):
            break
    return norm
