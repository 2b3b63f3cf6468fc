"""64-bit checksums of tensors of any dtype, computed where the tensors live."""

import ctypes
import sys
from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from lightning_llmft.core.bits import dense_parts, raw_bytes
from lightning_llmft.core.pending import Pending
from lightning_llmft.core.shards import local

Checksums = dict[str, int]

# A prime, so that no row or tile of a weight matrix lines up with the fold.
_FOLD_WIDTH = 1021
# Bounds the scratch memory on the device, in 8-byte words.
_BATCH_WORDS = 1 << 20
# One type for all sizes, since ctypes keeps every array type that it has made.
_ADDRESS_SPACE = ctypes.POINTER(ctypes.c_char * (sys.maxsize >> 8))
_ODD_CONSTANTS = (-0x61C8864680B583EB, 0x2545F4914F6CDD1D, -0x40A7B892E31B1A47)


def checksums(tensors: Mapping[str, Tensor]) -> Pending[Checksums]:
    """A checksum of each tensor's bits. Sums are comparable between tensors on the same kind of device."""
    sums: Checksums = {}
    on_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
    for name, tensor in tensors.items():
        parts = dense_parts(tensor := local(tensor))
        sums[name] = hash((tensor.numel(), tensor.element_size()))
        if tensor.is_cpu:
            for part in parts:
                sums[name] = _hash_on_host(part, sums[name] % 2**64)
        else:
            on_device.setdefault(tensor.device, []).extend((name, part) for part in parts)
    owners = [[name for name, _ in entries] for entries in on_device.values()]

    def finish(results: list[Tensor]) -> Checksums:
        for names, result in zip(owners, results, strict=True):
            for name, value in zip(names, result.tolist(), strict=True):
                sums[name] = hash((sums[name], value >> 32, value & 0xFFFFFFFF))
        return sums

    return Pending([folded_checksums([part for _, part in entries]) for entries in on_device.values()], finish)


def _hash_on_host(tensor: Tensor, seed: int) -> int:
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if type(tensor) is not Tensor or not tensor.numel() or not tensor.untyped_storage().size():
        return xxhash.xxh3_64_intdigest(raw_bytes(tensor).numpy().data, seed)
    # Not through NumPy, after which a storage can never be resized, as FSDP needs.
    return xxhash.xxh3_64_intdigest(
        memoryview(ctypes.cast(tensor.data_ptr(), _ADDRESS_SPACE)[0])[: tensor.nbytes], seed
    )


def checksum(tensor: Tensor) -> int:
    return checksums({"": tensor}).result()[""]


def folded_checksums(tensors: Sequence[Tensor]) -> Tensor:
    """Checksums from tensor operations alone, for accelerators.

    Each tensor is folded into a matrix of 64-bit words, and its row and column sums are hashed with their
    positions. To escape, a change has to cancel in every row and every column at once.
    """
    results: list[Tensor] = []
    batch: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        batch.append(_margins(raw_bytes(tensor)))
        size += sum(piece.numel() for piece in batch[-1])
        if size >= _BATCH_WORDS:
            results.append(_hash_each(batch))
            batch, size = [], 0
    return torch.cat([*results, _hash_each(batch)] if batch else results)


def _margins(data: Tensor) -> list[Tensor]:
    if data.numel() % 8 or data.storage_offset() % 8 or not data.numel():
        data = torch.cat([data, data.new_zeros(-data.numel() % 8 if data.numel() else 8)])
    flat = data.view(torch.int64)
    rows = flat.numel() // _FOLD_WIDTH
    if rows < 8:
        return [flat]
    matrix = flat[: rows * _FOLD_WIDTH].view(rows, _FOLD_WIDTH)
    return [matrix.sum(0), matrix.sum(1), flat[rows * _FOLD_WIDTH :]]


def _hash_each(batch: list[list[Tensor]]) -> Tensor:
    flat = torch.cat([piece for pieces in batch for piece in pieces])
    lengths = torch.tensor([sum(piece.numel() for piece in pieces) for pieces in batch])
    lengths = (lengths.pin_memory() if flat.is_cuda else lengths).to(flat.device, non_blocking=flat.is_cuda)
    ends = lengths.cumsum(0)
    positions = torch.arange(flat.numel(), device=flat.device)
    positions -= (ends - lengths).repeat_interleave(lengths, output_size=flat.numel())
    flat += positions.mul_(_ODD_CONSTANTS[0])
    # Without this mixing the sum stays linear, and two flips of a top bit cancel.
    for constant in _ODD_CONSTANTS[1:]:
        flat ^= (flat >> 32) & 0xFFFFFFFF
        flat *= constant
    flat ^= (flat >> 32) & 0xFFFFFFFF
    totals = flat.cumsum_(0)[ends - 1]
    return totals.diff(prepend=totals.new_zeros(1))
