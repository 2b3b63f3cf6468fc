"""The causal-LM module and data module behind the recipes."""

from lightning_llmft.finetune.causal_lm import CausalLM
from lightning_llmft.finetune.text_data import TextData

__all__ = ["CausalLM", "TextData"]
