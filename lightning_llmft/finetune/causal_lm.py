"""A LightningModule that fine-tunes a Hugging Face causal language model."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.finetune.batches import IGNORED, Batch
from lightning_llmft.finetune.pretrained import DEFAULT_MODEL, load_model, load_tokenizer
from lightning_llmft.finetune.text_data import TextData
from lightning_llmft.pytorch.collectives import Collectives

_ADAPTER = "default"


class CausalLM(LightningModule):
    """Fine-tunes a causal language model with AdamW.

    Logs ``train_loss`` and ``val_loss``, both in nats per labelled token.

    Args:
        model: A Hugging Face name, a folder, or "tiny", "tiny-llama" or "tiny-mixtral" for a random two-layer model.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's decay of matrices. Biases and norms are not decayed.
        warmup_steps: Optimizer steps over which the learning rate rises to its peak.
        decay_steps: Optimizer steps after the warm-up over which it falls to a tenth. 0 keeps it constant.
        lora_rank: The rank of LoRA adapters on every linear layer. 0 trains all weights.
        activation_checkpointing: Recompute activations in the backward pass, to save memory.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        learning_rate: float = 5e-5,
        weight_decay: float = 0.01,
        warmup_steps: int = 10,
        decay_steps: int = 0,
        lora_rank: int = 0,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        with Problems("CausalLM") as problems:
            problems.positive("learning_rate", learning_rate, maximum=1)
            problems.require(
                isinstance(weight_decay, int | float) and 0 <= weight_decay < math.inf,
                f"`weight_decay` must be a number of at least 0, got {weight_decay!r}",
            )
            problems.integer("warmup_steps", warmup_steps, 0)
            problems.integer("decay_steps", decay_steps, 0)
            problems.integer("lora_rank", lora_rank, 0)
        model = str(model)  # A Path among the hyperparameters would not load with weights_only=True.
        self.save_hyperparameters()
        self._random_state: dict[str, torch.Tensor] = {}

        self.model = load_model(model)
        self.tokenizer = load_tokenizer(model)
        # transformers infers the loss from the class name, and warns about GPT-2's.
        self.model.loss_type = "ForCausalLM"
        if activation_checkpointing:
            if not self.model.supports_gradient_checkpointing:
                raise ConfigurationError(f"CausalLM: {model!r} does not support `activation_checkpointing`.")
            # transformers renamed the method within the supported range of versions.
            enable = getattr(self.model, "activation_checkpointing_enable", None)
            (enable or self.model.gradient_checkpointing_enable)()
        if lora_rank:
            _add_adapters(self.model, lora_rank)
        # from_pretrained leaves dropout off, and Lightning keeps the mode that it finds.
        self.model.train()

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, TextData):
            return
        name = self.hparams["model"]
        context = getattr(self.model.config, "max_position_embeddings", math.inf)
        with Problems("TextData") as problems:
            problems.require(
                data.max_length <= context,
                f"`max_length` is {data.max_length}, but {name!r} reads at most {context} tokens",
            )
            problems.require(
                data.tokenizer.get_vocab() == self.tokenizer.get_vocab(),
                f"`tokenizer` is not the model's: pass tokenizer={name!r}",
            )

    def configure_model(self) -> None:
        if self.device_mesh is not None:  # under ModelParallelStrategy
            _shard(self.model, self.device_mesh)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The mean loss over the batch's labelled tokens."""
        return self.model(**batch, use_cache=False).loss

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        loss = self(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        # Lightning weights the mean by `batch_size`, so counting tokens makes it independent of batching.
        tokens = int((batch["labels"][:, 1:] != IGNORED).sum())
        self.log("val_loss", self(batch), prog_bar=True, batch_size=tokens, sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": self.hparams["weight_decay"]},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW([g for g in groups if g["params"]], lr=self.hparams["learning_rate"])
        warmup, decay = self.hparams["warmup_steps"], self.hparams["decay_steps"]

        def share_of_peak(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            progress = min((step - warmup) / decay, 1) if decay else 0
            return 0.55 + 0.45 * math.cos(math.pi * progress)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning does not save the RNG, without which dropout differs after a resume.
        checkpoint["random_state"] = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            checkpoint["random_state"]["cuda"] = torch.cuda.get_rng_state(self.device)
        if self.trainer.world_size > 1:  # batches of other lengths draw other amounts
            collectives = Collectives(self.device, self.trainer.world_size)
            checkpoint["random_states"] = collectives.gather(checkpoint["random_state"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("hyper_parameters", {})
        if "state_dict" in checkpoint and _shapes(checkpoint["state_dict"]) != _shapes(self.state_dict()):
            raise ConfigurationError(
                f"The checkpoint holds model {saved.get('model')!r} with lora_rank {saved.get('lora_rank')}, "
                f"not {self.hparams['model']!r} with lora_rank {self.hparams['lora_rank']}."
            )
        # load_from_checkpoint has no trainer: it starts a new run, which follows the caller's seed.
        if self._trainer is not None:
            states = checkpoint.get("random_states") or [checkpoint.get("random_state", {})]
            self._random_state = states[self.global_rank % len(states)]

    def on_train_start(self) -> None:
        state, self._random_state = self._random_state, {}
        if "cpu" in state:
            torch.set_rng_state(state["cpu"].cpu())
        if "cuda" in state and self.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"].cpu(), self.device)

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes the model, with any adapters merged, and its tokenizer into a new or empty folder.

        After a fit on several ranks, rank 0 writes. If the weights are sharded, every rank must call this.
        """
        strategy = self._trainer.strategy if self._trainer else None
        if getattr(strategy, "zero_stage_3", False):
            raise ConfigurationError("Under ZeRO 3 the weights are in the last checkpoint: run its zero_to_fp32.py.")
        if strategy and isinstance(strategy, FSDPStrategy | ModelParallelStrategy):
            assert strategy.model is not None
            on_rank_0 = StateDictOptions(full_state_dict=True, cpu_offload=True)
            whole = get_model_state_dict(strategy.model, options=on_rank_0)
            if self.global_rank == 0:
                unsharded = CausalLM(self.hparams["model"], lora_rank=self.hparams["lora_rank"])
                unsharded.load_state_dict(whole)
                unsharded.save_pretrained(folder)
            return
        if self.global_rank != 0:
            return
        folder = user_path(folder)
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigurationError(f"{folder} exists already. Save the model in a new or empty folder.")
        weights = _merged_weights(self.model) if self.hparams["lora_rank"] else None
        self.model.save_pretrained(folder, state_dict=weights)
        self.tokenizer.save_pretrained(folder)


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _add_adapters(model: PreTrainedModel, rank: int) -> None:
    """Freezes the model and adapts every linear layer but the output head, in place."""
    from peft import LoraConfig, inject_adapter_in_model  # slow to import

    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        # GPT-2 stores its matrices transposed.
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    inject_adapter_in_model(config, model, _ADAPTER)


@torch.no_grad()
def _merged_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The state dict of the plain architecture.

    peft's own merge edits the live weights, and unmerging does not give the same bits back.
    """
    from peft.tuners import lora

    weights = {
        key.replace(".base_layer.", "."): tensor for key, tensor in model.state_dict().items() if ".lora_" not in key
    }
    for name, module in model.named_modules():
        if isinstance(module, lora.Linear):
            base = weights[f"{name}.weight"]
            weights[f"{name}.weight"] = (base + module.get_delta_weight(_ADAPTER)).to(base.dtype)
    return weights


def _shard(model: Any, mesh: Any) -> None:
    """Each decoder layer is a unit, and the rest of the model is one."""
    if isinstance(model, FSDPModule):
        return
    if mesh["tensor_parallel"].size() > 1:
        raise ConfigurationError(
            "CausalLM shards with FSDP2 alone. Pass ModelParallelStrategy(tensor_parallel_size=1)."
        )
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    for unit in (*layers, model):
        fully_shard(unit, mesh=mesh["data_parallel"])
