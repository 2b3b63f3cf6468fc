"""The engine inside Lightning's fit loop.

Re-execution goes through the very method that ran the micro-batch, so every hook and plugin behaves as it
did. The verdict is reached at the end of Lightning's closure: the gradients are complete there, nothing is
unscaled, clipped or applied yet, and hooks keep the order that they have in a bare run.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_llmft.engine.step import Engine
from lightning_llmft.integrations.host import warn_of_refused_checkpoint
from lightning_llmft.integrations.lightning.hooks import BATCH_HOOKS, CHECKPOINT_HOOKS, STEP_HOOKS, UserCode
from lightning_llmft.integrations.lightning.host import LightningHost, own_module, parallelism_of
from lightning_llmft.integrations.lightning.private import require_closure_names
from lightning_llmft.integrations.lightning.restarts import Positions, Requeue
from lightning_llmft.integrations.lightning.state import LightningSources
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.run_state import loss_scale, training_state
from lightning_llmft.integrations.support import common_problems, refusal, several_passes
from lightning_llmft.io.phases import phase
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.recovery.checkpoints import SavedCheckpoints, seal_checkpoint
from lightning_llmft.recovery.ports import AfterBackward, LossFilter
from lightning_llmft.recovery.python_state.state import Sources

Wrapper = tuple[object, str, Callable[..., Any]]


class NoUpdate(BaseException):
    """Unwinds from the closure, past the optimizer. Not an ``Exception``, so that user code lets it through."""


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _filtered(step: Callable[[], Any], drop: LossFilter) -> Any:
    result = step()
    return result if result.closure_loss is None else replace(result, closure_loss=drop(result.closure_loss))


class LightningLoop(LightningHost):
    """``stop_depth`` is how many steps a stop may go back."""

    is_in_repeatable_code = True

    def __init__(self, trainer: Trainer, observers: Sequence[object], stop_depth: int) -> None:
        super().__init__(trainer)
        self._user_code = UserCode(trainer, observers)
        self._optimization = self._trainer.fit_loop.epoch_loop.automatic_optimization
        self._run_batch = self._optimization.run
        self._save = trainer.save_checkpoint
        self._positions = Positions(trainer, stop_depth)
        self.parallelism = parallelism_of(trainer)
        self.state = self._training_state()
        self._sources = LightningSources(trainer, self._user_code, self.state, self.parallelism)
        self.sources: Sources = self._sources
        self.checkpoints = SavedCheckpoints(writes_marks=self.collectives.rank == 0)
        self._is_update_wrapped = bool(self.parallelism.fsdp1 or self.parallelism.fsdp2) or not all(
            type(part).__module__.startswith(("lightning.", "pytorch_lightning."))
            for part in (trainer.strategy, trainer.precision_plugin)
        )
        self.is_reexecuting = self._is_observing = self._has_made_closure = False
        self._drop: LossFilter | None = None
        self._between_steps = True
        self._after_backward: AfterBackward
        self._engine: Engine
        self._result: Any = None

    def _training_state(self) -> TrainingState:
        trainer = self._trainer
        return training_state(trainer.lightning_module, lambda: trainer.optimizers, self.parallelism)

    def recovery_problems(self) -> list[str]:
        module, problems = self._trainer.lightning_module, []
        if not module.automatic_optimization and (self.parallelism.deepspeed or self.parallelism.fsdp1):
            return [
                f"manual optimization with {self.parallelism.name}, whose step cannot be left half-way: use automatic "
                "optimization, or DDP or FSDP2"
            ]
        if not (module.automatic_optimization or self.state.trained()):
            return ["manual optimization without an optimizer: return yours from `configure_optimizers`"]
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            problems.append(
                "`training_step(dataloader_iter)`, whose batches cannot be recorded: use `training_step(batch, "
                "batch_idx)`"
            )
        return problems + common_problems(self.state, self.parallelism)

    def has_hooks_between_steps(self) -> bool:
        return not self._trainer.lightning_module.automatic_optimization or self._user_code.runs_in(BATCH_HOOKS)

    def has_code_after_update(self) -> bool:
        return self._is_update_wrapped or self._user_code.runs_in(("optimizer_step",))

    def loss_scale(self) -> Tensor | None:
        return loss_scale(getattr(self._trainer.precision_plugin, "scaler", None), self.parallelism)

    def attach(self, engine: Engine, exits: ExitStack) -> None:
        trainer, self._engine = self._trainer, engine
        user_code, epoch_loop = self._user_code, trainer.fit_loop.epoch_loop

        requeue = Requeue(trainer, engine, exits)

        def advance(original: Callable[..., None], *args: Any) -> None:
            requeue.answer(between_steps=self._between_steps)
            self._positions.note()
            original(*args)

        def abort_on_error(original: Callable[..., Any], *args: Any) -> Any:
            try:
                return original(*args)
            except BaseException as error:
                engine.abort(error)
                raise

        def validate(original: Callable[[], Any]) -> Any:
            engine.verify(user_code_follows=True)
            return original()

        def end_epoch(original: Callable[[], None]) -> None:
            engine.verify(user_code_follows=user_code.runs_between_epochs())
            original()

        def save_checkpoint(original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
            if self.is_reexecuting:
                return  # a step that saves has done so the first time
            # After an error the other ranks may never come.
            deserted = trainer.interrupted and not self.collectives.is_alone
            if (
                engine.health.is_good
                if deserted
                else engine.verify(user_code_follows=user_code.runs_in(CHECKPOINT_HOOKS))
            ):
                weights_only = bool(args[0] if args else kwargs.get("weights_only"))
                with phase("checkpoint"):
                    original(filepath, *args, **kwargs)
                    seal_checkpoint(Path(filepath), self.step, self.collectives, weights_only=weights_only)
                self.checkpoints.note(Path(filepath), self.step)
            else:
                warn_of_refused_checkpoint(filepath)

        def observe(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            known = set(epoch_loop._results)
            self._is_observing = True
            original(*args, **kwargs)
            self._is_observing = False
            self._sources.logged_by_observers.update(epoch_loop._results.keys() - known)

        wrappers: list[Wrapper] = [
            *((observer, hook, observe) for observer, hook in user_code.observing_hooks()),
            (epoch_loop, "advance", advance),
            (trainer.fit_loop, "advance", abort_on_error),
            (epoch_loop.val_loop, "run", validate),
            (trainer.fit_loop, "on_advance_end", end_epoch),
            (trainer.fit_loop, "on_advance_end", abort_on_error),
            (trainer, "save_checkpoint", save_checkpoint),
            *self._step_wrappers(engine),
        ]
        for wrapper in wrappers:
            exits.callback(wrap(*wrapper))

    def _step_wrappers(self, engine: Engine) -> list[Wrapper]:
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization:
            return [
                (trainer.fit_loop.epoch_loop.manual_optimization, "run", self._run_manual),
                (trainer.strategy, "backward", self._manual_backward),
                (trainer.strategy, "optimizer_step", self._manual_update),
            ]

        def scan_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            engine.before_gradient_hooks()
            return original(*args, **kwargs)

        wrappers: list[Wrapper] = [
            (self._optimization, "run", self._run_live),
            (self._optimization, "_make_closure", self._closure),
        ]
        if self._user_code.runs_in(("on_after_backward",)):
            wrappers.append((trainer.precision_plugin, "post_backward", scan_first))
        return wrappers

    def _run_live(self, _: object, optimizer: Any, batch_idx: int, kwargs: Any) -> dict[str, Any]:
        trainer, engine = self._trainer, self._engine
        ends_step = self._between_steps = not trainer.fit_loop._should_accumulate()
        engine.begin_micro_batch(
            (batch_idx, kwargs),
            f"batch {batch_idx} of epoch {trainer.current_epoch}",
            adds_to_gradients=batch_idx % trainer.accumulate_grad_batches != 0,
        )
        self._is_observing = False
        try:
            is_updated = self._run(optimizer, batch_idx, kwargs, engine.after_backward)
        except Exception as error:
            if self._is_observing or not engine.retry_update(error):
                raise
            is_updated = True
        if not is_updated:
            # A skipped step still counts, as one that a loss scaler skips does.
            self._optimization.optim_progress.optimizer.step.increment_completed()
        engine.end_micro_batch(ends_step=ends_step, user_code_follows=self._user_code.runs_between_batches())
        result, self._result = self._result, None
        return {} if result.loss is None else result.asdict()

    def _run(
        self, optimizer: Any, batch_idx: int, kwargs: Any, after_backward: AfterBackward, drop: LossFilter | None = None
    ) -> bool:
        module = self._trainer.lightning_module
        hook_name, self._after_backward, self._drop = module._current_fx_name, after_backward, drop
        try:
            self._run_batch(optimizer, batch_idx, kwargs)
        except NoUpdate:
            module._current_fx_name = hook_name
            return False
        return True

    def _closure(self, make_closure: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        closure, after_backward = make_closure(kwargs, optimizer, batch_idx), self._after_backward
        if not self._has_made_closure:
            require_closure_names(self._trainer, closure)
            self._has_made_closure = True
        compute, calls = closure.closure, 0
        if self._drop:
            closure._step_fn = functools.partial(_filtered, closure._step_fn, self._drop)

        def compute_and_judge(*args: Any, **options: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls > 1 and self._engine.policy.recovers:
                raise refusal([several_passes(optimizer)])
            try:
                self._result = compute(*args, **options)
            except Exception as error:
                # An observer does not run again, so its error would merely be lost.
                if calls > 1 or self.is_reexecuting or self._is_observing:
                    raise
                completes_window = not self._trainer.fit_loop._should_accumulate()
                if (goes_ahead := self._engine.after_error(error, completes_window)) is None:
                    raise
                if not goes_ahead:
                    raise NoUpdate from None
                return self._result
            if calls == 1:
                loss, trainer = self._result.loss, self._trainer
                # Lightning has divided the loss by the length of the window.
                if loss is not None and trainer.accumulate_grad_batches > 1:
                    loss = loss.float() * trainer.accumulate_grad_batches
                completes_window = not trainer.fit_loop._should_accumulate()
                if not after_backward(loss, completes_window) and completes_window:
                    raise NoUpdate
            return self._result  # by now the result of the attempt that was kept

        closure.closure = compute_and_judge
        return closure

    def run(self, batch: Any, context: None, after_backward: AfterBackward, drop: LossFilter | None = None) -> None:
        batch_idx, kwargs = batch
        results = self._trainer.fit_loop.epoch_loop._results
        results.batch, results.batch_size, results.dataloader_idx = kwargs["batch"], None, None
        self._run(self._trainer.optimizers[0], batch_idx, kwargs, after_backward, drop)

    def variables(self, context: None) -> list[Any]:
        return []

    @contextmanager
    def reexecuting(self) -> Iterator[None]:
        trainer = self._trainer
        results = trainer.fit_loop.epoch_loop._results
        with ExitStack() as exits:
            for owner, name, value in (
                (trainer.state, "stage", own_module(trainer, "trainer.states").RunningStage.TRAINING),
                (trainer, "profiler", own_module(trainer, "profilers").PassThroughProfiler()),
                (trainer.lightning_module, "_current_fx_name", None),
                *((results, name, None) for name in ("batch", "batch_size", "dataloader_idx")),
            ):
                exits.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            with self._muted(), torch.enable_grad():
                yield

    @contextmanager
    def _muted(self) -> Iterator[None]:
        with ExitStack() as exits:
            exits.callback(setattr, self, "is_reexecuting", self.is_reexecuting)
            self.is_reexecuting = True
            for logger in self._trainer.loggers:
                exits.callback(wrap(logger, "log_metrics", _do_nothing))
            for observer in self._user_code.observers():
                for hook in STEP_HOOKS:
                    exits.callback(wrap(observer, hook, _do_nothing))
            yield

    def save_checkpoint(self) -> Path:
        path = self.folder / f"llmft-last-good-step={self.step}.ckpt"
        with self._positions.rewound():
            self._save(path, weights_only=False)
        seal_checkpoint(path, self.step, self.collectives)
        return path

    # Manual optimization without recovery. Each update is a step, and what follows it in `training_step` is user code.

    def _run_manual(self, original: Callable[..., Any], *args: Any) -> Any:
        self._engine.begin_micro_batch(None, "", adds_to_gradients=False)
        output = original(*args)
        if self._engine.in_micro_batch:
            self._engine.end_micro_batch(ends_step=False, user_code_follows=True)
        return output

    def _manual_backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._engine.after_backward(loss, False)
        return original(loss, *args, **kwargs)

    def _manual_update(
        self, original: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        engine, judged = self._engine, False

        def compute_and_judge() -> Any:
            nonlocal judged
            loss = closure()
            if not judged:
                judged = True
                engine.after_backward(None, True)
            return loss

        if not engine.in_micro_batch:
            engine.begin_micro_batch(None, "", adds_to_gradients=False)
        output = original(optimizer, compute_and_judge, *args, **kwargs)
        engine.end_micro_batch(ends_step=True, user_code_follows=True)
        return output
