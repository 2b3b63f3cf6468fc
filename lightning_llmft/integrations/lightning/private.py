"""The private names of Lightning's that this adapter uses, and what differs between its releases."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.versions import require_names

_EPOCH_LOOP = "fit_loop.epoch_loop."
# By the path from the Trainer to their owner. The loops count as private, whatever their names.
PRIVATE_NAMES = {
    "": ("_signal_connector", "_teardown"),
    "_accelerator_connector.": ("cluster_environment",),
    "_checkpoint_connector.": ("_restore_modules_and_callbacks", "resume_start"),
    "_logger_connector.": (
        "_callback_metrics",
        "_current_fx",
        "_first_loop_iter",
        "_logged_metrics",
        "_progress_bar_metrics",
    ),
    "lightning_module.": ("_current_fx_name", "_param_requires_grad_state"),
    "strategy.": ("_checkpoint_io", "_lightning_optimizers"),
    "fit_loop.": (
        "_combined_loader",
        "_should_accumulate",
        "advance",
        "epoch_progress",
        "max_batches",
        "on_advance_end",
        "on_advance_start",
        "setup_data",
        "state_dict",
    ),
    _EPOCH_LOOP: (
        "_batches_that_stepped",
        "_on_after_fetch",
        "_on_before_fetch",
        "advance",
        "batch_progress",
        "on_run_start",
        "scheduler_progress",
    ),
    _EPOCH_LOOP + "_results.": ("batch", "batch_size", "dataloader_idx"),
    _EPOCH_LOOP + "val_loop.": ("_combined_loader", "run"),
    _EPOCH_LOOP + "automatic_optimization.": (
        "_make_closure",
        "optim_progress.optimizer.step.increment_completed",
        "run",
    ),
    _EPOCH_LOOP + "manual_optimization.": ("optim_step_progress", "run"),
}
_FORCE_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def require_private_names(trainer: Trainer) -> None:
    names = (path + name for path, some in PRIVATE_NAMES.items() for name in some)
    require_names(_package_of(trainer), trainer, names)


def require_closure_names(trainer: Trainer, closure: object) -> None:
    """A closure exists only once a batch runs."""
    require_names(_package_of(trainer), closure, ("closure", "_step_fn"))


def set_root_folder(trainer: Any, folder: Path) -> None:
    require_names(_package_of(trainer), trainer, ("_default_root_dir",))
    trainer._default_root_dir = str(folder)


def _package_of(trainer: Trainer) -> str:
    return "lightning" if isinstance(trainer, Trainer) else "pytorch-lightning"


def fit_without_unpickling(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """``trainer.fit(..., weights_only=True)``. Lightning 2.5 lacks that argument, and would run a checkpoint's code."""
    if "weights_only" in inspect.signature(Trainer.fit).parameters:
        kwargs["weights_only"] = True
        return trainer.fit(*args, **kwargs)

    def read(original: Callable[..., None], *args: Any) -> None:
        before = os.environ.get(_FORCE_WEIGHTS_ONLY)
        os.environ[_FORCE_WEIGHTS_ONLY] = "1"
        try:
            original(*args)
        finally:
            os.environ.pop(_FORCE_WEIGHTS_ONLY) if before is None else os.environ.update({_FORCE_WEIGHTS_ONLY: before})

    with ExitStack() as exits:
        exits.callback(wrap(trainer._checkpoint_connector, "resume_start", read))
        return trainer.fit(*args, **kwargs)
