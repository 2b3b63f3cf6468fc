"""The engine inside transformers' Trainer.

A TrainerCallback fires after clipping and never sees the batch, so `training_step` is wrapped instead.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from lightning_llmft.integrations import sources
from lightning_llmft.integrations.caught import Caught, gradient_marks
from lightning_llmft.integrations.host import local_folder
from lightning_llmft.integrations.huggingface_rollouts import ROLLOUT_ATTRIBUTES, Rollouts, reward_problems
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.runtimes import accelerate_collectives, accelerate_registers
from lightning_llmft.integrations.stepped import SteppedLoop, user_module
from lightning_llmft.integrations.support import names_callback
from lightning_llmft.integrations.versions import require_names
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.registers import Register
from lightning_llmft.pytorch.user_code import names_used
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import LONGEST_SEQUENCE

_BETWEEN_STEP_HOOKS = (
    "on_step_begin",
    "on_substep_end",
    "on_optimizer_step",
    "on_step_end",
    "on_log",
    "on_epoch_begin",
)
_WRAPPED = ("train", "training_step", "compute_loss", "log", "_evaluate", "_save_checkpoint", "get_batch_samples")
# Set once training has begun.
_RUNNING = ("_tr_loss", "_globalstep_last_logged", "current_gradient_accumulation_steps")
# What the Trainer's own code sets. The rest belongs to a subclass, such as TRL's metrics and token count.
_TRAINER_INTERNALS = frozenset(_WRAPPED).union(
    *(
        names_used(inspect.unwrap(one).__code__, "STORE_ATTR")
        for one in vars(Trainer).values()
        if inspect.isfunction(one)
    )
)


@dataclass
class _Entry:
    """A micro-batch's place in the Trainer's running sum of losses."""

    serial: int
    step: int
    last_logged: int
    sum_before: Tensor
    caught: Caught | None = None


class HuggingFaceLoop(SteppedLoop):
    def __init__(
        self, trainer: Any, model: torch.nn.Module, observers: Sequence[object], save: Callable[[], Path]
    ) -> None:
        require_names("transformers", trainer, _RUNNING)
        accelerator, folder = trainer.accelerator, local_folder(trainer.args.output_dir)
        collectives = accelerate_collectives(accelerator)
        super().__init__(model, [trainer.optimizer], collectives, folder, trainer.state.global_step, accelerator.scaler)
        self._trainer, self._observers, self._save = trainer, observers, save
        self.planned_steps = trainer.state.max_steps
        self._held_models = _held_models(trainer, self.model)
        for name, wrapper in self._held_models.items():
            self.state.companions[f"trainer.{name}"] = companion = user_module(wrapper)
            self.parallelism.companions.append(Parallelism(companion, wrapper, collectives.size))
        self._rollouts = Rollouts(trainer, self) if Rollouts.are_drawn_by(trainer) else None
        self._in_pass = False
        self._serial = self.excursions = 0
        self._entry: _Entry | None = None
        self._live: _Entry | None = None
        self._repeated: tuple[_Entry, Tensor] | None = None

    def install(self, exits: ExitStack) -> None:
        super().install(exits)
        trainer = self._trainer

        def compute_loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loss = self._noting_errors("compute_loss", original, *args, **kwargs)
            if not (self._in_pass and isinstance(loss, Tensor)):
                return loss
            if self.injection and (struck := self.injection.end_forward(loss)) is not None:
                loss = struck
            return loss if not self.drop or (kept := self.drop(loss)) is None else kept

        def backward(original: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
            if self.drop and not (self._entry and self._entry.caught) and self.drop(loss) is None:
                return
            # The Trainer has made it this micro-batch's share of the window.
            self.loss = loss.detach().float() * trainer.current_gradient_accumulation_steps
            self._noting_errors("backward", original, loss, **kwargs)

        exits.callback(wrap(trainer, "compute_loss", compute_loss))
        exits.callback(wrap(trainer.accelerator, "backward", backward))
        if self._rollouts:
            self._rollouts.install(exits)

    def recovery_problems(self) -> list[str]:
        return super().recovery_problems() + reward_problems(self._trainer)

    def _noting_errors(self, part: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A subclass may catch an error and drop the batch. It then gets the same error when that runs again."""
        if self.drop and self._entry and (caught := self._entry.caught) and caught.part == part:
            self.loss = None
            self.drop(torch.zeros(()))  # which notes that this pass was cut short
            caught.raise_again(lambda: original(*args, **kwargs))
        marks = gradient_marks(self.state.latest_index) if part == "backward" and self.recovers else None
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self.loss = None
            if self._entry and not self.is_reexecuting:
                self._entry.caught = Caught.after(part, error, marks, self.state.latest_index)
            raise

    def training_step(self, original: Callable[..., Tensor], model: Any, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self._trainer
        # The Trainer does that within the step. A schedule-free optimizer then moves every weight, which is an edit.
        if callable(train := getattr(trainer.optimizer, "train", None)):
            train()
        samples = self._rollouts.draw(model, args[0] if args else kwargs["inputs"]) if self._rollouts else None
        self._serial += 1
        entry = _Entry(self._serial, self.step, trainer._globalstep_last_logged, trainer._tr_loss.clone())

        def run(batch: Any) -> Tensor:
            self._in_pass, self._entry = True, entry
            if self._rollouts:
                self._rollouts.samples = batch[2]
            try:
                loss = original(model, *batch[0], **batch[1])
            finally:
                self._in_pass, self._entry = False, None
            for companion in self.parallelism.companions:  # no backward pass has done that
                companion.reshard()
            if self.is_reexecuting:
                self._add_again(entry, loss)
            return loss

        one = self.new_pass(run, closes_window=trainer.accelerator.sync_gradients)
        self._live = entry
        loss = self.run_live(one, (args, kwargs, samples))
        self._live = None
        if entry.caught:
            entry.caught.error.__traceback__ = None  # its frames hold activations
        return loss

    def verify(self, *, only_reads: bool = False) -> bool:
        if self._awaiting_update and self.step == self._trainer.state.global_step:
            # A save in `on_pre_optimizer_step`, as after SIGTERM. The verdict has just verified the state.
            return self.engine is None or self.engine.health.is_good
        return super().verify(only_reads=only_reads)

    def _add_again(self, entry: _Entry, loss: Tensor) -> None:
        """Follows the Trainer's own arithmetic, so that the logged loss gets the bits of a run without the fault."""
        if self._repeated:
            previous, total = self._repeated
            if (previous.serial + 1, previous.last_logged) == (entry.serial, entry.last_logged):
                entry.sum_before = total
        total = entry.sum_before
        if self._trainer.args.logging_nan_inf_filter and not loss.isfinite():
            loss = total / (1 + entry.step - entry.last_logged)
        self._repeated = entry, total + loss

    @contextmanager
    def reexecuting(self) -> Iterator[None]:
        trainer, self._repeated = self._trainer, None
        self.excursions += 1
        with super().reexecuting(), ExitStack() as exits:
            exits.callback(wrap(trainer, "log", lambda *_, **__: None))
            yield
        if self._repeated is None:
            return
        entry, total = self._repeated
        if entry.last_logged != trainer._globalstep_last_logged:
            return
        if entry is self._live:  # the Trainer has yet to add its loss
            trainer._tr_loss.copy_(entry.sum_before)
        elif entry.serial == self._serial - (self._live is not None):
            trainer._tr_loss.copy_(total)
            if self._live is not None:
                self._live.sum_before = total

    def _prepare_update(self) -> None:
        trainer = self._trainer
        limit = trainer.args.max_grad_norm
        norm = trainer._clip_grad_norm(self.wrapper) if limit is not None and limit > 0 else None
        trainer._get_grad_norm(self.wrapper, grad_norm=norm)
        handler = trainer.callback_handler
        everyone, handler.callbacks = handler.callbacks, self._user_callbacks(["on_pre_optimizer_step"])
        try:
            handler.on_pre_optimizer_step(trainer.args, trainer.state, trainer.control)
        finally:
            handler.callbacks = everyone

    def _user_callbacks(self, hooks: Sequence[str]) -> list[Any]:
        def takes_part(callback: Any) -> bool:
            methods = (getattr(type(callback), hook, None) for hook in hooks)
            is_own = any(not getattr(one, "__module__", "transformers.").startswith("transformers.") for one in methods)
            return is_own and not any(names_callback(observer, callback) for observer in self._observers)

        return list(filter(takes_part, self._trainer.callback_handler.callbacks))

    def has_hooks_between_steps(self) -> bool:
        # DeepSpeed has updated by then.
        late = ("on_pre_optimizer_step",) if self.parallelism.deepspeed else ()
        return bool(self._user_callbacks(_BETWEEN_STEP_HOOKS + late))

    def _user_code_follows(self) -> bool:
        # A subclass may generate samples with the model between steps, merging adapters as it does.
        streams = isinstance(self._trainer.train_dataset, torch.utils.data.IterableDataset)
        return type(self._trainer) is not Trainer or streams or self.has_hooks_between_steps()

    def _schedulers(self) -> list[Any]:
        return [self._trainer.lr_scheduler]

    def registers(self) -> list[Register]:
        trainer = self._trainer
        return [
            *super().registers(),
            *accelerate_registers(trainer.accelerator, self.optimizers),
            sources.attributes(trainer, "current_gradient_accumulation_steps"),
            sources.attributes(trainer.state, "global_step", "epoch", "num_input_tokens_seen"),
        ]

    def searched_tables(self) -> list[Table]:
        callbacks = self._user_callbacks(["on_pre_optimizer_step"])
        return [
            *super().searched_tables(),
            Table.of("trainer", self._trainer, _TRAINER_INTERNALS.union(self._held_models, ROLLOUT_ATTRIBUTES)),
            *(Table.of(type(callback).__name__, callback, rewind_flags=False) for callback in callbacks),
        ]

    @property
    def is_logging_step(self) -> bool:
        every = self._trainer.state.logging_steps
        return every >= 1 and self.step % every == 0

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        # Not `trainer.log`, which would add to the history, print, and make TRL clear its own metrics.
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if type(callback).__module__.startswith("transformers.integrations"):
                callback.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=dict(metrics))

    def save_checkpoint(self) -> Path:
        return self._save()


def _held_models(trainer: Any, model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Reference, teacher and reward models: those of the trainer's attributes that no optimizer of its own holds."""
    held: dict[str, Any] = {}
    for name, value in vars(trainer).items():
        is_short_list = isinstance(value, list | tuple) and len(value) <= LONGEST_SEQUENCE
        held |= {f"{name}.{number}": one for number, one in enumerate(value)} if is_short_list else {name: value}
    optimizers = (one for one in held.values() if isinstance(one, torch.optim.Optimizer))
    trained = {id(weight) for one in optimizers for group in one.param_groups for weight in group["params"]}
    own, found = set(map(id, model.parameters())), {}
    for name, value in held.items():
        if isinstance(value, torch.nn.Module) and not any(one is model for one in value.modules()):
            weights = set(map(id, value.parameters())) - own
            if weights and trained.isdisjoint(weights):
                found[name] = value
    return found
