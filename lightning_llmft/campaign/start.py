"""The checkpoint from which a campaign's clean run starts."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft.arguments import user_path
from lightning_llmft.campaign.plain_model import PlainModel
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.text import listed


class Start(Callback):
    """Loads the weights, and the optimizer's and schedulers' state if the file has them. Steps count from 0."""

    def __init__(self, path: str) -> None:
        self._path = user_path(path)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self._read()
        if "state_dict" in saved:
            pl_module.on_load_checkpoint(saved)
        weights = saved.get("state_dict", saved)
        model: torch.nn.Module = pl_module
        if isinstance(pl_module, PlainModel) and weights.keys().isdisjoint(pl_module.state_dict()):
            model = pl_module.model
        self._load_weights(model, weights)
        try:
            for optimizer, state in zip(trainer.optimizers, saved.get("optimizer_states", ()), strict=False):
                optimizer.load_state_dict(state)
            for config, state in zip(trainer.lr_scheduler_configs, saved.get("lr_schedulers", ()), strict=False):
                config.scheduler.load_state_dict(state)
        except (KeyError, ValueError) as error:
            raise ConfigurationError(f"`checkpoint`: {self._path} is from another optimizer: {error}") from error

    def _read(self) -> dict[str, Any]:
        try:
            if self._path.suffix == ".safetensors":
                from safetensors.torch import load_file

                return load_file(self._path)
            saved = torch.load(self._path, map_location="cpu", weights_only=True)
        except Exception:  # what a damaged file raises depends on where it is damaged
            saved = None
        if not isinstance(saved, dict):
            raise ConfigurationError(
                f"`checkpoint`: {self._path} is damaged, or holds objects that only unpickling could load. Give a "
                "Lightning checkpoint or a state dict that loads with weights_only=True, or a .safetensors file."
            )
        return saved

    def _load_weights(self, model: torch.nn.Module, weights: dict[str, Any]) -> None:
        try:
            missing, unexpected = model.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise ConfigurationError(f"`checkpoint`: {self._path} does not fit the model: {error}") from error
        # Safetensors keeps one name of each tied tensor.
        own = model.state_dict(keep_vars=True)
        loaded = {id(tensor) for name, tensor in own.items() if name in weights}
        missing = [name for name in missing if id(own[name]) not in loaded]
        if missing or unexpected:
            raise ConfigurationError(
                f"`checkpoint`: {self._path} does not fit the model. It lacks: {listed(missing) or 'nothing'}. "
                f"The model lacks: {listed(unexpected) or 'nothing'}."
            )
