"""Two-layer random models and a byte tokenizer, for trials that download nothing."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

_END_OF_TEXT = 256
_CONTEXT = 512

TINY_MODELS: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "gpt2"},
    "tiny-llama": {"model_type": "llama", "intermediate_size": 128, "num_key_value_heads": 2},
    "tiny-mixtral": {
        "model_type": "mixtral",
        "intermediate_size": 64,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
    },
}


def tiny_model(name: str) -> PreTrainedModel:
    config = AutoConfig.for_model(
        **TINY_MODELS[name],
        num_hidden_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        max_position_embeddings=_CONTEXT,
        vocab_size=_END_OF_TEXT + 1,
        bos_token_id=_END_OF_TEXT,
        eos_token_id=_END_OF_TEXT,
    )
    # Like a pretrained model, a name always means the same weights and leaves the caller's RNG alone.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", model_max_length=_CONTEXT)
