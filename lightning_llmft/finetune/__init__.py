"""The causal-LM module and data module behind the recipes."""
