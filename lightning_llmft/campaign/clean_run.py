"""The one run from which all trials of a precision fork."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft.campaign.folder import RESULTS_VERSION, clean_steps_name, encode
from lightning_llmft.campaign.full_trials import digest
from lightning_llmft.campaign.healthy import KnownHealthy, watched_by
from lightning_llmft.campaign.plan import STEP_SPREAD
from lightning_llmft.campaign.recipe import Feed
from lightning_llmft.campaign.trial_runner import TrialRunner
from lightning_llmft.files.documents import replace_file

# A fork lies two or three steps before its phase. In its first step a fault would meet DualRecovery's self-test,
# which a fault in a real run hardly ever does.
_LEADS = (3, 2)


class _Forks(Callback):
    def __init__(self, phases: list[int], last_step: int, feed: Feed, folder: Path, precision: str) -> None:
        self._phases, self._last_step = phases, last_step
        self._feed, self._folder, self._precision = feed, folder, precision
        self._step = 0
        self.forks: dict[int, dict[str, Any]] = {}
        self.digests: dict[int, str] = {}
        self.loadable = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step = step = trainer.global_step
        for phase in self._phases:
            # Lightning skips an epoch's closing hooks when it resumes after the last batch.
            if phase - step in _LEADS and phase not in self.forks and not trainer.is_last_batch and self.loadable:
                self._save(trainer, phase)
        if step in self._phases:
            self.digests[step] = digest(trainer)
        trainer.should_stop |= step >= self._last_step

    def _save(self, trainer: Trainer, phase: int) -> None:
        path = self._folder / f"fork-{self._precision}-{phase}.ckpt"
        partial = path.with_suffix(f".{os.getpid()}.partial")
        trainer.save_checkpoint(partial, weights_only=False)
        try:
            torch.load(partial, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            partial.unlink()
            self.loadable = False
        else:
            partial.replace(path)
            self.forks[phase] = {"file": path.name, "position": self._feed.position}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # They may be any object, and each trial builds its module from the plan anyway.
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            checkpoint.pop(key, None)


def clean_run(runner: TrialRunner, precision: str, phases: list[int], folder: Path) -> dict[str, Any]:
    """The detector runs too, so that each fork has the history that a real run would have."""
    feed = runner.feed()
    steps: list[dict[str, Any]] = []
    forks = _Forks(phases, max(phases) + (STEP_SPREAD if runner.plan.step_trials else 0), feed, folder, precision)
    callbacks = watched_by(lambda session, _: KnownHealthy(session, steps.append))
    runner.fit(runner.module(), precision, [*callbacks, forks], feed=feed)
    replace_file(folder / clean_steps_name(precision), encode({"version": RESULTS_VERSION, "steps": steps}))
    return {"forks": forks.forks, "digests": forks.digests, "loadable": forks.loadable}
