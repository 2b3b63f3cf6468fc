"""The engine inside a loop that calls ``optimizer.step()`` itself: the common part of Guard and transformers.

A micro-batch is a function that can be called again. The update belongs to the loop, so it is watched: which
optimizers stepped, and with what learning rates.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lightning_llmft.engine.step import Engine
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.faults.injection import Injection
from lightning_llmft.integrations import sources
from lightning_llmft.integrations.closures import Bindings
from lightning_llmft.integrations.held_update import HeldUpdate
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.run_state import loss_scale, training_state
from lightning_llmft.integrations.signals import USER_SIGNALS, HeldSignals
from lightning_llmft.integrations.support import common_problems, refusal, several_passes
from lightning_llmft.io.phases import switch_to
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.registers import Register
from lightning_llmft.recovery.checkpoints import SavedCheckpoints
from lightning_llmft.recovery.ports import AfterBackward, LossFilter
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.state import Sources

_LOG_EVERY = 50


@dataclass
class Pass:
    """One micro-batch, apart from its data.

    Attributes:
        run: Forward and backward. It hands its loss to ``SteppedLoop.loss``.
        bindings: The loop's variables that ``run`` reads, which get their values back when it runs again.
        updates: The optimizers that stepped after it, each with what the loop had just set in any parameter group.
        is_skipped: Whether its step's verdict was against an update.
    """

    run: Callable[[Any], Any]
    opens_window: bool
    closes_window: bool
    autocast: tuple[bool, torch.dtype]
    bindings: Bindings | None = None
    updates: list[tuple[Any, list[dict[str, Any]]]] = field(default_factory=list)
    is_skipped: bool = False


class SteppedLoop:
    """Subclasses add a framework. It works with an engine, an injection, both or neither."""

    # Whether `_prepare_update` comes straight after the verdict, and so before DeepSpeed's update too.
    _prepares_at_verdict = False

    def __init__(
        self,
        wrapper: nn.Module,
        optimizers: Sequence[Any],
        collectives: Collectives,
        folder: Path,
        step: int,
        scaler: Any,
    ) -> None:
        self.wrapper, self.model = wrapper, user_module(wrapper)
        self.collectives, self.folder, self.root, self.step = collectives, folder, folder, step
        self.parallelism = Parallelism(self.model, wrapper, collectives.size)
        self.optimizers = list(optimizers)
        self._scaler = scaler
        plain = [_plain_optimizer(optimizer) for optimizer in optimizers]
        self.state = training_state(self.model, lambda: plain, self.parallelism)
        self.sources: Sources = self
        self.checkpoints = SavedCheckpoints(writes_marks=collectives.rank == 0)
        self.engine: Engine | None = None
        self.injection: Injection | None = None
        self.planned_steps: int | None = None
        self.on_step: Callable[[], None] = lambda: None
        self.on_error: Callable[[BaseException], None] = lambda _: None
        self.is_reexecuting = self._is_updating = False
        self.drop: LossFilter | None = None
        self.loss: Tensor | None = None
        self._output: Any = None
        self._position = 0
        self._unjudged: Pass | None = None
        self._awaiting_update: Pass | None = None
        self._waiting: list[Any] = []
        self._skips, self._has_reduced = False, True
        self._settings: list[dict[str, Any]] = []
        self._zero: HeldUpdate | None = None

    def install(self, exits: ExitStack) -> None:
        for updater in self._updaters():
            exits.callback(wrap(updater, "step", functools.partial(self._update, updater)))
        self._signals = HeldSignals(USER_SIGNALS, lambda _: bool(self.engine and not self.engine.is_at_rest), exits)

    def attach(self, engine: Engine, exits: ExitStack) -> None:
        self.engine = engine
        if self.parallelism.deepspeed and self.recovers:
            self._zero = HeldUpdate(self.parallelism)
        exits.callback(setattr, self, "engine", None)

    @property
    def recovers(self) -> bool:
        return self.engine is not None and self.engine.policy.recovers

    def recovery_problems(self) -> list[str]:
        return common_problems(self.state, self.parallelism, rewinds_deepspeed=True)

    # The live run.

    def new_pass(self, run: Callable[[Any], Any], *, closes_window: bool) -> Pass:
        self._end_unfinished_step()
        kind = self.collectives.device.type
        return Pass(
            run, not self._position, closes_window, (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        )

    def run_live(self, one: Pass, batch: Any) -> Any:
        """Returns the output of the attempt that was kept."""
        switch_to("step")
        if self.injection:
            self.injection.tick(self.step)
        if self.engine:
            label = f"micro-batch {self._position} of step {self.step}"
            self.engine.begin_micro_batch(batch, label, adds_to_gradients=not one.opens_window, context=one)
        self._position = 0 if one.closes_window else self._position + 1
        self._unjudged, self._has_reduced = one, self.parallelism.will_reduce
        self._settle()
        holds_update = bool(self._zero and self.recovers)
        try:
            self._pass(one, batch)
        except Exception as error:
            is_judged, self._unjudged = self._unjudged is None, None
            if (
                is_judged
                or not self.engine
                or holds_update  # DeepSpeed's buckets may be half full
                or (goes_ahead := self.engine.after_error(error, one.closes_window)) is None
            ):
                raise
            self._await_update(one, goes_ahead)
        self._judge()
        output = self._output
        if not one.closes_window:
            self._end_micro_batch(ends_step=False)
        elif holds_update:
            self.parallelism.deepspeed.step()
        # A rollback may have made it again meanwhile.
        output, self._output, self.loss = output if self._output is None else self._output, None, None
        return output

    def verify(self, *, only_reads: bool = False) -> bool:
        """Before the state leaves the loop. Returns whether it is good. Every rank must call it."""
        if not self.is_reexecuting:
            self._end_unfinished_step()
        is_good = self.engine is None or self.engine.verify(user_code_follows=True, only_reads=only_reads)
        self._settle()
        return is_good

    def _settle(self) -> None:
        if self._zero and not self.is_reexecuting:
            self._zero.settle()

    def _pass(self, one: Pass, batch: Any) -> None:
        if self.injection:
            self.injection.begin_pass()
        self.loss = None
        with self._zero.in_pass(one.closes_window) if self._zero and self.recovers else nullcontext():
            self._output = one.run(batch)
        if self.injection:
            self.injection.end_pass()

    def _judge(self) -> None:
        one, self._unjudged = self._unjudged, None
        if one is None:
            return
        self._await_update(one, self.engine is None or self.engine.after_backward(self.loss, one.closes_window))

    def _await_update(self, one: Pass, goes_ahead: bool) -> None:
        if one.closes_window:
            self._on_verdict(goes_ahead)
            self._awaiting_update, self._waiting, self._skips = one, list(self._updaters()), not goes_ahead
            self._settings = list(map(_settings, self.state.parameter_groups()))

    def _update(self, updater: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_reexecuting:
            self._judge()  # Accelerate lets DeepSpeed update within the backward call
        if self.is_reexecuting or (one := self._awaiting_update) is None:
            return original(*args, **kwargs)
        if self.recovers and (any(map(callable, args)) or kwargs.get("closure")):
            raise refusal([several_passes(_plain_optimizer(updater))])
        result = None
        if hasattr(updater, "_is_overflow"):  # Accelerate's `optimizer_step_was_skipped`
            updater._is_overflow = self._skips
        if self._skips:
            one.is_skipped = True
            if self._zero:
                self._zero.rewinder.skip_update()
            if self._scaler is not None and self._scaler.is_enabled():
                self._scaler._per_optimizer_states.clear()  # it may have unscaled, and expects an update
        else:
            self._before_live_update()
            self.parallelism.has_local_updates |= not self._has_reduced
            groups = self.state.parameter_groups()
            one.updates.append((updater, list(map(_changes, self._settings, map(_settings, groups)))))
            result = self._live_update(functools.partial(original, *args, **kwargs))
            self._settings = list(map(_settings, groups))
        self._waiting = [other for other in self._waiting if other is not updater]
        if not self._waiting:
            self._end_step(repeatable=True)
        return result

    def _live_update(self, update: Callable[[], Any]) -> Any:
        step, self._is_updating = self.step, True
        try:
            try:
                return update()
            except Exception as error:
                if self._zero or not (self.engine and self.engine.retry_update(error)):
                    raise
                return None
            finally:
                self._is_updating = False
        except BaseException as error:
            self.on_error(error)
            raise
        finally:
            self.step = step  # a repeated update has counted itself

    @property
    def is_in_repeatable_code(self) -> bool:
        return self._awaiting_update is None or self._is_updating or self.is_reexecuting

    def _end_unfinished_step(self) -> None:
        """The loop has gone on without stepping every optimizer."""
        if (one := self._awaiting_update) is None:
            return
        if one.updates or not self.engine:
            self._end_step(repeatable=False)
        else:
            self._count_step()
            self.engine.end_without_update()
            self._rest()

    def _count_step(self) -> None:
        self._awaiting_update = self._output = None
        self.step += 1
        self.on_step()

    def _end_step(self, *, repeatable: bool) -> None:
        self._count_step()
        self._end_micro_batch(ends_step=True, repeatable=repeatable)

    def _end_micro_batch(self, *, ends_step: bool, repeatable: bool = True) -> None:
        if self.engine:
            self.engine.end_micro_batch(
                ends_step=ends_step, user_code_follows=self._user_code_follows(), repeatable=repeatable
            )
        self._rest()

    def _rest(self) -> None:
        self._settle()
        if self.injection:
            self.injection.disarm()
        self._signals.deliver()

    # The engine's `Loop`.

    def loss_scale(self) -> Tensor | None:
        return loss_scale(self._scaler, self.parallelism)

    @contextmanager
    def reexecuting(self) -> Iterator[None]:
        was, self.is_reexecuting = self.is_reexecuting, True
        try:
            with torch.inference_mode(False), torch.enable_grad(), self._autocast(False, None):
                yield
        finally:
            self.is_reexecuting = was
            if self.injection and self.engine and not self.engine.in_micro_batch:
                self.injection.disarm()

    def run(self, batch: Any, context: Pass, after_backward: AfterBackward, drop: LossFilter | None = None) -> None:
        if self._zero:
            self._zero.before_repeat(opens_window=context.opens_window, is_skipped=context.is_skipped)
        elif context.opens_window:
            # The Python state has brought back which gradients existed.
            for gradient in self.state.gradients().values():
                gradient.detach().zero_()
        torch.clear_autocast_cache()  # it may hold weights that a rollback has replaced
        with context.bindings.restored() if context.bindings else nullcontext(), self._autocast(*context.autocast):
            self.drop = drop
            try:
                self._pass(context, batch)
            finally:
                self.drop = None
        torch.clear_autocast_cache()
        if after_backward(self.loss, context.closes_window) and context.closes_window:
            if context.updates and (self._prepares_at_verdict or not self._zero):
                self._prepare_update()
            for optimizer, settings in context.updates:
                self._repeat_update(optimizer, settings)
            self.step += 1

    def variables(self, context: Pass) -> list[Any]:
        return context.bindings.values() if context.bindings else []

    def _repeat_update(self, optimizer: Any, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self.state.parameter_groups(), settings, strict=False):
            for key, value in values.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    group[key].copy_(value)
                else:
                    group[key] = copy.copy(value)
        optimizer.step()

    def _autocast(self, enabled: bool, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
        kind = self.collectives.device.type
        if not (enabled or torch.is_autocast_enabled(kind)):
            return nullcontext()
        return torch.autocast(kind, dtype, enabled=enabled)

    def save_checkpoint(self) -> Path:
        raise NotImplementedError

    # Its `Sources`.

    def registers(self) -> list[Register]:
        return [
            sources.attributes(self, "step"),
            # Whole, and at each micro-batch, since a loop may step one between two optimizers.
            *map(sources.whole, self._schedulers()),
            *sources.common_registers(self.parallelism, self._scaler),
            *(self._zero.rewinder.registers() if self._zero else ()),
        ]

    def followed_tables(self) -> list[Table]:
        return sources.common_followed_tables(self.state)

    def user_functions(self) -> list[Callable[..., Any]]:
        return []

    def searched_tables(self) -> list[Table]:
        if self._zero:
            return self._zero.searched_tables(self.state)
        return sources.common_searched_tables(self.state, self.parallelism)

    # The callbacks' `Host`.

    @property
    def is_logging_step(self) -> bool:
        return self.step % _LOG_EVERY == 0

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    # What frameworks differ in.

    def _updaters(self) -> list[Any]:
        """The objects whose ``step`` is the update."""
        return [self.parallelism.deepspeed] if self.parallelism.deepspeed else self.optimizers

    def _schedulers(self) -> list[Any]:
        raise NotImplementedError

    def _prepare_update(self) -> None:
        """Whatever happens to the gradients between the verdict and the update."""
        raise NotImplementedError

    def _on_verdict(self, goes_ahead: bool) -> None:
        pass

    def _before_live_update(self) -> None:
        pass

    def has_hooks_between_steps(self) -> bool:
        return True

    def has_code_after_update(self) -> bool:
        return True

    def _user_code_follows(self) -> bool:
        return True


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    values = ((key, value) for key, value in group.items() if key not in ("params", "param_names"))
    return {key: value.clone() if isinstance(value, Tensor) else copy.copy(value) for key, value in values}


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """What an optimizer keeps in its groups itself is left out, so that a rollback heals it."""
    plain = int | float | str | tuple | None
    return {key: value for key, value in after.items() if not (isinstance(value, plain) and before.get(key) == value)}


def _plain_optimizer(optimizer: Any) -> Any:
    while type(optimizer).__name__.startswith("Fabric") or type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def user_module(module: nn.Module) -> nn.Module:
    """Without the wrappers around it, so that names are those of the user's own model."""
    children, kind = module._modules, type(module).__name__
    if isinstance(module, DataParallel):
        raise UnsupportedSetup(
            "lightning_llmft does not support nn.DataParallel. Launch one process for each GPU, with torchrun, or "
            "show the process one GPU, with CUDA_VISIBLE_DEVICES."
        )
    if (inner := children.get("_forward_module") or children.get("_fsdp_wrapped_module")) is not None:
        return user_module(inner)
    if isinstance(module, DistributedDataParallel) or kind == "DeepSpeedEngine":
        return user_module(module.module)  # type: ignore[arg-type]
    # What was compiled directly keeps its wrapper, by which the probes know it.
    if (inner := children.get("_orig_mod")) is not None and (found := user_module(inner)) is not inner:
        return found
    return module
