"""The callbacks in a hand-written Accelerate or Fabric loop."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.runner import CallbackRunner
from lightning_llmft.errors import ConfigurationError, LLMFTWarning
from lightning_llmft.integrations.hand_written import HandWrittenLoop, backward_unguarded
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.runtimes import runtime_for
from lightning_llmft.io.phases import switch_to

T = TypeVar("T")


class Guard:
    """Runs the forward and backward passes of a loop under the callbacks. The loop keeps its update.

    Make it after ``prepare`` or ``setup``, and before loading a checkpoint. Until it is closed, the framework's own
    ``save_state`` and ``load_state``, or ``save`` and ``load``, verify what they handle and carry the callbacks' state.

    Args:
        accelerator: An ``accelerate.Accelerator`` or a ``lightning.Fabric``.
        model: As it came back from ``prepare`` or ``setup``.
        optimizer: Likewise; one, or a list.
        callbacks: Any of this package's. Each brings the defaults of those that it needs.
        max_grad_norm: Clip the gradients to this norm, once their verdict is reached.
        before_update: Called after that, and again in a rollback. Whatever else changes gradients belongs here.
        scheduler: One or a list, for the checkpoint of a stop. Accelerate knows those that it prepared.
        dirpath: For the event log, the strike log and that checkpoint. By default Accelerate's ``project_dir`` or
            the ``log_dir`` of Fabric's logger, else the working folder.
    """

    def __init__(
        self,
        accelerator: Any,
        model: nn.Module,
        optimizer: Any,
        callbacks: Sequence[Any] = (),
        *,
        max_grad_norm: float | None = None,
        before_update: Callable[[], object] | None = None,
        scheduler: Any = None,
        dirpath: str | Path | None = None,
    ) -> None:
        optimizers, schedulers = _as_list(optimizer), _as_list(scheduler)
        with Problems("Guard") as problems:
            problems.require(isinstance(model, nn.Module), f"`model` must be a module, got {type(model).__name__}")
            problems.require(
                optimizers and all(hasattr(one, "param_groups") for one in optimizers),
                f"`optimizer` must be an optimizer or a list of them, got {type(optimizer).__name__}",
            )
            problems.require(
                all(hasattr(one, "state_dict") for one in schedulers),
                f"`scheduler` must be a scheduler or a list of them, got {type(scheduler).__name__}",
            )
            problems.positive("max_grad_norm", max_grad_norm, optional=True)
            problems.require(
                before_update is None or callable(before_update),
                f"`before_update` must be a function, got {before_update!r}",
            )
            problems.path("dirpath", dirpath)
        self._runtime = runtime = runtime_for(accelerator, model, optimizers, schedulers, dirpath)
        self._runner: CallbackRunner[HandWrittenLoop] = CallbackRunner("Guard", callbacks, (), runtime.collectives)
        self._update_options = max_grad_norm, before_update
        exits = ExitStack()
        runtime.install(self._runner, exits)
        for one in runtime.optimizers[:1]:
            exits.callback(wrap(one, "step", _warn_if_bypassed(self._runner)))
        exits.callback(self._runner.leave)
        self._runner.start_profile()
        switch_to("data")
        # A loop that never closes its guard still gets its summary, and leaves no snapshots on disk.
        self._release = weakref.finalize(self, exits.close)

    @property
    def step(self) -> int:
        """Optimizer steps completed, counting those before a checkpoint that was loaded."""
        return self._runner.step

    @property
    def grad_norm(self) -> Tensor | None:
        """The latest step's, before clipping. ``None`` without ``max_grad_norm``, and for a skipped step."""
        return self._runner.loop.grad_norm if self._runner.loop else None

    def backward(self, compute_loss: Callable[..., T], /, *args: Any, sync: bool | None = None, **kwargs: Any) -> T:
        """Calls ``compute_loss(*args, **kwargs)`` and the framework's ``backward``, and returns what the former did.

        It may call both again, now or later, with copies of the arguments. So pass the batch as an argument.

        Args:
            compute_loss: Returns the loss, a tuple that starts with it, or a mapping with ``"loss"``.
            sync: Whether an update follows. By default ``accelerator.sync_gradients``, and true under Fabric.
        """
        if not self._release.alive:
            raise ConfigurationError("guard.backward: this Guard is closed. Make a new one.")
        if not callable(compute_loss):
            raise ConfigurationError(
                "guard.backward takes a function and its batch, so that it can run the forward pass again, as in "
                f"guard.backward(compute_loss, batch). Got {type(compute_loss).__name__}."
            )
        sync = self._runtime.syncs() if sync is None else bool(sync)
        if self._runner.has_failed and self._runtime.collectives.is_alone and self._runtime.holds_gradients():
            return self._backward_unguarded(compute_loss, args, kwargs, sync)
        with self._runner.running(lambda: HandWrittenLoop(self._runtime, self.step, *self._update_options)) as loop:
            return loop.backward(compute_loss, args, kwargs, sync=sync)

    def _backward_unguarded(self, compute_loss: Callable[..., T], args: Any, kwargs: Any, sync: bool) -> T:
        """Nothing can make the gradients again that an error has left behind."""
        message = f"Step {self.step} goes on with gradients from before an error, so it runs without the callbacks."
        warnings.warn(message, LLMFTWarning, stacklevel=3)
        output = backward_unguarded(self._runtime, compute_loss, args, kwargs, *self._update_options, sync=sync)
        if sync:
            self._runner.count_unguarded_step()
        return output

    def verify(self) -> None:
        """Checks and repairs the state, before your own code evaluates or exports it. Call it on every rank."""
        self._runner.verify()

    def close(self) -> None:
        """Verifies the state, prints the summary and takes off every hook. Call it on every rank."""
        try:
            self._runner.finish()
        finally:
            self._release()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is not None:
                self._runner.fail(error)  # without the other ranks, which may never come
        finally:
            self.close()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint that you write yourself: ``step`` and the callbacks' state, as plain values and tensors."""
        return self._runner.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._runner.load_state(state_dict)


def _warn_if_bypassed(runner: CallbackRunner[HandWrittenLoop]) -> Callable[..., Any]:
    # The first may be the idle one with which PyTorch loads a sharded optimizer.
    unguarded = itertools.count(1)

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not runner.has_started and next(unguarded) == 2:
            message = "The optimizer steps, but nothing is protected: run the passes through `guard.backward`."
            warnings.warn(message, LLMFTWarning, stacklevel=3)
        return original(*args, **kwargs)

    return step


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
