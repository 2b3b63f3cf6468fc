"""The models and the text that the benchmarks of checksummed products share."""

import argparse
import copy
import platform

import torch
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification
from transformers.utils import logging

from lightning_llmft.finetune import TextData
from lightning_llmft.finetune.pretrained import load_model

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
RESNET = "microsoft/resnet-50"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parser_for(description: str) -> argparse.ArgumentParser:
    logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--text", default="pydoc_data")
    parser.add_argument("--device", default="cpu", type=torch.device)
    return parser


def language_model(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    return load_model(name).to(device, dtype).eval().requires_grad_(False)


def resnet(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[nn.Module, int]:
    """With the side of its images. "tiny" is a random one."""
    if name == "tiny":
        config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        model, side = ResNetForImageClassification(config), 32
    else:
        model, side = ResNetForImageClassification.from_pretrained(name), 224
    return model.to(device, dtype).eval().requires_grad_(False), side


def passages(name: str, source: str, length: int, device: torch.device) -> list[torch.Tensor]:
    """Each is a batch of one."""
    batches = TextData(source, tokenizer=name, batch_size=1, max_length=length, held_out=0).train_dataloader()
    return [batch["input_ids"].to(device) for batch in batches if batch["input_ids"].numel() == length]


def sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def hardware(device: torch.device) -> str:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}, torch {torch.__version__}"
