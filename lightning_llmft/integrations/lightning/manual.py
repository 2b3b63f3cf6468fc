"""Recovery under manual optimization, where ``training_step`` runs the backward passes and the updates itself.

A step is the batches up to one in which an optimizer steps. It has the number that ``global_step`` had as it began.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_llmft.engine.stages import Interrupted
from lightning_llmft.engine.step import Engine
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.integrations.lightning.loop import LightningLoop, NoUpdate, Wrapper
from lightning_llmft.integrations.lightning.state import progress
from lightning_llmft.integrations.support import refusal, several_passes
from lightning_llmft.measure.index import TensorIndex, TrainingState
from lightning_llmft.recovery.carried import Carried, Cleared, Leftovers
from lightning_llmft.recovery.ports import AfterBackward, LossFilter
from lightning_llmft.recovery.stagewise import Stagewise

# Batches without an update. Each is retained, and none has had a verdict.
_LONGEST_WINDOW = 4096
_MOST_RETRIES = 4


class _Context(NamedTuple):
    carried: Carried
    is_first: bool
    cleared: Cleared | None


@dataclass
class _Run:
    """One call of ``training_step``. ``judge`` returns whether to go on."""

    context: _Context
    judge: Callable[[], bool]
    is_live: bool
    has_verdict: bool = False
    has_new_pass: bool = False
    is_updating: bool = False
    is_left: bool = False
    loss: Tensor | None = None

    def stay_out(self) -> None:
        """A bare ``except`` in the recipe may have swallowed the interruption."""
        if self.is_left:
            raise Interrupted


class _ToggledState(TrainingState):
    """``toggle_optimizer`` freezes weights for a part of a step. Listing the state anew each time would be slow."""

    def index(self) -> TensorIndex:
        is_toggled = self._index is not None and self.model._param_requires_grad_state
        if is_toggled and self.latest_index.holds(self.all_optimizers, self.parameter_groups()):
            return self.latest_index
        return super().index()


class ManualLoop(LightningLoop):
    def __init__(self, trainer: Trainer, observers: Sequence[object], stop_depth: int) -> None:
        super().__init__(trainer, observers, stop_depth)
        self._manual = self._trainer.fit_loop.epoch_loop.manual_optimization
        self._run_manually = self._manual.run
        self._counters = progress(self._manual.optim_step_progress)
        self._counters_left: list[Any] = []
        self._leftovers = Leftovers(self.state)
        self._carried: Carried | None = None
        self._window = 0
        self._now: _Run | None = None
        self._began_at: int | None = None
        self._policy: Stagewise

    def _training_state(self) -> TrainingState:
        trainer, wraps = self._trainer, bool(self.parallelism.fsdp2)
        return _ToggledState(trainer.lightning_module, lambda: trainer.optimizers, wrapper_swaps_parameters=wraps)

    @property
    def step(self) -> int:
        """A stop may rewind the counter within a step."""
        step = self._trainer.global_step
        return step if self._began_at is None else min(step, self._began_at)

    def has_code_after_update(self) -> bool:
        return True

    def _step_wrappers(self, engine: Engine) -> list[Wrapper]:
        assert isinstance(engine.policy, Stagewise)
        trainer, self._policy = self._trainer, engine.policy
        wrappers: list[Wrapper] = [
            (self._manual, "run", self._run_live_step),
            (trainer.strategy, "backward", self._backward),
            (trainer.precision_plugin, "post_backward", self._measure),
            (trainer.strategy, "optimizer_step", self._update),
        ]
        for seen in trainer.strategy._lightning_optimizers:
            zero = functools.partial(self._zero_grad, optimizer := seen.optimizer)
            wrappers += [(seen, "zero_grad", zero), (optimizer, "zero_grad", zero)]
            wrappers.append((optimizer, "step", functools.partial(self._bare_update, optimizer)))
        return wrappers

    @property
    def _recovers(self) -> bool:
        """Until recovery has stepped down."""
        return self._engine.policy is self._policy

    # The live step.

    def _run_live_step(self, original: Callable[..., Any], kwargs: Any) -> Any:
        trainer, engine, policy = self._trainer, self._engine, self._policy
        context = self._next_context()
        if self._recovers:
            label = f"batch {trainer.fit_loop.epoch_loop.batch_idx} of epoch {trainer.current_epoch}"
            adds = not context.is_first and (context.cleared is None or self._leftovers.changes()[1])
            engine.begin_micro_batch(kwargs, label, adds_to_gradients=adds, context=context)
        if not self._recovers:
            return self._run_manual(original, kwargs)
        policy.begin_stages(context.carried)
        self._is_observing, began = False, context.carried.step
        output, ends_step = self._run_to_the_end(kwargs, context)
        self._between_steps = ends_step
        if ends_step:
            self._carried = None
        if ends_step and self._recovers:
            self._require_progress(began)
            engine.note_stages(policy.end_stages(self.step - began), policy.stages.before)
        engine.end_micro_batch(ends_step=ends_step, user_code_follows=self._user_code.runs_between_batches())
        return output

    def _next_context(self) -> _Context:
        cleared, is_edited = self._leftovers.changes()
        if is_first := self._carried is None:
            self._carried, self._window = Carried(self._leftovers, self.step, is_edited=is_edited), 0
        self._window += 1
        if self._window > _LONGEST_WINDOW and self._recovers:
            raise UnsupportedSetup(
                f"No optimizer has stepped in {_LONGEST_WINDOW:,} batches, so DualRecovery has judged none of them. "
                "Step the optimizers that `self.optimizers()` returns, or use FaultDetector alone."
            )
        assert self._carried is not None
        return _Context(self._carried, is_first, cleared)

    def _require_progress(self, began: int) -> None:
        if self.step == began:
            raise UnsupportedSetup(
                f"An optimizer stepped and `global_step` stayed at {began}, so DualRecovery cannot tell the steps "
                "apart. Step at least one optimizer as `self.optimizers()` returns it, or use FaultDetector alone."
            )

    def _run_to_the_end(self, kwargs: Any, context: _Context) -> tuple[Any, bool]:
        """Returns the step's output, and whether an optimizer stepped."""
        engine, policy, retries = self._engine, self._policy, 0
        with ExitStack() as repeating:
            while True:
                run = _Run(context, self._live_judge(repeating), is_live=True)
                try:
                    policy.is_within = True
                    return self._run_once(kwargs, run), run.has_verdict
                except Interrupted:
                    repeating.close()
                    policy.is_within = False
                    engine.judge_again()
                except Exception as error:
                    repeating.close()
                    policy.is_within, retries = False, retries + 1
                    # An observer does not run again, so its error would merely be lost.
                    if self._is_observing or retries > _MOST_RETRIES or not self._recovers:
                        raise
                    if engine.after_error(error, completes_window=False) is None and self._recovers:
                        raise
                engine.run_once_more(policy.lead_up if self._recovers else None)
                kwargs, policy.last_batch = policy.last_batch, None
                repeating.enter_context(self._muted())

    def _live_judge(self, repeating: ExitStack) -> Callable[[], bool]:
        engine, policy, number = self._engine, self._policy, -1

        def judge() -> bool:
            nonlocal number
            number += 1
            policy.stages.is_skipping = False
            if not (self._recovers and policy.pass_judged_stage(number)):
                repeating.close()  # what follows has not run before
                policy.stages.is_skipping = self._recovers and not engine.judge_stage(policy.stages)
            return True

        return judge

    # Any run of `training_step`.

    def _run_once(self, kwargs: Any, run: _Run) -> Any:
        module, stages, context = self._trainer.lightning_module, self._policy.stages, run.context
        if not context.is_first:  # a replay may make an update that a fault had made the recipe leave out
            self._write_counters(self._counters_left)
        hook_name, counters = module._current_fx_name, [one.read() for one in self._counters]
        if context.cleared and self.is_reexecuting:
            self._leftovers.clear(context.cleared)
        if context.is_first:
            context.carried.begin()
        stages.begin()
        self._now, self._began_at = run, self._trainer.global_step
        try:
            output = self._run_manually(kwargs)
            run.stay_out()
            if not (run.has_verdict or run.has_new_pass):
                stages.after_backward(None)
            # The step ends here, and a later one will apply those gradients.
            if run.has_new_pass if run.has_verdict else run.is_live and self._policy.has_updated:
                self._judge(run)
            return output
        except Interrupted:
            self._write_counters(counters)
            raise
        finally:
            self._now, self._began_at, module._current_fx_name = None, None, hook_name
            stages.end()
            self._leftovers.end_micro_batch()
            self._counters_left = [one.read() for one in self._counters]

    def _write_counters(self, values: list[Any]) -> None:
        for register, value in zip(self._counters, values, strict=True):
            register.write(value)

    def _judge(self, run: _Run) -> None:
        run.has_verdict, run.has_new_pass = True, False
        with torch.autocast(self.collectives.device.type, enabled=False):
            try:
                run.is_left = not run.judge()
            except Interrupted:
                run.is_left = True
        run.stay_out()

    def _backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (run := self._now) is None:
            return (original if self._recovers else functools.partial(self._manual_backward, original))(
                loss, *args, **kwargs
            )
        run.stay_out()
        run.context.carried.before_use(by_update=False)
        self._policy.stages.before_backward(self._leftovers.has_gradients)
        run.has_new_pass, run.loss = True, loss.detach()
        return original(loss, *args, **kwargs)

    def _measure(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before `on_after_backward`."""
        if run := self._now:
            with torch.autocast(self.collectives.device.type, enabled=False):
                self._policy.stages.after_backward(run.loss)
        return original(*args, **kwargs)

    def _update(self, original: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        if self._now is None and not self._recovers:
            return self._manual_update(original, optimizer, closure, *args, **kwargs)
        users = None if getattr(closure, "__name__", "") == "do_nothing_closure" else closure
        try:
            return self._guarded(
                optimizer,
                lambda own: original(optimizer, own or closure, *args, **kwargs),
                users,
            )
        except BaseException:
            with suppress(ValueError):  # or the next run could not start it
                self._trainer.profiler.stop("optimizer_step")
            raise

    def _bare_update(self, optimizer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Recipes step a second optimizer past Lightning, so that `global_step` does not count it."""
        if self._now.is_updating if self._now else not self._recovers:
            return original(*args, **kwargs)

        def step(own: Any) -> Any:
            if own is None:
                return original(*args, **kwargs)
            return original(own, *args[1:], **kwargs) if args else original(**kwargs | {"closure": own})

        return self._guarded(optimizer, step, args[0] if args else kwargs.get("closure"))

    def _guarded(self, optimizer: Any, step: Callable[[Any], Any], closure: Callable[[], Any] | None) -> Any:
        """``step`` takes the closure to use in place of the recipe's."""
        if (run := self._now) is None:
            if self._carried is not None:
                raise UnsupportedSetup(
                    f"{type(optimizer).__name__} stepped outside `training_step`, on gradients that DualRecovery has "
                    "not judged. Step it in `training_step`, or use FaultDetector alone."
                )
            return step(closure)
        calls, loss = 0, None

        def compute_and_judge() -> Any:
            nonlocal calls, loss
            calls += 1
            if calls > 1 and self._recovers:
                raise refusal([several_passes(optimizer)])
            loss = closure() if closure else None
            self._before_update(run)
            return loss

        run.is_updating = True
        try:
            if closure is None:
                compute_and_judge()
            output = step(closure and compute_and_judge)
        except NoUpdate:
            output = loss
        finally:
            run.is_updating = False
        self._policy.stages.after_update()
        return output

    def _before_update(self, run: _Run) -> None:
        run.stay_out()
        run.context.carried.before_use(by_update=True)
        if run.has_new_pass or not run.has_verdict:
            self._judge(run)
        if run.is_live and self._recovers:
            self._policy.note_update()
        self._policy.stages.before_update()
        if self._policy.stages.is_skipping:
            raise NoUpdate

    def _zero_grad(self, optimizer: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if (args[0] if args else kwargs.get("set_to_none", True)) or not _zeroes_as_pytorch_does(optimizer):
            return self._leftovers.forget_zeroed(optimizer)
        weights = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        return self._leftovers.note_zeroed(optimizer, list(weights))

    # Running it again.

    def run(self, batch: Any, context: Any, after_backward: AfterBackward, drop: LossFilter | None = None) -> None:
        results = self._trainer.fit_loop.epoch_loop._results
        results.batch, results.batch_size, results.dataloader_idx = batch["batch"], None, None
        with suppress(Interrupted):
            self._run_once(batch, _Run(context, lambda: after_backward(None, True), is_live=False))

    @contextmanager
    def reexecuting(self) -> Iterator[None]:
        cleared = None if self._engine.in_micro_batch else self._leftovers.changes()[0]
        with super().reexecuting():
            yield
        if cleared:
            self._leftovers.clear(cleared)


def _zeroes_as_pytorch_does(optimizer: Any) -> bool:
    return type(optimizer).zero_grad is torch.optim.Optimizer.zero_grad
