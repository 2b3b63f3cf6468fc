"""Checkpoints that a Lightning fit can restart from."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft.engine.step import Engine
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.integrations.lightning.host import collectives_of, on_teardown
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.signals import USER_SIGNALS, HeldSignals
from lightning_llmft.recovery.checkpoints import verify_checkpoint

# SLURM signals the ranks one by one, and a step may be shorter than that takes.
_SAME_SIGNAL_SECONDS = 60


def verify_on_load(trainer: Trainer, on_unverified: Callable[[object], None]) -> None:
    def load(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if "://" in str(path) or not verify_checkpoint(Path(path), collectives_of(trainer)):
            on_unverified(path)
        return original(path, *args, **kwargs)

    on_teardown(trainer, wrap(trainer.strategy, "load_checkpoint", load))


class ChosenStart(Callback):
    """Resumes a fit from what ``choose`` returns. The ranks can talk only once it has begun, and one should read."""

    def __init__(self, choose: Callable[[], Path | None]) -> None:
        self._choose = choose

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        def restore(original: Callable[..., None], _: object, *args: Any, **kwargs: Any) -> None:
            collectives = collectives_of(trainer)
            chosen = collectives.broadcast(
                collectives.together(lambda: self._choose() if collectives.rank == 0 else None)
            )
            original(chosen and str(chosen), *args, **kwargs)

        on_teardown(trainer, wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore))


class Positions:
    """Where the loops and stateful loaders stood before recent steps. By a stop, they have drawn more batches."""

    def __init__(self, trainer: Trainer, depth: int) -> None:
        self._trainer, self._depth = trainer, depth
        self._before_step: dict[int, dict[str, Any]] = {}

    def note(self) -> None:
        """Before a batch is drawn."""
        step = self._trainer.global_step
        if self._depth and step not in self._before_step:
            self._before_step[step] = self._trainer.fit_loop.state_dict()
            if len(self._before_step) > self._depth:
                del self._before_step[next(iter(self._before_step))]

    def rewound(self) -> ExitStack:
        """Within it, a checkpoint resumes with the first batch of the present step."""
        exits = ExitStack()
        if earlier := [step for step in self._before_step if step <= self._trainer.global_step]:
            exits.callback(wrap(self._trainer.fit_loop, "state_dict", lambda *_: self._before_step[earlier[-1]]))
        return exits


class Requeue:
    """Lightning answers SLURM's signal by saving at once, wherever each rank stands. This waits for a step to end."""

    def __init__(self, trainer: Trainer, engine: Engine, exits: ExitStack) -> None:
        self._engine, self._is_alone = engine, trainer.world_size == 1
        environment = trainer._accelerator_connector.cluster_environment
        self._number = getattr(environment, "requeue_signal", 0) if getattr(environment, "auto_requeue", False) else 0
        self._answered_at = -float("inf")
        self._signals = HeldSignals([*USER_SIGNALS, *filter(None, [self._number])], self._must_wait, exits)
        exits.callback(self._give_up)

    def _must_wait(self, number: int) -> bool:
        if number != self._number:
            return not self._engine.is_at_rest
        if self._is_alone or time.monotonic() - self._answered_at > _SAME_SIGNAL_SECONDS:
            self._engine.consensus.wants_pause = True
        return True

    def answer(self, *, between_steps: bool) -> None:
        consensus = self._engine.consensus
        self._signals.drop(self._number)
        self._signals.deliver()
        if between_steps and (consensus.wants_pause if self._is_alone else consensus.pause_is_agreed):
            consensus.wants_pause, self._answered_at = False, time.monotonic()
            self._signals.handlers[self._number](self._number, None)
            consensus.pause_is_agreed = False

    def _give_up(self) -> None:
        self._signals.drop(self._number)
        if self._engine.consensus.wants_pause:
            warnings.warn("The fit ended before SLURM's requeue signal was answered.", LLMFTWarning, stacklevel=2)
