"""Trials of one forward and backward pass, slipped into a clean run before its updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_llmft import FaultInjector
from lightning_llmft.campaign.full_trials import digest
from lightning_llmft.campaign.healthy import KnownHealthy, pass_columns, watched_by
from lightning_llmft.campaign.outcomes import HARMFUL
from lightning_llmft.campaign.trial_runner import Fork, TrialRunner
from lightning_llmft.campaign.trials import Trial, flip_columns
from lightning_llmft.engine.monitor import Attempt
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.targets import parameters_for
from lightning_llmft.integrations.session import Session
from lightning_llmft.measure.copies import TensorCopies
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.writes import untraced
from lightning_llmft.text import listed

# Surrounds one trial, and gives the dict that takes its columns.
Running = Callable[[str], AbstractContextManager[dict[str, Any]]]


def step_trials(
    runner: TrialRunner, trials: Sequence[Trial], fork: Fork | None, running: Running, expected: str | None = None
) -> None:
    """All of ``trials`` have one precision and phase, at which the clean run had the digest ``expected``."""
    check = _ForkCheck(trials[0].phase, expected)

    @contextmanager
    def checked(unit: str) -> Iterator[dict[str, Any]]:
        with running(unit) as columns:
            columns["forked_exactly"] = check.is_exact
            yield columns

    track = runner.plan.protection.get("track", ())
    callbacks = watched_by(lambda session, trainer: _Striker(session, trainer, trials, track, checked))
    runner.fit(runner.module(), trials[0].precision, [*callbacks, check], fork)


class _ForkCheck(Callback):
    def __init__(self, phase: int, expected: str | None) -> None:
        self._phase, self._expected = phase, expected
        self.is_exact = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._expected and trainer.global_step == self._phase:
            self.is_exact, self._expected = digest(trainer) == self._expected, None


class _Striker(KnownHealthy):
    """Where DualRecovery would replay a step to clear it, this replays it once for each fault."""

    def __init__(
        self, session: Session, trainer: Trainer, trials: Sequence[Trial], track: Sequence[str], running: Running
    ) -> None:
        super().__init__(session)
        self._trainer, self._running = trainer, running
        self._waiting: dict[int, list[Trial]] = defaultdict(list)
        for trial in trials:
            self._waiting[trial.step].append(trial)
        self._executor, self._log, _, self._attributes = session.executor(track)
        self._reexecuting = session.basis[0].reexecuting

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None:
        if self._loop.step not in self._waiting:
            return
        if opens_window := self._log.current is None:
            self._attributes.note_snapshot()
        self._log.begin_micro_batch(batch, context, label, adds_to_gradients)
        if opens_window and self._log.current:
            # Only this step's verdict will tell which buffers it updates.
            buffers = [name for name, slot in self._loop.state.slots().items() if slot.kind == "buffer"]
            names = {*buffers, *self._verifier.self_updating}
            self._log.current.own_values = TensorCopies(self._loop.state, names, on_host=False)

    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        super().end_micro_batch(ends_step=ends_step, repeatable=repeatable)
        if self._log.current:
            self._log.end_micro_batch(ends_step)
            self._log.past.clear()
        self._trainer.should_stop |= ends_step and not self._waiting

    def judge(self, attempt: Attempt) -> StepStats | None:
        if (step := self._log.current) is None:
            return super().judge(attempt)
        self._attributes.learn()
        self._adopt(attempt.changed)  # no fault has struck yet
        assert step.own_values is not None
        step.own_values.names = [name for name in step.own_values.names if name in self._verifier.self_updating]
        clean = {name: _dense(gradient).clone() for name, gradient in self._loop.state.gradients().items()}
        norm = _norm(list(clean.values()))
        with self._reexecuting():
            for trial in self._waiting.pop(step.number):
                with self._running(trial.id) as columns:
                    columns.update(self._strike(trial, clean, norm))
            self._executor.unverified_window()
        if (again := self._monitor.observe()).changed:
            raise ConfigurationError(f"Step trials need steps that repeat, and these changed {listed(again.changed)}.")
        return super().judge(again)

    def _strike(self, trial: Trial, clean: dict[str, Tensor], clean_norm: float) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        fault = trial.fault()
        stored = parameters_for(fault, module).values() if trial.site == "weight" else ()
        saved = [(weight, weight.detach().clone()) for weight in stored]
        injector = FaultInjector([fault], seed=trial.seed)
        with injector._installed(trainer, None):
            injector.on_train_batch_start(trainer, module, None, 0)
            stats = self._executor.unverified_window()
        for weight, values in saved:
            untraced(weight).copy_(values)
        features, alarm = self._monitor.assess(trial.step, stats)
        harm = _distance(self._loop.state.gradients(), clean) / clean_norm if 0 < clean_norm < math.inf else None
        return flip_columns(injector.flips) | {
            "outcome": "unmeasured" if harm is None else "harmless" if harm < HARMFUL else "harmful",
            "harm": harm,
            **pass_columns(stats, features, alarm),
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
