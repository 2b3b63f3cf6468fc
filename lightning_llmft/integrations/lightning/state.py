"""The Python state of a Lightning fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_llmft.integrations.lightning.hooks import UserCode
from lightning_llmft.integrations.sources import (
    MODULE_INTERNALS,
    attributes,
    common_followed_tables,
    common_registers,
    common_searched_tables,
)
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.registers import Register
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import save_attributes, save_plain

_LIGHTNING_INTERNALS = MODULE_INTERNALS | frozenset(vars(LightningModule())) | {"log", "log_dict"}


def progress(tracker: Any) -> list[Register]:
    """Lightning's counters are nested dataclasses."""
    parts = {field.name: getattr(tracker, field.name) for field in dataclasses.fields(tracker)}
    nested = {name: part for name, part in parts.items() if dataclasses.is_dataclass(part)}
    own = [name for name in parts if name not in nested]
    return [
        attributes(tracker, *own),
        *(register for part in nested.values() for register in progress(part)),
    ]


def _contents(table: dict[Any, Any]) -> Register:
    def write(entries: dict[Any, Any]) -> None:
        table.clear()
        table.update(entries)

    return Register(table.copy, write)


def _knobs_only(owner: object) -> frozenset[str]:
    knobs = bool | int | float | str | None
    return frozenset(name for name, value in vars(owner).items() if not isinstance(value, knobs))


class LightningSources:
    def __init__(self, trainer: Trainer, user_code: UserCode, state: TrainingState, parallelism: Parallelism) -> None:
        self._state, self._parallelism = state, parallelism
        self._trainer: Any = trainer
        self._user_code = user_code
        # Observers do not run again, so what they logged must outlast a replay.
        self.logged_by_observers: set[str] = set()
        epoch_loop = self._trainer.fit_loop.epoch_loop
        trackers = (
            self._trainer.fit_loop.epoch_progress,
            epoch_loop.batch_progress,
            epoch_loop.scheduler_progress,
            epoch_loop.automatic_optimization.optim_progress,
        )
        self._counters = [register for tracker in trackers for register in progress(tracker)]
        if not (module := trainer.lightning_module).automatic_optimization:
            self._counters += progress(epoch_loop.manual_optimization.optim_step_progress)
            self._counters.append(attributes(module, "_param_requires_grad_state"))

    def registers(self) -> list[Register]:
        trainer = self._trainer
        epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return [
            *self._counters,
            attributes(epoch_loop, "_batches_that_stepped"),
            attributes(trainer.fit_loop, "max_batches"),
            attributes(trainer, "accumulate_grad_batches", "gradient_clip_val", "should_stop"),
            attributes(connector, "_first_loop_iter", "_current_fx"),
            *map(
                _contents,
                (connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics),
            ),
            *common_registers(self._parallelism, scaler),
        ]

    def followed_tables(self) -> list[Table]:
        trainer = self._trainer
        return [
            # Lightning replaces the tensors of a logged value, and never writes into them.
            Table("logged", trainer.fit_loop.epoch_loop._results, save_attributes, frozenset(self.logged_by_observers)),
            *common_followed_tables(self._state),
            *(Table.of("scheduler", config.scheduler) for config in trainer.lr_scheduler_configs),
        ]

    def user_functions(self) -> list[Callable[..., Any]]:
        return []

    def searched_tables(self) -> list[Table]:
        trainer = self._trainer
        return [
            *common_searched_tables(self._state, self._parallelism, _LIGHTNING_INTERNALS),
            *(
                Table.of(type(callback).__name__, callback, ("log", "log_dict"), rewind_flags=False)
                for callback in self._user_code.step_callbacks()
            ),
            # A step may read a number that such a callback sets between steps.
            *(
                Table(type(callback).__name__, vars(callback), save_plain, _knobs_only(callback), rewind_flags=False)
                for callback in self._user_code.between_step_callbacks()
            ),
            *([Table.of("datamodule", trainer.datamodule, ("trainer",))] if trainer.datamodule else []),
        ]
