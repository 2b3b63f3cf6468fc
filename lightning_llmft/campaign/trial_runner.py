"""The plan's recipe inside a worker: builds it, and trains it from the start or from a fork."""

import gc
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision

from lightning_llmft.arguments import suggestion
from lightning_llmft.campaign.plan import METRIC, Plan, build
from lightning_llmft.campaign.recipe import Feed, PlainModel, Start, seed_generators
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.integrations.lightning.data import BatchDraw
from lightning_llmft.integrations.lightning.private import fit_without_unpickling


@dataclass(frozen=True)
class Fork:
    """A checkpoint of the clean run, and the number of batches that it had seen."""

    path: Path
    position: int


class TrialRunner:
    def __init__(self, plan: Plan, device: str, scratch: Path) -> None:
        self.plan = plan
        self._device, self._scratch = torch.device(device), scratch
        if self._device.type == "cuda" and (self._device.index or 0) >= torch.cuda.device_count():
            raise ConfigurationError(f"`devices` has {device}, but PyTorch sees {torch.cuda.device_count()} GPUs")
        self._datamodule: LightningDataModule | None = None
        self._length = {"max_steps": plan.last_step, "max_epochs": plan.last_step}
        self.batches = self._draw_batches()
        self._length = self._length_of_runs()

    def _length_of_runs(self) -> dict[str, int]:
        """Schedules read either limit, so the one that the plan leaves open follows from the other."""
        given, last_step = self.plan.trainer, self.plan.last_step
        epoch = math.ceil(len(self.feed()) / given.get("accumulate_grad_batches", 1))
        if "max_epochs" not in given:
            steps = given.get("max_steps", last_step)
            return {"max_steps": steps, "max_epochs": math.ceil(steps / epoch)}
        if given["max_epochs"] * epoch < last_step:
            raise ConfigurationError(f"`trainer.max_epochs` must be at least {math.ceil(last_step / epoch)}")
        return {"max_steps": given["max_epochs"] * epoch}

    def _draw_batches(self) -> BatchDraw:
        plan, module = self.plan, self.module()
        data = build(plan.data) if plan.data else None
        sources: dict[str, Any]
        if isinstance(data, LightningDataModule):
            self._datamodule, sources = data, {"datamodule": data}
        elif isinstance(data, tuple | list) and len(data) == 2:
            sources = {"train_dataloaders": data[0], "val_dataloaders": data[1]}
        elif data is None and type(module).train_dataloader is LightningModule.train_dataloader:
            raise ConfigurationError("`data` is missing, and the model has no `train_dataloader`")
        else:
            sources = {"train_dataloaders": data}
        count = plan.last_step * plan.trainer.get("accumulate_grad_batches", 1)
        draw = BatchDraw(count, plan.trainer.get("limit_val_batches") if plan.full_trials else 0)
        seed_generators(f"{plan.seed}/data")
        draw.run(self._trainer("32-true", [draw], limit_val_batches=1.0), module, **sources)
        if len(draw.training) < count:
            raise ConfigurationError(f"`data` gave {len(draw.training):,} training batches, and {count:,} are needed")
        if plan.full_trials and not any(draw.held_out):
            raise ConfigurationError(
                "`full_trials` needs held-out data and a `validation_step`. `data` may be a LightningDataModule "
                "with a `val_dataloader`, or a function that returns a training and a held-out loader"
            )
        if self._datamodule is not None:
            # It stays attached for its transfer hooks and attributes, but has done its work.
            vars(self._datamodule).update(prepare_data=lambda: None, setup=lambda stage: None)
        return draw

    def module(self) -> LightningModule:
        """A new one for every run, so that no trial can leave anything to the next."""
        plan = self.plan
        gc.collect()  # a Trainer and its module refer to each other, so the last run's state may still be there
        seed_generators(f"{plan.seed}/model")
        model = build(plan.model)
        if isinstance(model, LightningModule):
            if plan.optimizer or plan.loss:
                raise ConfigurationError("`model` is a LightningModule, which has its own `optimizer` and `loss`")
            if not model.automatic_optimization:
                raise ConfigurationError("`model` uses manual optimization; a campaign needs automatic optimization")
            return model
        if not isinstance(model, torch.nn.Module):
            raise ConfigurationError(f"`model` gave a {type(model).__name__}, not a LightningModule or an nn.Module")
        if not (plan.optimizer and plan.loss):
            raise ConfigurationError("`model` is no lightning.pytorch.LightningModule, so give `optimizer` and `loss`")
        return PlainModel(model, plan.optimizer, plan.loss, plan.metric)

    def feed(self, fork: Fork | None = None) -> Feed:
        batches = self.batches.training
        # One more, so that the end of the last run is not taken for the end of an epoch.
        length = self.batches.epoch_length or len(batches) + 1
        return Feed(batches, length, self.plan.seed, fork.position if fork else 0)

    def fit(
        self,
        module: LightningModule,
        precision: str,
        callbacks: Sequence[Callback],
        fork: Fork | None = None,
        feed: Feed | None = None,
    ) -> None:
        """Runs until a callback sets ``should_stop``. The limits are the same in every run, for schedules."""
        plan, loader = self.plan, (feed or self.feed(fork)).loader()
        recipe = [build(spec) for spec in plan.trainer.get("callbacks", ())]
        if plan.checkpoint and not fork:
            recipe.insert(0, Start(plan.checkpoint))
        sources: dict[str, Any] = {"train_dataloaders": loader}
        if self._datamodule is not None:
            vars(self._datamodule)["train_dataloader"] = lambda: loader
            sources = {"datamodule": self._datamodule}
        # A protected run that stops leaves a checkpoint there.
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            trainer = self._trainer(precision, [*recipe, *callbacks], default_root_dir=folder, limit_val_batches=0)
            fit_without_unpickling(trainer, module, **sources, ckpt_path=fork.path if fork else None)

    def held_out(self, module: LightningModule, precision: str) -> float:
        loaders = [Feed(batches, len(batches), self.plan.seed).loader() for batches in self.batches.held_out]
        # As for validation within a fit. A second `setup` could replace layers that have been trained.
        vars(module).update(prepare_data=lambda: None, setup=lambda stage: None, configure_model=lambda: None)
        sources: dict[str, Any] = {"dataloaders": loaders}
        if self._datamodule is not None:
            vars(self._datamodule)["val_dataloader"] = lambda: loaders
            sources = {"datamodule": self._datamodule}
        logged = self._trainer(precision, [], limit_val_batches=1.0).validate(module, **sources, verbose=False)
        metrics = {name: value for one in logged for name, value in one.items()}
        name = METRIC if isinstance(module, PlainModel) else self.plan.metric or METRIC
        if name not in metrics:
            known = ", ".join(metrics) or "nothing"
            raise ConfigurationError(f"`metric` is {name!r}{suggestion(name, metrics)}, but validation logs {known}")
        return float(metrics[name])

    def _trainer(self, precision: str, callbacks: list[Callback], **overrides: Any) -> Trainer:
        on_gpu = self._device.type == "cuda"
        options: dict[str, Any] = {
            "precision": precision,
            # Or Lightning would take a SLURM job's tasks for the ranks of this run.
            "plugins": [LightningEnvironment()],
            **self._length,
            "deterministic": on_gpu,
            "default_root_dir": self._scratch,
        }
        if precision == "16-mixed" and not on_gpu:  # Lightning would fall back to bf16
            options["plugins"].append(MixedPrecision(options.pop("precision"), "cpu", torch.amp.GradScaler("cpu")))
        options |= self.plan.trainer | overrides
        options["callbacks"] = callbacks
        return Trainer(
            **options,
            accelerator=self._device.type,
            devices=[self._device.index or 0] if on_gpu else 1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
