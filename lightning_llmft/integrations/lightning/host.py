"""A Trainer as the callbacks see it, from `lightning.pytorch` or from `pytorch_lightning`."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer

from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.integrations.host import local_folder
from lightning_llmft.integrations.lightning.private import require_private_names
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def own_module(trainer: Trainer, name: str = "") -> Any:
    """A module of the package that this Trainer comes from. The two have the same code and different classes."""
    package = "lightning.pytorch" if isinstance(trainer, Trainer) else "pytorch_lightning"
    return import_module(f"{package}.{name}".rstrip("."))


def require_known_strategy(trainer: Trainer) -> None:
    """And a Lightning that has all that the adapter uses."""
    require_private_names(trainer)
    strategies, strategy = own_module(trainer, "strategies"), trainer.strategy
    known = isinstance(strategy, tuple(getattr(strategies, name) for name in _STRATEGIES))
    if not known or isinstance(strategy, strategies.XLAStrategy):
        raise UnsupportedSetup(
            f"lightning_llmft does not support {type(strategy).__name__}. Use one device, DDP, FSDP, DeepSpeed or "
            "ModelParallelStrategy."
        )


def on_teardown(trainer: Trainer, action: Callable[[], None]) -> None:
    """Runs ``action`` when the fit ends. Unlike the `teardown` hook, also after an error and its checkpoint."""

    def tear_down(original: Callable[[], None]) -> None:
        unwrap()
        try:
            action()
        finally:
            original()

    unwrap = wrap(trainer, "_teardown", tear_down)


def collectives_of(trainer: Trainer) -> Collectives:
    return Collectives(trainer.strategy.root_device, trainer.world_size)


def parallelism_of(trainer: Trainer) -> Parallelism:
    return Parallelism(trainer.lightning_module, trainer.strategy.model, trainer.world_size)


class LightningHost:
    """Every rank must make one, since the Trainer broadcasts its folder."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self.collectives = collectives_of(trainer)
        self.folder = local_folder(trainer.log_dir or trainer.default_root_dir)
        self.root = self.folder if "://" in trainer.default_root_dir else local_folder(trainer.default_root_dir)

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def _logger_step(self) -> int:
        """The step under which Lightning's loggers file what happens now."""
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped

    @property
    def is_logging_step(self) -> bool:
        every = self._trainer.log_every_n_steps
        return bool(every) and (self._logger_step + 1) % every == 0

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        # Not through `self.log`, which would wait for the next logging step and change `logged_metrics`.
        for logger in () if self._trainer.interrupted else self._trainer.loggers:  # else they are closed already
            logger.log_metrics(dict(metrics), step=self._logger_step)
            logger.save()
