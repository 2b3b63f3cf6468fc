"""The callbacks in transformers' Trainer."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning_llmft.callbacks.runner import CallbackRunner
from lightning_llmft.errors import ConfigurationError, LLMFTWarning
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.runtimes import accelerate_collectives
from lightning_llmft.integrations.versions import require_names
from lightning_llmft.io.phases import within

_PRIVATE_NAMES = (
    "_clip_grad_norm",
    "_evaluate",
    "_get_grad_norm",
    "_get_output_dir",
    "_save_checkpoint",
    "get_batch_samples",
)


def attach(trainer: Any, callbacks: Sequence[Any]) -> None:
    """Runs every later ``trainer.train()`` under the callbacks. It takes ``transformers.Trainer`` and its subclasses.

    Checkpoints carry the callbacks' state and checksums, and ``resume_from_checkpoint=True`` takes the newest good one.
    """
    if not any(kind.__module__ == "transformers.trainer" for kind in type(trainer).__mro__):
        raise ConfigurationError(
            f"attach: `trainer` must be a transformers.Trainer, got {type(trainer).__name__}. A Lightning Trainer "
            "takes the callbacks itself, and a hand-written loop takes them through Guard."
        )
    if vars(trainer).get("_has_llmft"):
        raise ConfigurationError("attach: this Trainer has its callbacks already. Pass them all in one call.")
    wrap(trainer, "train", protected_train(trainer, callbacks))
    trainer._has_llmft = True


def protected_train(trainer: Any, callbacks: Sequence[Any]) -> Callable[..., Any]:
    """Returns what takes the place of ``trainer.train``. Its first argument is the original."""
    require_names("transformers", trainer, _PRIVATE_NAMES)
    from lightning_llmft.integrations.huggingface import HuggingFaceLoop
    from lightning_llmft.integrations.huggingface_checkpoints import checkpoint_to_resume, keep_checkpoints

    collectives = accelerate_collectives(trainer.accelerator)
    runner: CallbackRunner[HuggingFaceLoop] = CallbackRunner(
        "attach", callbacks, trainer.callback_handler.callbacks, collectives
    )

    def verify_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner.verify()
        return original(*args, **kwargs)

    def finish_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if trainer.state.global_step > runner.step and not runner.has_started:
            message = f"{type(trainer).__name__} has trained without `training_step`, so nothing was protected."
            warnings.warn(message, LLMFTWarning, stacklevel=2)
        runner.finish()
        return original(*args, **kwargs)

    def train(original: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        def training_step(step: Callable[..., Any], model: Any, *batch: Any, **options: Any) -> Any:
            with runner.running(lambda: HuggingFaceLoop(trainer, model, runner.observers, save)) as loop:
                return loop.training_step(step, model, *batch, **options)

        runner.reset()
        with ExitStack() as exits:
            runner.start_profile()
            exits.callback(runner.end_profile)
            checkpoint = checkpoint_to_resume(trainer, resume_from_checkpoint, runner, collectives)
            exits.callback(wrap(trainer, "get_batch_samples", within("data")))
            exits.callback(wrap(trainer, "_evaluate", within("validation")))
            save = keep_checkpoints(trainer, runner, collectives, exits)
            exits.callback(wrap(trainer, "training_step", training_step))
            exits.callback(wrap(trainer, "_evaluate", verify_first))
            exits.callback(wrap(trainer.callback_handler, "on_epoch_end", verify_first))
            exits.callback(wrap(trainer.callback_handler, "on_train_end", finish_first))
            exits.callback(runner.stop)
            try:
                return original(checkpoint, *args, **kwargs)
            except BaseException as error:
                if runner.loop:
                    runner.fail(error)
                raise

    return train
