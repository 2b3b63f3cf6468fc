"""The injector inside Lightning's fit loop."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_llmft.faults.injection import Injection
from lightning_llmft.integrations.patching import wrap


def follow_passes(trainer: Trainer, injection: Injection) -> Callable[[], None]:
    """Tells ``injection`` of every training forward pass, whoever starts it. Returns the undo function."""

    def training_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        injection.begin_pass()
        output = original(*args, **kwargs)
        if not isinstance(output, Mapping):
            return injection.end_forward(output)
        loss = injection.end_forward(output.get("loss"))
        return output if loss is output.get("loss") else {**output, "loss": loss}

    return wrap(trainer.strategy, "training_step", training_step)
