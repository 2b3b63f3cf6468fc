"""What takes the place of Lightning's `Trainer.fit` and transformers' `Trainer.train` under `llmft run` and `check`."""

import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_llmft import run_notes
from lightning_llmft.callbacks.attach import protected_train
from lightning_llmft.callbacks.dual_recovery import DualRecovery
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.inspection import Inspection
from lightning_llmft.errors import LLMFTError, UnsupportedSetup
from lightning_llmft.integrations.lightning.host import own_module
from lightning_llmft.text import say
from lightning_llmft.unedited.options import OPTIONS_VARIABLE, callbacks_for
from lightning_llmft.unedited.silencing import silence_lightning, silence_transformers

_LEFT_ALONE = "the script's Trainer has its own llmft callbacks, so `llmft run` adds none, and its options are unused."
_equipped: weakref.WeakSet[Any] = weakref.WeakSet()


def fit(trainer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _noting_errors():
        if trainer not in _equipped:
            _equipped.add(trainer)
            _equip(trainer)
            if inspection := Inspection.if_asked():
                trainer.callbacks = [inspection, *inspection.callbacks(trainer.callbacks)]
                silence_lightning(trainer)
        if run_notes.check_plan():  # from the start, whatever the job would resume
            args, kwargs = args[:4], kwargs | {"ckpt_path": None}
        return original(*args, **kwargs)


def _equip(trainer: Any) -> None:
    own = trainer.callbacks
    if any(isinstance(callback, FaultDetector | DualRecovery) for callback in own):
        if trainer.is_global_zero:
            say(_LEFT_ALONE)
        return
    added = [new for new in _requested() if not any(isinstance(callback, type(new)) for callback in own)]
    # Checkpoints come last, as the Trainer itself would have ordered them.
    checkpoint = own_module(trainer, "callbacks").Checkpoint
    trainer.callbacks = sorted([*own, *added], key=lambda callback: isinstance(callback, checkpoint))


def train(trainer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _noting_errors():
        if run_notes.check_plan():
            silence_transformers(trainer)
            args, kwargs = (), kwargs | {"resume_from_checkpoint": None}
        if not vars(trainer).get("_has_llmft"):
            return protected_train(trainer, _requested())(original, *args, **kwargs)
        run_notes.leave("unprotected", _LEFT_ALONE)  # which is read only if those protect nothing
        if trainer.is_world_process_zero():
            say(_LEFT_ALONE)
        return original(*args, **kwargs)


def _requested() -> list[Any]:
    return callbacks_for(json.loads(os.environ.get(OPTIONS_VARIABLE, "{}")))


@contextmanager
def _noting_errors() -> Iterator[None]:
    """A launcher buries a rank's error."""
    run_notes.leave("unprotected", "the Trainer has taken no step.")
    try:
        yield
    except LLMFTError as error:
        reason = str(error)
        if isinstance(error, UnsupportedSetup) and "FaultDetector alone" in reason:
            reason += " For that, use `llmft run --no-recovery`."
        is_hardware = getattr(error, "exit_code", None) == os.EX_TEMPFAIL  # such as a product that stays wrong
        run_notes.leave("bad_device" if is_hardware else "unprotected", reason)
        raise
