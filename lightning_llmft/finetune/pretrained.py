"""Loads models and tokenizers by name or folder, without running or unpickling anything in them."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.finetune.tiny import TINY_MODELS, byte_tokenizer, tiny_model

DEFAULT_MODEL = "distilbert/distilgpt2"

_CHOICES = (
    f"Give a Hugging Face name such as {DEFAULT_MODEL!r}, a folder written by save_pretrained with "
    f"safetensors weights, or {' or '.join(map(repr, TINY_MODELS))}."
)


def load_model(name: str) -> PreTrainedModel:
    if name in TINY_MODELS:
        return tiny_model(name)
    with _loading("model", name) as location:
        return AutoModelForCausalLM.from_pretrained(
            location, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    if name in TINY_MODELS:
        return byte_tokenizer()
    with _loading("tokenizer", name) as location:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        # For a folder with no tokenizer files, transformers builds a tokenizer that drops all text.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        if not tokenizer.is_fast:
            raise ValueError("it has no tokenizer.json, which masking the prompts needs")
        if tokenizer.eos_token_id is None:
            raise ValueError("it has no end-of-text token, so it is not a causal language model's")
    return tokenizer


@contextmanager
def _loading(what: str, name: str) -> Iterator[str]:
    folder = user_path(name)
    try:
        if not (folder.is_dir() or could_be_hub_name(name)):
            raise FileNotFoundError("there is no such folder")
        yield str(folder) if folder.is_dir() else name
    except Exception as error:  # The hub, safetensors and tokenizers share no narrower base class.
        raise ConfigurationError(f"Cannot load the {what} {name!r}: {first_line(error)}. {_CHOICES}") from error


def cache_argument(model: Any) -> str:
    """Later releases of transformers have renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def could_be_hub_name(name: str) -> bool:
    """False for what can only be a path, so that a mistyped path is not looked up on the network."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII) is not None and not Path(name).is_file()


def first_line(error: BaseException) -> str:
    """The cause in a library's error, without the pages of advice that follow it."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
