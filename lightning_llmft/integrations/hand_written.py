"""A loop that the user wrote, with Accelerate or Fabric."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.integrations.closures import Bindings
from lightning_llmft.integrations.runtimes import Runtime
from lightning_llmft.integrations.stepped import SteppedLoop
from lightning_llmft.integrations.support import common_problems, refusal
from lightning_llmft.io.phases import switch_to
from lightning_llmft.measure.gradients import GradientWatch
from lightning_llmft.pytorch.bits import real_values
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.registers import Register

# Until the self-test is over, checksums also find writes to gradients that Python cannot see.
_CLOSELY_WATCHED_STEPS = 3
_UNANNOUNCED_ACCUMULATION = (
    "a step that starts with gradients from before it: call `zero_grad` after each step, and to accumulate, run "
    "every micro-batch through `guard.backward`, with `sync=False` for all but the last"
)


class HandWrittenLoop(SteppedLoop):
    """Attributes:
    grad_norm: Of the latest step, before clipping.
    """

    _prepares_at_verdict = True

    def __init__(
        self, runtime: Runtime, step: int, max_grad_norm: float | None, before_update: Callable[[], object] | None
    ) -> None:
        super().__init__(runtime.wrapper, runtime.optimizers, runtime.collectives, runtime.folder, step, runtime.scaler)
        self._runtime = runtime
        self._max_grad_norm, self._before_update = max_grad_norm, before_update
        self._closely_until = step + _CLOSELY_WATCHED_STEPS
        self._judged: GradientWatch | None = None
        self._keeps_gradients = False
        self._compute_loss: Callable[..., Any] | None = None
        self.grad_norm: Tensor | None = None

    def backward(self, compute_loss: Callable[..., Any], args: Any, kwargs: Any, *, sync: bool) -> Any:
        def run(batch: Any) -> Any:
            output = compute_loss(*batch[0], **batch[1])
            loss = _loss_in(output)
            if self.injection and (struck := self.injection.end_forward(loss)) is not None:
                output, loss = struck if output is loss else output, struck
            if self.drop and (kept := self.drop(loss)) is not None:
                output, loss = kept if output is loss else output, kept
            self.loss = loss.detach()
            try:
                self._runtime.backward(loss)
            except RuntimeError as error:
                if self.is_reexecuting and "through the graph a second time" in str(error):
                    raise ConfigurationError(
                        "guard.backward: the function must run the whole forward pass itself, so that it can be run "
                        "again. It used a tensor that was computed with gradients outside it."
                    ) from error
                raise
            return output

        self._compute_loss, left_out_update = compute_loss, self._awaiting_update is not None
        one = self.new_pass(run, closes_window=sync)
        if self.recovers:
            one.bindings = Bindings(compute_loss)
            if one.opens_window and self._starts_with_gradients(left_out_update):
                raise refusal([_UNANNOUNCED_ACCUMULATION])
        output = self.run_live(one, (args, kwargs))
        if self.parallelism.deepspeed and one.updates and self._max_grad_norm is not None:
            self.grad_norm = self._runtime.clip(self._max_grad_norm, self.parallelism)  # its update has measured it
        return output

    def recovery_problems(self) -> list[str]:
        return common_problems(self.state, self.parallelism, rewinds_deepspeed=self._runtime.steps_deepspeed)

    def _starts_with_gradients(self, left_out_update: bool) -> bool:
        if self._zero:  # whose update clears them
            return self.step < self._closely_until and self._zero.rewinder.holds_gradients()
        gradients = self.state.gradients()
        kept_before, self._keeps_gradients = self._keeps_gradients, bool(gradients)
        if left_out_update and not self._has_reduced and not self.parallelism.ddp:
            return True  # a sharding wrapper holds them
        # Looking waits for the device, so a loop that always zeroes them in place is soon believed.
        in_doubt = left_out_update or not kept_before or self.step < self._closely_until
        return in_doubt and any(real_values(gradient).any() for gradient in gradients.values())

    def install(self, exits: ExitStack) -> None:
        super().install(exits)
        exits.callback(self._stop_watching)

    def _stop_watching(self) -> None:
        if self._judged:
            self._judged.close()
        self._judged = None

    def _count_step(self) -> None:
        super()._count_step()
        self._stop_watching()
        self._runtime.note_position()

    def _rest(self) -> None:
        super()._rest()
        switch_to("data")  # nothing tells the loop's next batch from its other work

    def _on_verdict(self, goes_ahead: bool) -> None:
        self.grad_norm = None
        if goes_ahead:
            self._prepare_update()
            if self.recovers:
                self._judged = GradientWatch(self.state, thorough=self.step < self._closely_until)

    def _prepare_update(self) -> None:
        norm = None if self._max_grad_norm is None else self._runtime.clip(self._max_grad_norm, self.parallelism)
        if not self.is_reexecuting:
            self.grad_norm = norm
        if self._before_update:
            self._before_update()

    def _before_live_update(self) -> None:
        watch, self._judged = self._judged, None
        if watch and (watch.has_changed() or watch.was_written()):
            problem = "code that changes gradients between `guard.backward` and `optimizer.step`"
            advice = (
                "clip with Guard(max_grad_norm=...), pass the rest as `before_update`, and accumulate with `sync=False`"
            )
            raise refusal([f"{problem}: {advice}"])

    def _schedulers(self) -> list[Any]:
        return self._runtime.schedulers()

    def registers(self) -> list[Register]:
        return super().registers() + self._runtime.registers()

    def user_functions(self) -> list[Callable[..., Any]]:
        return [function for function in (self._compute_loss, self._before_update) if function]

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        self._runtime.log(dict(metrics), self.step)

    def save_checkpoint(self) -> Any:
        return self._runtime.save_as_it_stands(self.folder / f"llmft-last-good-step={self.step}.ckpt")


def backward_unguarded(
    runtime: Runtime,
    compute_loss: Callable[..., Any],
    args: Any,
    kwargs: Any,
    max_grad_norm: float | None,
    before_update: Callable[[], object] | None,
    *,
    sync: bool,
) -> Any:
    """What the loop would do without a Guard, on one rank."""
    output = compute_loss(*args, **kwargs)
    runtime.backward(_loss_in(output))
    if sync and max_grad_norm is not None:
        runtime.clip(max_grad_norm, Parallelism(runtime.wrapper, runtime.wrapper, 1))
    if sync and before_update:
        before_update()
    return output


def _loss_in(output: Any) -> Tensor:
    loss = output
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, tuple | list) and output:
        loss = output[0]
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        found = "a tensor without a gradient" if isinstance(loss, Tensor) else type(output).__name__
        raise ConfigurationError(
            "guard.backward: the function must run the forward pass and return the loss, a tuple that starts with "
            f'it, or a mapping with "loss". It returned {found}.'
        )
    return loss
