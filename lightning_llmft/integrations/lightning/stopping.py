"""Ends a fit on SIGTERM or Ctrl-C at the end of a step, with a checkpoint that has been read back."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft.integrations.lightning.host import collectives_of, on_teardown
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.recovery.checkpoints import seal_checkpoint, verify_checkpoint


class Stopped(SystemExit):
    """``checkpoint`` is ``None`` if no step has run, or the state was not fit to be saved."""

    def __init__(self, number: int, checkpoint: Path | None) -> None:
        super().__init__(128 + number)
        self.number, self.checkpoint = signal.Signals(number), checkpoint


class SaveOnSignal(Callback):
    """One rank's signal stops them all. Lightning's own answer saves nothing, and broadcasts from within the handler.

    The handlers stay until ``close``, so that a signal does not cut short what follows the last step either.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = 0
        self._replaced: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._pid, self._speaks = os.getpid(), trainer.local_rank == 0
        for number in (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not signal.SIG_IGN:  # as a shell's background job has SIGINT
                self._replaced[number] = signal.signal(number, self._note)
        collectives, epoch_loop = collectives_of(trainer), trainer.fit_loop.epoch_loop
        first_step: int | None = None

        def advance(original: Callable[..., None], *args: Any) -> None:
            nonlocal first_step
            first_step = trainer.global_step if first_step is None else first_step
            if epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0:
                # In place of Lightning's broadcast before each batch, which carries rank 0's signal alone.
                number = self._number if collectives.is_alone else collectives.maxima([[self._number]])[0][0]
                if number:
                    raise Stopped(number, self._save(trainer) if trainer.global_step > first_step else None)
            original(*args)

        on_teardown(trainer, (exits := ExitStack()).close)
        exits.callback(wrap(epoch_loop, "advance", advance))
        for owner, name in (
            (epoch_loop, "_broadcast_sigterm_tensor"),
            (trainer._signal_connector, "_sigterm_notifier_fn"),
        ):
            if hasattr(owner, name):
                exits.callback(wrap(owner, name, lambda *_: None))

    def _note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a data loader's worker, which must outlast the step
            return
        if number == signal.SIGINT:
            # The system's own action needs no Python, so it also ends a rank that is stuck in a collective.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._speaks and number != self._number:
            hint = " Press Ctrl-C again to end at once." * (number == signal.SIGINT)
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, f"\nllmft: finishing this step, to save a checkpoint.{hint}\n".encode())
        self._number = number

    def _save(self, trainer: Trainer) -> Path | None:
        collectives = collectives_of(trainer)
        path = collectives.broadcast(self._folder / f"stopped-step={trainer.global_step}.ckpt")
        trainer.save_checkpoint(path, weights_only=False)
        if not collectives.broadcast(path.exists()):
            return None
        if not verify_checkpoint(path, collectives):  # without a FaultDetector, a folder has no checksums yet
            seal_checkpoint(path, trainer.global_step, collectives)
        return path

    def close(self) -> None:
        while self._replaced:
            signal.signal(*self._replaced.popitem())
