"""Tensors seen as bits."""

import math

import torch
from torch import Tensor

from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import untraced

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
BIT_FIELDS = ("sign", "exponent", "top_exponent", "mantissa", "any")


def as_words(tensor: Tensor) -> Tensor:
    """A plain view, for an operator's result. ``words`` also takes shards and complex numbers."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def words(tensor: Tensor) -> Tensor:
    """The same memory as integers. Writing to it bumps no version counter, just as hardware does not."""
    data = untraced(local(tensor))
    return as_words(torch.view_as_real(data) if data.is_complex() else data)


def bit_mask(bit: int, dtype: torch.dtype) -> int:
    """The mask of one bit, as a value that the signed integers of ``words`` can hold."""
    return -(1 << bit) if bit == 8 * dtype.itemsize - 1 else 1 << bit


def bit_field(field: str, dtype: torch.dtype) -> range:
    """Positions of a field; bit 0 is the least significant. An integer's lower half counts as its mantissa."""
    width = 8 * dtype.itemsize
    mantissa = round(-math.log2(torch.finfo(dtype).eps)) if dtype.is_floating_point or dtype.is_complex else width // 2
    return {
        "sign": range(width - 1, width),
        "exponent": range(mantissa, width - 1),
        "top_exponent": range(width - 2, width - 1),
        "mantissa": range(mantissa),
        "any": range(width),
    }[field]


def differ_by_single_bits(before: Tensor, after: Tensor) -> bool:
    """Whether every word that changed did so in exactly one bit, which arithmetic hardly ever does."""
    if before.shape != after.shape or before.dtype != after.dtype or before.layout != torch.strided:
        return False
    flipped = words(before) ^ words(after.to(before.device))
    return bool(((flipped & (flipped - 1)) == 0).all())


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that hold a tensor's data, with its values last."""
    if type(tensor := local(tensor)) is not Tensor or tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()
    return [sparse.indices(), sparse.values()]


def real_values(tensor: Tensor) -> Tensor:
    """A tensor's stored values as a dense real tensor."""
    values = dense_parts(tensor)[-1]
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def raw_bytes(tensor: Tensor) -> Tensor:
    """A strided tensor's elements in logical order, as one row of bytes."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    # A tensor of one element counts as contiguous whatever its stride, which view(dtype) rejects.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
