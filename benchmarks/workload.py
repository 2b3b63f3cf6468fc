"""The model, data and trainer that a benchmark runs, chosen on its command line."""

import argparse
import logging
import platform
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.finetune.pretrained import DEFAULT_MODEL
from lightning_llmft.finetune.tiny import byte_tokenizer

_SMALL = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 257}
# Random weights and a byte tokenizer, for machines that cannot download anything.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "random-gpt2-small": {"model_type": "gpt2", **_SMALL},
    "random-llama-small": {"model_type": "llama", "intermediate_size": 384, **_SMALL},
    "random-gpt2-124m": {"model_type": "gpt2"},
    "random-llama-1b": {
        "model_type": "llama",
        "num_hidden_layers": 22,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"a name, a folder, or {', '.join(RANDOM_MODELS)}")
    parser.add_argument("--text", default="pydoc_data")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--compile", action="store_true")


class Workload:
    def __init__(self, arguments: argparse.Namespace) -> None:
        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
        transformers_logging.disable_progress_bar()
        warnings.filterwarnings("ignore", module="lightning")
        self._arguments = arguments
        self._folder = tempfile.TemporaryDirectory()
        self._model = arguments.model
        if self._model in RANDOM_MODELS:
            torch.manual_seed(0)
            config = AutoConfig.for_model(**RANDOM_MODELS[self._model], bos_token_id=256, eos_token_id=256)
            self._model = str(Path(self._folder.name) / "model")
            AutoModelForCausalLM.from_config(config).save_pretrained(self._model)
            byte_tokenizer().save_pretrained(self._model)

    def build(self, callbacks: Sequence[Callback], steps: int, **options: Any) -> tuple[Trainer, CausalLM, TextData]:
        given = self._arguments
        seed_everything(0, verbose=False)
        module = CausalLM(self._model, learning_rate=given.learning_rate, lora_rank=given.lora_rank)
        if given.compile:
            module.model.compile()
        data = TextData(
            given.text, tokenizer=self._model, batch_size=given.batch_size, max_length=given.max_length, held_out=0
        )
        trainer = Trainer(
            accelerator=given.accelerator,
            devices=1,
            precision=given.precision,
            max_steps=steps,
            gradient_clip_val=1.0,
            limit_val_batches=0,
            callbacks=list(callbacks),
            default_root_dir=self._folder.name,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        return trainer, module, data

    def describe(self) -> str:
        given = self._arguments
        cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        lora = f" with LoRA rank {given.lora_rank}" if given.lora_rank else ""
        return (
            f"{given.model}{lora} on {Path(given.text).name}, {given.batch_size}×{given.max_length} tokens a step, "
            f"{given.precision}{', compiled' * given.compile}; "
            f"{cpu if given.accelerator == 'cpu' else torch.cuda.get_device_name()}, "
            f"torch {torch.__version__}"
        )
