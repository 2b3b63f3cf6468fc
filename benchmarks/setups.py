"""A Llama with random weights, trained as users do: under Lightning, and under transformers' Trainer as TRL extends it.

Nothing is downloaded, and only the library's public names are used, so these also run against an earlier release.
"""

import logging
import platform
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as lightning
import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.turns import LightningRun, Run, TransformersRun
from lightning_llmft import DualRecovery, FaultDetector, FeatureExtractor, attach

# The detector's model scores from step 12, and the self-test is in the first.
WARM_UP = 15
# As in sdcguard's README.
_SDCGUARD_EVERY = 20
_MOST_ROWS = 200_000


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The defaults are the host-bound step: so little arithmetic that only the host's work shows, as it does on a GPU.

    Attributes:
        framework: ``lightning``, ``trainer`` for transformers' own, or ``trl`` for a subclass of that like TRL's.
        lora_rank: 0 trains every weight.
        biases: Gives each product one, for more weights in as many layers.
    """

    framework: str = "lightning"
    layers: int = 24
    width: int = 32
    mlp_width: int = 64
    heads: int = 4
    key_value_heads: int = 4
    vocabulary: int = 256
    biases: bool = False
    rows: int = 1
    length: int = 16
    lora_rank: int = 0
    accumulation: int = 1
    learning_rate: float = 1e-4
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        lora = f", LoRA rank {self.lora_rank}" if self.lora_rank else ""
        return (
            f"{_FRAMEWORKS[self.framework]}: {self.layers}-layer Llama of width {self.width}{lora}, "
            f"{self.accumulation} × {self.rows} × {self.length} tokens a step, {str(self.dtype).removeprefix('torch.')}"
        )

    def model(self) -> torch.nn.Module:
        config = transformers.LlamaConfig(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            vocab_size=self.vocabulary,
            attention_bias=self.biases,
            mlp_bias=self.biases,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        if not self.lora_rank:
            return model.train()
        import peft

        adapters = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapters).train()

    def run(self, protection: Sequence[Any] = (), others: Sequence[Any] = ()) -> Run:
        """``protection`` holds this library's callbacks, and ``others`` the framework's."""
        _quieten()
        folder = tempfile.TemporaryDirectory()
        build = self._lightning if self.framework == "lightning" else self._transformers
        run = build(list(protection), list(others), folder.name)
        run.folder = folder  # removed with the run
        return run

    def sdcguard(self) -> list[Any]:
        if self.framework == "lightning":
            return [SDCGuarding()]
        from sdcguard.hf import SDCGuardCallback

        return [SDCGuardCallback(every=_SDCGUARD_EVERY)]

    def _lightning(self, protection: list[Any], others: list[Any], folder: str) -> Run:
        trainer = lightning.Trainer(
            accelerator=self.device,
            devices=1,
            max_epochs=1,
            accumulate_grad_batches=self.accumulation,
            callbacks=protection + others,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = LanguageModel(self.model(), self.learning_rate)
        return LightningRun(trainer, module, DataLoader(Counting(self.vocabulary, self.length), self.rows))

    def _transformers(self, protection: list[Any], others: list[Any], folder: str) -> Run:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=self.rows,
            gradient_accumulation_steps=self.accumulation,
            learning_rate=self.learning_rate,
            lr_scheduler_type="constant",
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            use_cpu=self.device == "cpu",
            dataloader_pin_memory=False,
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or the Trainer spreads the batch over a host's GPUs
        kind = TrainerLikeTRL if self.framework == "trl" else transformers.Trainer
        trainer = kind(self.model(), arguments, train_dataset=Counting(self.vocabulary, self.length), callbacks=others)
        trainer.remove_callback(transformers.PrinterCallback)
        run = TransformersRun(trainer)
        if protection:
            attach(trainer, protection)
        return run


_FRAMEWORKS = {"lightning": "Lightning", "trainer": "Trainer", "trl": "Trainer subclass"}
HOST_BOUND = {"lightning": Setup(), "trl": Setup(framework="trl", lora_rank=8, accumulation=4)}
SMALL_MODEL = Setup(layers=4, width=128, mlp_width=384, rows=8, length=256)


def protection(**recovery: Any) -> list[Any]:
    """The closed loop with its defaults. ``recovery`` goes to ``DualRecovery``."""
    return [FeatureExtractor(), FaultDetector(verbose=False), DualRecovery(**recovery)]


def counts_of(callbacks: Sequence[Any]) -> Counter[str]:
    """The steps, seconds, snapshots and replays so far, by the count of the detector among ``callbacks``."""
    return Counter(next(one for one in callbacks if isinstance(one, FaultDetector)).state_dict()["counts"])


def hardware(device: str = "cpu") -> str:
    cpu = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    return f"{cpu if device == 'cpu' else torch.cuda.get_device_name()}, torch {torch.__version__}"


def _quieten() -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="lightning\\.")


class Counting(Dataset):
    """Counting in random strides, which can be learnt but not to a loss of 0."""

    def __init__(self, vocabulary: int, length: int) -> None:
        generator = torch.Generator().manual_seed(0)
        strides = torch.randint(1, 4, (4096, length), generator=generator)
        self._rows = (torch.randint(vocabulary, (4096, 1), generator=generator) + strides.cumsum(1)) % vocabulary

    def __len__(self) -> int:
        return _MOST_ROWS

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self._rows[index % len(self._rows)]
        return {"input_ids": row, "labels": row}


class LanguageModel(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Fused, like the Trainer's. On a CPU the default loops over the weights, which would flatter every ratio.
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.AdamW(trained, lr=self.learning_rate, fused=True)


class TrainerLikeTRL(transformers.Trainer):
    """Overrides what TRL's SFTTrainer does, and like it reads a metric from the device in every micro-batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._total_train_tokens = 0
        self._offloading = nullcontext()

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._offloading:
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs["labels"]
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, num_items_in_batch=num_items_in_batch)
        correct = outputs.logits[:, :-1].argmax(-1) == labels[:, 1:]
        self._metrics["mean_token_accuracy"].append(correct.float().mean().item())
        self._total_train_tokens += labels.numel()
        self._metrics["num_tokens"] = [self._total_train_tokens]
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.update({name: sum(values) / len(values) for name, values in self._metrics.items()})
        super().log(logs, start_time)
        self._metrics.clear()


class SDCGuarding(lightning.Callback):
    """sdcguard has no callback for Lightning. This does what the one for transformers does."""

    def __init__(self) -> None:
        from sdcguard import SDCGuard

        self._guard, self._step = SDCGuard(every=_SDCGUARD_EVERY), ExitStack()

    def on_train_start(self, trainer: lightning.Trainer, module: torch.nn.Module) -> None:
        self._guard.protect(module)

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: object) -> None:
        self._step.enter_context(self._guard.on_step(trainer.global_step))

    def on_before_optimizer_step(self, *_: object) -> None:
        self._step.close()

    def on_train_end(self, *_: object) -> None:
        self._guard.unprotect()
