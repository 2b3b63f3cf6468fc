"""The side state of a Lightning fit."""

import dataclasses
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torchmetrics import Metric

from lightning_llmft.core.state import plain_name
from lightning_llmft.loops.lightning_hooks import UserCode
from lightning_llmft.recovery.registers import Register
from lightning_llmft.recovery.saved import save_attributes, save_plain
from lightning_llmft.recovery.side_state import Table

_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_LIGHTNING_INTERNALS = _MODULE_INTERNALS | frozenset(vars(LightningModule())) | {"log", "log_dict"}
_METRIC_INTERNALS = _MODULE_INTERNALS | {"_defaults", "_persistent", "_reductions", "update", "compute"}
_OPTIMIZER_INTERNALS = frozenset(vars(torch.optim.SGD([torch.empty(0)]))) | {"step", "_opt_called"}


def _attributes(owner: object, *names: str) -> Register:
    def write(values: list[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(owner, name, value)

    return Register(lambda: [getattr(owner, name) for name in names], write)


def _progress(tracker: Any) -> list[Register]:
    """Lightning's counters are nested dataclasses."""
    parts = {field.name: getattr(tracker, field.name) for field in dataclasses.fields(tracker)}
    nested = {name: part for name, part in parts.items() if dataclasses.is_dataclass(part)}
    own = [name for name in parts if name not in nested]
    return [
        _attributes(tracker, *own),
        *(register for part in nested.values() for register in _progress(part)),
    ]


def _contents(table: dict[Any, Any]) -> Register:
    def write(entries: dict[Any, Any]) -> None:
        table.clear()
        table.update(entries)

    return Register(table.copy, write)


def _scaler(scaler: Any) -> Register:
    # Not state_dict(), which waits for the device. The tensors are None until the first backward pass.
    def copies(tensors: Any) -> list[Any]:
        return [None if tensor is None else tensor.clone() for tensor in tensors]

    plain = _attributes(scaler, "_scale", "_growth_tracker")
    return Register(lambda: copies(plain.read()), lambda tensors: plain.write(copies(tensors)))


def _knobs_only(owner: object) -> frozenset[str]:
    knobs = bool | int | float | str | None
    return frozenset(name for name, value in vars(owner).items() if not isinstance(value, knobs))


class LightningSources:
    def __init__(self, trainer: Trainer, user_code: UserCode) -> None:
        self._trainer: Any = trainer
        self._user_code = user_code
        # Observers do not run again, so what they logged must outlast a replay.
        self.logged_by_observers: set[str] = set()

    def registers(self) -> list[Register]:
        trainer = self._trainer
        epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
        trackers = (
            trainer.fit_loop.epoch_progress,
            epoch_loop.batch_progress,
            epoch_loop.scheduler_progress,
            epoch_loop.automatic_optimization.optim_progress,
        )
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return [
            *(register for tracker in trackers for register in _progress(tracker)),
            _attributes(epoch_loop, "_batches_that_stepped"),
            _attributes(trainer.fit_loop, "max_batches"),
            _attributes(trainer, "accumulate_grad_batches", "gradient_clip_val", "should_stop"),
            _attributes(connector, "_first_loop_iter", "_current_fx"),
            *map(
                _contents,
                (connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics),
            ),
            *([_scaler(scaler)] if scaler is not None and scaler.is_enabled() else []),
        ]

    def followed_tables(self) -> list[Table]:
        trainer = self._trainer
        model = trainer.lightning_module
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        return [
            # Lightning replaces the tensors of a logged value, and never writes into them.
            Table("logged", trainer.fit_loop.epoch_loop._results, save_attributes, frozenset(self.logged_by_observers)),
            *(Table("group", group, Table.of("", model).save, frozenset({"params"})) for group in groups),
            *(Table.of("scheduler", config.scheduler) for config in trainer.lr_scheduler_configs),
            *(
                Table.of("metric", module, _METRIC_INTERNALS)
                for module in model.modules()
                if isinstance(module, Metric)
            ),
        ]

    def searched_tables(self) -> list[Table]:
        trainer = self._trainer
        modules = trainer.lightning_module.named_modules()
        return [
            *(
                Table.of(plain_name(name), module, _MODULE_INTERNALS if name else _LIGHTNING_INTERNALS)
                for name, module in modules
                if not isinstance(module, Metric)
            ),
            *(Table.of("optimizer", optimizer, _OPTIMIZER_INTERNALS) for optimizer in trainer.optimizers),
            *(
                Table.of(type(callback).__name__, callback, ("log", "log_dict"), rewind_flags=False)
                for callback in self._user_code.step_callbacks()
            ),
            # A step may read a number that such a callback sets between steps.
            *(
                Table(type(callback).__name__, vars(callback), save_plain, _knobs_only(callback), rewind_flags=False)
                for callback in self._user_code.gap_callbacks()
            ),
            *([Table.of("datamodule", trainer.datamodule, ("trainer",))] if trainer.datamodule else []),
        ]
