"""Where user code runs in a Lightning fit."""

from collections.abc import Iterable, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_llmft.integrations.lightning.host import own_module
from lightning_llmft.integrations.support import names_callback

# They look and never touch. Their hooks are muted during re-execution.
_OBSERVERS = (
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "SpikeDetection",
    "ThroughputMonitor",
    "Timer",
)
_HOMES = ("lightning.", "lightning_fabric.", "pytorch_lightning.")

STEP_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
BATCH_HOOKS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "lr_scheduler_step",
)
EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_train_end")
CHECKPOINT_HOOKS = ("on_save_checkpoint", "on_exception")


class UserCode:
    """Tells user code from Lightning's own and ours by where each hook is defined."""

    def __init__(self, trainer: Trainer, observers: Sequence[object]) -> None:
        self._trainer: Any = trainer
        self._observers = observers
        self._built_in = tuple(getattr(own_module(trainer, "callbacks"), name) for name in _OBSERVERS)

    def is_declared_observer(self, callback: object) -> bool:
        return any(names_callback(observer, callback) for observer in self._observers)

    def observers(self) -> list[Callback]:
        return [c for c in self._trainer.callbacks if isinstance(c, self._built_in) or self.is_declared_observer(c)]

    def step_callbacks(self) -> list[Callback]:
        """The callbacks that take part in a step, and so run again with it."""
        observers = self.observers()
        return [c for c in self._trainer.callbacks if c not in observers and self._overrides(c, STEP_HOOKS)]

    def between_step_callbacks(self) -> list[Callback]:
        """The callbacks that run only between steps."""
        others = self.observers() + self.step_callbacks()
        return [c for c in self._trainer.callbacks if c not in others and self._overrides(c, BATCH_HOOKS + EPOCH_HOOKS)]

    def observing_hooks(self) -> list[tuple[Callback, str]]:
        return [(c, hook) for c in self.observers() for hook in STEP_HOOKS if self._overrides(c, [hook])]

    def runs_in(self, hooks: Sequence[str]) -> bool:
        trainer = self._trainer
        callbacks = (callback for callback in trainer.callbacks if not self.is_declared_observer(callback))
        return any(
            self._overrides(owner, hooks) for owner in (trainer.lightning_module, trainer.datamodule, *callbacks)
        )

    def runs_between_batches(self) -> bool:
        trainer = self._trainer
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        return (
            self.runs_in(BATCH_HOOKS)
            or any(not type(scheduler).__module__.startswith("torch.") for scheduler in schedulers)
            or any(map(_may_use_the_model, trainer.fit_loop._combined_loader.flattened))
        )

    def runs_between_epochs(self) -> bool:
        return self.runs_in(EPOCH_HOOKS) or bool(self._trainer.reload_dataloaders_every_n_epochs)

    def _overrides(self, owner: object, hooks: Iterable[str]) -> bool:
        for hook in hooks:
            if (method := getattr(owner, hook, None)) is None:
                continue
            home = getattr(method, "__module__", None) or ""
            inherited = home.endswith((".callbacks.callback", ".core.hooks", ".core.module", ".core.datamodule"))
            if home.startswith(_HOMES) and (inherited or isinstance(owner, self._built_in)):
                continue
            if not home.startswith("lightning_llmft.callbacks."):
                return True
        return False


def _may_use_the_model(loader: object) -> bool:
    """A stream in the main process may generate its samples with the model, merging adapters as it does."""
    if isinstance(loader, DataLoader):
        return isinstance(loader.dataset, IterableDataset) and loader.num_workers == 0
    return not isinstance(loader, list | tuple)
