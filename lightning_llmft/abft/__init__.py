"""Checksummed matrix products for any PyTorch model."""

from lightning_llmft.abft.findings import Detection
from lightning_llmft.abft.protection import Protection, protect

__all__ = ["Detection", "Protection", "protect"]
