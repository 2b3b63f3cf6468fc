"""The injector inside Lightning's fit loop."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_llmft.faults.injection import Injection
from lightning_llmft.integrations.patching import wrap


def follow_passes(trainer: Trainer, injection: Injection) -> Callable[[], None]:
    """Tells ``injection`` of every training pass, whoever starts it. Returns the undo function."""
    is_automatic = trainer.lightning_module.automatic_optimization

    def training_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        injection.begin_pass()
        try:
            output = original(*args, **kwargs)
        finally:
            if not is_automatic:
                injection.end_pass()
        if not isinstance(output, Mapping):
            return injection.end_forward(output)
        loss = injection.end_forward(output.get("loss"))
        return output if loss is output.get("loss") else {**output, "loss": loss}

    def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        injection.end_pass()
        return loss

    undo = ExitStack()
    undo.callback(wrap(trainer.strategy, "training_step", training_step))
    if is_automatic:
        undo.callback(wrap(trainer.strategy, "backward", backward))
    return undo.close
