"""Runs that go on for the horizon: clean ones for reference, and faulty ones to judge."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_llmft import DualRecovery, FaultInjector
from lightning_llmft.campaign.digest import digest
from lightning_llmft.campaign.outcomes import Band, Course
from lightning_llmft.campaign.protection import protection
from lightning_llmft.campaign.trial_runner import Fork, TrialRunner
from lightning_llmft.campaign.trials import Trial, flip_columns
from lightning_llmft.errors import ConfigurationError, UnrecoverableFault


class FailedBeforeFault(Exception):
    """Its cause is no result of the trial, and so stops the campaign."""


class _Follower(Callback):
    """Records a run's course from ``start`` on, and ends it.

    Args:
        twin: Stop once the state is this run's. Not for a fault that may strike again.
        struck_at: The step before whose end that state means nothing.
        stop_if_non_finite: Not under protection, which may yet repair that.
    """

    def __init__(
        self, start: int, horizon: int, twin: Course | None = None, struck_at: int = 0, stop_if_non_finite: bool = False
    ) -> None:
        self._start, self._horizon, self._struck_at = start, horizon, struck_at
        self._twin, self._stop_if_non_finite = twin, stop_if_non_finite
        self._window: list[Tensor] = []
        self._halfway: dict[str, Tensor] = {}
        self.course = Course()
        self.step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
        if self.step == self._start:
            self.course.digests["0"] = digest(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if (loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs) is not None:
            self._window.append(loss.detach())  # Lightning has divided it by the length of the window
        if trainer.global_step == self.step:
            return
        self.step, course = trainer.global_step, self.course
        window, self._window = self._window, []
        if (done := self.step - self._start) < 0:
            return
        if done:
            scale = trainer.accumulate_grad_batches / max(len(window), 1)
            course.losses.append(scale * sum(map(float, window)))
        # Digests at 0, 1, 2, 4, … cost little, and stop a healed run at most twice as late as could be.
        checks = done & (done - 1) == 0 or done == self._horizon
        if checks:
            course.digests[str(done)] = digest(trainer)
        if done and (checks or not math.isfinite(course.losses[-1])):
            course.finite = all(bool(weight.isfinite().all()) for weight in _trained(pl_module).values())
        if done == self._horizon // 2:
            self._halfway = {name: weight.to("cpu", copy=True) for name, weight in _trained(pl_module).items()}
        if done == self._horizon:
            course.movement = _movement(self._halfway, _trained(pl_module))
        healed = self.step > self._struck_at and self._twin is not None and self.matches(self._twin, done)
        trainer.should_stop |= done == self._horizon or healed or (self._stop_if_non_finite and not course.finite)

    def matches(self, twin: Course, done: int) -> bool:
        return self.course.digests.get(str(done), "") == twin.digests.get(str(done))


def _trained(module: LightningModule) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in module.named_parameters() if weight.requires_grad}


def _movement(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, float]:
    return {
        name: float(torch.linalg.vector_norm(after[name].cpu().float() - old.float()))
        for name, old in before.items()
        if name in after and after[name].shape == old.shape
    }


def reference(runner: TrialRunner, precision: str, phase: int, number: int, fork: Fork | None) -> dict[str, Any]:
    """Number 0 is the twin: what every trial of this phase would be without its fault."""
    module, feed, follower = runner.module(), runner.feed(fork), _Follower(phase, runner.plan.horizon)
    if number:
        feed.change_seed(number, when=lambda: follower.step >= phase)
    runner.fit(module, precision, [follower], fork, feed)
    course = follower.course
    course.held_out = runner.held_out(module, precision)
    if len(course.losses) < runner.plan.horizon:
        raise ConfigurationError(f"The recipe stopped its own fit at step {follower.step}, within the horizon.")
    if not (course.finite and all(map(math.isfinite, [*course.losses, course.held_out]))):
        raise ConfigurationError(
            f"In {precision}, a run without any fault turns non-finite between steps {phase} and {follower.step}, "
            "so no fault could be judged. Check the learning rate and the data."
        )
    return asdict(course)


def full_trial(runner: TrialRunner, trial: Trial, fork: Fork | None, band: Band, *, protected: bool) -> dict[str, Any]:
    module, twin = runner.module(), band.twin
    follower = _Follower(
        trial.phase, runner.plan.horizon, twin if trial.strikes_once else None, trial.step, not protected
    )
    injector = FaultInjector([trial.fault()], seed=trial.seed)
    guards = protection(runner.plan.protection, follower) if protected else []
    course, outcome, identical = follower.course, None, False
    try:
        runner.fit(module, trial.precision, [injector, *guards, follower], fork)
    except UnrecoverableFault:
        outcome = "stopped"
    except Exception as error:
        if follower.step < trial.step:  # such as a lack of memory, which the next attempt may not meet
            raise FailedBeforeFault from error
        raise
    else:
        if identical := bool(course.losses) and follower.matches(twin, len(course.losses)):
            outcome, course.held_out = "masked", twin.held_out
        elif course.finite:
            if len(course.losses) < runner.plan.horizon:
                raise RuntimeError(f"the recipe stopped its own fit at step {follower.step}")
            course.held_out = runner.held_out(module, trial.precision)
    columns = {
        "outcome": outcome or band.judge(course),
        "identical": identical,
        "held_out": course.held_out,
        "stalled": band.stalled(course),
        "forked_exactly": follower.matches(twin, 0),
        "losses": [float(f"{loss:.6g}") for loss in course.losses],
    }
    if not protected:
        return flip_columns(injector.flips) | {"clean_held_out": twin.held_out} | columns
    incidents = [incident for guard in guards if isinstance(guard, DualRecovery) for incident in guard.incidents]
    return columns | {"verdicts": [incident.verdict.value for incident in incidents]}
