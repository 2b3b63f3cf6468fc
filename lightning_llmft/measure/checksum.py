"""64-bit checksums of tensors of any dtype, computed where the tensors live."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from lightning_llmft.measure.host_scan import SMALLEST_MEASURED, scan
from lightning_llmft.measure.pending import Pending
from lightning_llmft.pytorch.bits import dense_parts, raw_bytes
from lightning_llmft.pytorch.shards import local

Checksums = dict[str, int]

# A prime, so that no row or tile of a weight matrix lines up with the fold.
_FOLD_WIDTH = 1021
# Bounds the scratch memory on the device, in 8-byte words.
_BATCH_WORDS = 1 << 20
_ODD_CONSTANTS = (-0x61C8864680B583EB, 0x2545F4914F6CDD1D, -0x40A7B892E31B1A47)


def checksums(tensors: Mapping[str, Tensor]) -> Pending[Checksums]:
    """A checksum of each tensor's bits. Sums are comparable between tensors on the same kind of device."""
    return checksums_and_magnitudes(tensors, ())[0]


def checksums_and_magnitudes(
    tensors: Mapping[str, Tensor], measured: Collection[str]
) -> tuple[Pending[Checksums], dict[str, Tensor]]:
    """With the largest magnitudes of those ``measured`` tensors for which that saves a pass over memory."""
    sums: Checksums = {}
    on_host: list[tuple[str, Tensor, bool]] = []
    on_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
    for name, tensor in tensors.items():
        parts = dense_parts(tensor := local(tensor))
        sums[name] = hash((tensor.numel(), tensor.element_size()))
        if tensor.is_cpu:
            is_plain = len(parts) == 1 and tensor.is_floating_point() and tensor.element_size() > 1
            on_host += [
                (name, part, is_plain and name in measured and part.numel() >= SMALLEST_MEASURED) for part in parts
            ]
        else:
            on_device.setdefault(tensor.device, []).extend((name, part) for part in parts)
    magnitudes = {}
    scans = scan([part for _, part, _ in on_host], [wanted for *_, wanted in on_host])
    for (name, *_), found in zip(on_host, scans, strict=True):
        sums[name] = hash((sums[name], found.digest))
        if found.magnitude is not None:
            magnitudes[name] = found.magnitude
    owners = [[name for name, _ in entries] for entries in on_device.values()]

    def finish(results: list[Tensor]) -> Checksums:
        for names, result in zip(owners, results, strict=True):
            for name, value in zip(names, result.tolist(), strict=True):
                sums[name] = hash((sums[name], value >> 32, value & 0xFFFFFFFF))
        return sums

    folded = [folded_checksums([part for _, part in entries]) for entries in on_device.values()]
    return Pending(folded, finish), magnitudes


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
    lengths = torch.tensor([sum(piece.numel() for piece in pieces) for pieces in batch], device="cpu")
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
