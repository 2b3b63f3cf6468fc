"""``llmft fit --config recipes/gpt2.yaml``: LightningCLI around CausalLM and TextData."""

import contextlib
import functools
import os
import re
import shlex
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_llmft import DualRecovery, IOProfiler
from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.callbacks.base import find_callback
from lightning_llmft.cli.config_parser import ConfigParser, check_values
from lightning_llmft.cli.launch import fit_to_launcher, is_child_of_lightning, noting_own_errors
from lightning_llmft.cli.output import new_run_folder, without_noise
from lightning_llmft.cli.resume import check_checkpoint, check_index, newest_of_unfinished, note_run, plain_values_only
from lightning_llmft.errors import ConfigurationError, UnrecoverableFault
from lightning_llmft.files.yaml_files import naming_lines
from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.integrations.lightning.private import fit_without_unpickling
from lightning_llmft.integrations.lightning.restarts import ChosenStart
from lightning_llmft.integrations.lightning.stopping import SaveOnSignal, Stopped
from lightning_llmft.io.schema import FOLDER_VARIABLE
from lightning_llmft.recovery.strikes import STRIKE_LOG_NAME

_LATE_COMPLAINTS = "`val_check_interval`|only supported on CUDA"


def run(argv: list[str]) -> int:
    with noting_own_errors():
        return _run(argv)


def _run(argv: list[str]) -> int:
    configs: list[Path] = []
    options = [word[2:].split("=")[0] for word in argv if word.startswith("--")]
    with without_noise():
        with naming_lines(configs, overridden=options):
            cli = _RecipeCLI(argv, configs)
        try:
            with contextlib.closing(SaveOnSignal(cli.folder / "checkpoints")) as stop:
                cli.fit(stop)
        except Stopped as stopped:
            if cli.trainer.is_global_zero:
                saved = f"Saved and verified {stopped.checkpoint}" if stopped.checkpoint else "Nothing new was saved"
                print(f"Stopped by {stopped.number.name} before step {cli.trainer.global_step}. {saved}.")
                print("To go on, repeat the command.", flush=True)
            return 0 if is_child_of_lightning() else 128 + stopped.number
        except UnrecoverableFault as error:
            if cli.trainer.is_global_zero:
                raise
            return 0 if is_child_of_lightning() else error.exit_code
    return 0


class _RecipeCLI(LightningCLI):
    def __init__(self, argv: list[str], configs: list[Path]) -> None:
        # For `llmft io trace`. Made first, so that its setup includes loading the model.
        self._profiler = IOProfiler(traced) if (traced := os.environ.get(FOLDER_VARIABLE)) else None
        super().__init__(
            CausalLM,
            TextData,
            args=argv,
            run=False,
            parser_class=ConfigParser,
            parser_kwargs={"prog": "llmft fit", "description": "Fine-tunes a causal language model.", "files": configs},
            trainer_defaults={"devices": 1, "num_sanity_val_steps": 0, "log_every_n_steps": 1},
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--out", type=str | None, default="runs/fit", help="Each run writes to a new folder in this one."
        )
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume from.")
        parser.add_argument(
            "--resume", type=bool, default=True, help="Go on with an unfinished run in `out` that has the same config."
        )
        parser.link_arguments("model.model", "data.tokenizer")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:
            raise ConfigurationError("The config is not UTF-8 text. Save it as UTF-8.") from error

    def _set_seed(self) -> None:
        if not isinstance(seed := self.config.seed_everything, bool):
            with Problems("llmft fit") as problems:
                problems.integer("seed_everything", seed, 0, maximum=2**32 - 1)
        super()._set_seed()

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        check_values(self.config)
        fit_to_launcher(trainer)
        if trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
            trainer.max_epochs = 1  # Lightning's own default is a thousand.
        if self.config.ckpt_path is not None:
            check_checkpoint(Path(self.config.ckpt_path), trainer.max_steps)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # jsonargparse buries a callback's own complaint in a page about types.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, ConfigurationError):
                cause = cause.__cause__
            raise cause or error from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.datamodule.setup()  # Bad data should not leave a folder behind.
        out = self.out = user_path(str(self.config.out))
        # The other ranks learn the paths that they need from rank 0.
        self.folder = new_run_folder(out) if getattr(rank_zero_only, "rank", 0) == 0 else out
        kwargs["default_root_dir"] = self.folder
        if self.config.trainer.logger in (None, True):
            kwargs["logger"] = CSVLogger(self.folder, name="", version="")
        try:
            return super().instantiate_trainer(**kwargs)
        except (MisconfigurationException, ValueError, RuntimeError, ImportError) as error:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
            raise ConfigurationError(f"trainer: {error}") from error

    def fit(self, stop: SaveOnSignal) -> None:
        trainer = self.trainer
        final = _FinalCheckpoint(self.folder / "checkpoints")
        if trainer.checkpoint_callback:
            trainer.callbacks.append(final)  # type: ignore[attr-defined]
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, DualRecovery):  # each restart has a folder of its own
                callback.strike_log = callback.strike_log or self.out / STRIKE_LOG_NAME
        if getattr(rank_zero_only, "rank", 0) == 0:
            self.parser.save(self.config, self.folder / "config.yaml", multifile=False)
            note_run(self.folder, self.datamodule._digest(), finished=False)
            print(f"This run is written to {self.folder}")
        if self._profiler and not find_callback(trainer, IOProfiler):
            trainer.callbacks.append(self._profiler)  # type: ignore[attr-defined]
        start = ChosenStart(functools.partial(_start, self.folder, self.config.ckpt_path, self.config.resume))
        trainer.callbacks += [start, stop]  # type: ignore[attr-defined]
        try:
            is_sharded = isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)
            with plain_values_only() if is_sharded else contextlib.nullcontext():
                fit_without_unpickling(trainer, self.model, self.datamodule)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            # Lightning checks some settings only once it has the data, and two with a bare error.
            if isinstance(error, MisconfigurationException) or re.search(_LATE_COMPLAINTS, str(error)):
                raise ConfigurationError(f"trainer: {str(error).strip()}") from error
            raise
        # Under its name only once it is whole, since it marks the run as finished.
        self.model.save_pretrained(self.folder / "model.partial")
        if trainer.is_global_zero:
            (self.folder / "model.partial").rename(self.folder / "model")
            note_run(self.folder, self.datamodule._digest(), finished=True)
            print(f"Saved the model after step {trainer.global_step} in {self.folder / 'model'}")
            if final.path:
                print(f"To go on, raise the limit on steps and add: --ckpt_path {shlex.quote(final.path)}")
        if torch.distributed.is_initialized():
            trainer.strategy.barrier()  # a launcher may end the job when the first rank leaves


def _start(run: Path, named: str | None, resume: bool) -> Path | None:
    if resume and (found := newest_of_unfinished(run)):
        check_index(found)
        print(f"Going on with an unfinished run, from {found}. To start afresh, add: --resume false", flush=True)
        return found
    return None if named is None else Path(named)


class _FinalCheckpoint(Checkpoint):
    """ModelCheckpoint saves at validation, and so misses the last step of a run that ends between two."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.path = ""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        if not (out_of_steps or trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs):
            return
        name = f"epoch={trainer.current_epoch}-step={trainer.global_step}.ckpt"
        self.path = getattr(trainer.checkpoint_callback, "best_model_path", "")
        if Path(self.path).name != name:
            self.path = trainer.strategy.broadcast(str(self._folder / name))
            trainer.save_checkpoint(self.path, weights_only=False)
