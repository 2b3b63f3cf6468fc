"""The digest of a run's state that campaign folders hold.

Its checksum is part of their format, so it is not the scan's, and must not change. It differs between a CPU and an
accelerator.
"""

import numpy as np
import torch
import xxhash
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.pytorch.bits import dense_parts, raw_bytes
from lightning_llmft.pytorch.quantised import CODE_BOOK
from lightning_llmft.pytorch.shards import local

_PIECE_BYTES = 1 << 20
_FOLD_WIDTH = 1021
_ODD_CONSTANTS = (-0x61C8864680B583EB, 0x2545F4914F6CDD1D, -0x40A7B892E31B1A47)


def digest(trainer: Trainer) -> str:
    """Of the weights, buffers, optimizer tensors and loss scaler."""
    slots = TrainingState(trainer.lightning_module, lambda: trainer.optimizers).slots()
    # Stored digests were made without these.
    names = (name for name in slots if not (name.startswith(CODE_BOOK) or name.endswith(".SCB")))
    sums = sorted((name, stored_checksum(slots[name].tensor)) for name in names)
    return xxhash.xxh3_64_hexdigest(repr((sums, trainer.precision_plugin.state_dict())).encode())


def stored_checksum(tensor: Tensor) -> int:
    total = hash((local(tensor).numel(), tensor.element_size()))
    for part in (part for inner in inner_tensors(tensor) for part in dense_parts(inner)):
        data = raw_bytes(part)
        total = hash((total, _hashed(data))) if data.is_cpu else _chained(total, _folded(data))
    return total


def _chained(total: int, value: int) -> int:
    return hash((total, value >> 32, value & 0xFFFFFFFF))


def _hashed(data: Tensor) -> int:
    # Not through `Tensor.numpy`, after which a storage can never be resized, as FSDP needs.
    array, total = np.from_dlpack(data), 0
    for start in range(0, len(array), _PIECE_BYTES):
        total = _chained(total, xxhash.xxh3_64_intdigest(array[start : start + _PIECE_BYTES].data))
    return total


def _folded(data: Tensor) -> int:
    """The bytes as a matrix of 64-bit words, whose row and column sums are hashed with their positions."""
    if len(data) % 8 or data.storage_offset() % 8 or not len(data):
        data = torch.cat([data, data.new_zeros(-len(data) % 8 if len(data) else 8)])
    words = data.view(torch.int64)
    if (rows := len(words) // _FOLD_WIDTH) >= 8:
        matrix = words[: rows * _FOLD_WIDTH].view(rows, _FOLD_WIDTH)
        words = torch.cat([matrix.sum(0), matrix.sum(1), words[rows * _FOLD_WIDTH :]])
    words = words + torch.arange(len(words), device=words.device) * _ODD_CONSTANTS[0]
    for constant in _ODD_CONSTANTS[1:]:
        words = (words ^ (words >> 32 & 0xFFFFFFFF)) * constant
    return int((words ^ (words >> 32 & 0xFFFFFFFF)).sum())
