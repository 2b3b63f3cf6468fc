"""Under `llmft check`, a Trainer saves and reports nothing, and spends little time on evaluation."""

from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger

from lightning_llmft import run_notes
from lightning_llmft.integrations.lightning.host import own_module
from lightning_llmft.integrations.lightning.private import set_root_folder


class _ScratchLogger(DummyLogger):
    """Code that asks for the logger's folder or experiment still gets one."""

    @property
    def save_dir(self) -> str:
        return str(run_notes.scratch())

    log_dir = root_dir = save_dir


def silence_lightning(trainer: Any) -> None:
    callbacks, scratch = own_module(trainer, "callbacks"), run_notes.scratch()
    set_root_folder(trainer, scratch)
    trainer.loggers = [_ScratchLogger()] if trainer.loggers else []
    trainer.profiler = own_module(trainer, "profilers").PassThroughProfiler()
    # Others may ask a ModelCheckpoint for its folder.
    checkpoints = [one for one in trainer.callbacks if isinstance(one, callbacks.ModelCheckpoint)]
    for checkpoint in checkpoints:
        checkpoint.dirpath, checkpoint.save_top_k, checkpoint.save_last = str(scratch), 0, False
        checkpoint.save_on_exception = False
    dropped = callbacks.Checkpoint, callbacks.EarlyStopping
    trainer.callbacks = [one for one in trainer.callbacks if one in checkpoints or not isinstance(one, dropped)]
    trainer.save_checkpoint = _ScratchSaver(trainer)
    # Not none, since a scheduler may need their metric.
    trainer.num_sanity_val_steps, trainer.limit_val_batches = 0, 1 if trainer.limit_val_batches else 0


class _ScratchSaver:
    """No closure, since `ddp_spawn` pickles the Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __call__(self, filepath: object, *args: Any, **kwargs: Any) -> None:
        type(self._trainer).save_checkpoint(self._trainer, run_notes.scratch() / "saved.ckpt", *args, **kwargs)


def silence_transformers(trainer: Any) -> None:
    """Again, since a subclass of the arguments may have set them after their base class did."""
    arguments, handler = trainer.args, trainer.callback_handler
    arguments.output_dir, arguments.resume_from_checkpoint = str(run_notes.scratch()), None
    arguments.save_strategy = arguments.eval_strategy = "no"
    arguments.eval_on_start = arguments.load_best_model_at_end = arguments.push_to_hub = False
    # Early stopping insists on evaluation.
    homes = ("transformers.integrations.", "transformers.trainer_callback.EarlyStopping")
    handler.callbacks = [
        one for one in handler.callbacks if not f"{type(one).__module__}.{type(one).__name__}".startswith(homes)
    ]
