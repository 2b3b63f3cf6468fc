"""Trainers that generate and score their own samples, such as TRL's GRPO and RLOO.

They do so within `training_step`. Here it happens just before, as if a loader had done it, so that the step log
retains the finished batch. No replay then generates again, or calls a reward function that may be a paid judge.
"""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.integrations.patching import wrap

if TYPE_CHECKING:
    from lightning_llmft.integrations.huggingface import HuggingFaceLoop

_GENERATE = "_generate_and_score_completions"
# Data and the means of making it, which no step that runs again reads.
ROLLOUT_ATTRIBUTES = ("_buffered_inputs", "_logs", "_prepare_inputs", _GENERATE)


class Rollouts:
    """Attributes:
    samples: What the step that is about to run gets from ``_prepare_inputs``.
    """

    def __init__(self, trainer: Any, loop: "HuggingFaceLoop") -> None:
        self._trainer, self._loop = trainer, loop
        self.samples: Any = None

    @staticmethod
    def are_drawn_by(trainer: object) -> bool:
        return hasattr(trainer, "_buffered_inputs")

    def install(self, exits: ExitStack) -> None:
        def prepare(original: Callable[..., Any], batch: Any) -> Any:
            samples, self.samples = self.samples, None
            return original(batch) if samples is None else samples

        exits.callback(wrap(self._trainer, "_prepare_inputs", prepare))
        if hasattr(self._trainer, _GENERATE):
            exits.callback(wrap(self._trainer, _GENERATE, self._from_verified_weights))

    def draw(self, model: nn.Module, prompts: Any) -> Any:
        trainer, started = self._trainer, time.perf_counter()
        self.samples = None
        model.train()  # as the step would have, by which the trainer tells training from evaluation
        batch = trainer._prepare_inputs(prompts)
        if hasattr(trainer, "_current_train_step_time"):
            trainer._current_train_step_time += time.perf_counter() - started
        return batch

    def _from_verified_weights(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Samples are drawn once, so the weights are repaired first. Two scans cost little beside generation."""
        loop = self._loop
        loop.verify(only_reads=True)
        excursions, samples = loop.excursions, generate(*args, **kwargs)
        loop.verify()
        if loop.excursions > excursions and loop.collectives.rank == 0:
            message = (
                f"step {loop.step}: the state was damaged while samples were generated. It is repaired, but the "
                "samples are kept, so they may differ from those of a run without the fault."
            )
            warnings.warn(message, LLMFTWarning, stacklevel=2)
        return samples


def reward_problems(trainer: object) -> list[str]:
    if Rollouts.are_drawn_by(trainer) or not any(getattr(trainer, name, None) for name in ("reward_funcs", "judge")):
        return []
    return [
        f"{type(trainer).__name__}, which would call its reward function or judge again in each replay: use "
        "GRPOTrainer or RLOOTrainer"
    ]
