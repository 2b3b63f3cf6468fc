"""Keeps LLM training correct on faulty hardware."""

from lightning_llmft.core.errors import (
    ConfigurationError,
    LLMFTError,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
)

__all__ = ["ConfigurationError", "LLMFTError", "LLMFTWarning", "UnrecoverableFault", "UnsupportedSetup"]
