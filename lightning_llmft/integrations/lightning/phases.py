"""The phases of a Lightning fit. No hook comes before a checkpoint, or before a batch is drawn."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_llmft.integrations.patching import wrap
from lightning_llmft.io import phases


def follow_fit(trainer: Any, count_step: Callable[[], None], finish: Callable[[bool], None]) -> None:
    """``finish`` learns whether the fit has ended on every rank."""
    exits = ExitStack()

    def advance(original: Callable[..., None], *args: Any) -> None:
        before = trainer.global_step
        original(*args)
        if trainer.global_step > before:
            count_step()

    def tear_down(original: Callable[[], None]) -> None:
        # Before Lightning's own, which moves the model off its device.
        try:
            if hasattr(saver := trainer.strategy._checkpoint_io, "_executor"):
                saver.teardown()  # waits for the last asynchronous checkpoint
        finally:
            exits.close()
            finish(not trainer.interrupted)
            original()

    _announce_phases(trainer, exits)
    exits.callback(wrap(trainer.fit_loop.epoch_loop, "advance", advance))
    exits.callback(wrap(trainer, "_teardown", tear_down))


def _announce_phases(trainer: Any, exits: ExitStack) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop

    def before_fetch(original: Callable[[], None]) -> None:
        phases.enter("data")
        original()

    def after_fetch(original: Callable[[], None]) -> None:
        original()
        phases.leave()

    def train(original: Callable[[], None]) -> None:
        phases.switch_to("step")
        original()

    for owner, name, around in (
        (trainer.fit_loop, "on_advance_start", train),
        (trainer.fit_loop, "setup_data", phases.within("data")),
        (epoch_loop, "on_run_start", phases.within("data")),
        (epoch_loop, "_on_before_fetch", before_fetch),
        (epoch_loop, "_on_after_fetch", after_fetch),
        (epoch_loop.val_loop, "run", phases.within("validation")),
        (trainer, "save_checkpoint", phases.within("checkpoint")),
    ):
        exits.callback(wrap(owner, name, around))
