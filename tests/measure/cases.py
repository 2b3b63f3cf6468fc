"""Tensors of every sort, and what any back end must make of them."""

import random

import numpy as np
import torch

from lightning_llmft.measure import scan_reference
from lightning_llmft.measure.scan import Scan
from lightning_llmft.measure.scan_reference import FLOAT8S, MEASURABLE, Wanted

DTYPES = [*MEASURABLE, torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64]
COMMON = [dtype for dtype in DTYPES if dtype not in FLOAT8S[1:]]
ALL = ~Wanted(0)
EVERYTHING = Scan(checksums=True, peaks=True, moments=True)
SHAPES = [(), (0, 3), (1,), (7,), (16, 32), (1023,), (33, 65), (3, 1, 5, 64), (2, 3, 2, 3, 2, 5), (4, 1040)]


def laid_out(values, rng):
    """The same values at an offset, with gaps, and with the dimensions in any order in memory."""
    order = rng.sample(range(values.dim()), values.dim())
    strides, reach = [0] * values.dim(), 1
    for dimension in order:
        strides[dimension] = reach = reach * rng.choice([1, 1, 2]) + rng.choice([0, 0, 1])
        reach *= max(values.shape[dimension], 1)
    offset = rng.randrange(9)
    memory = torch.full(((offset + reach) * values.itemsize,), 0x7F, dtype=torch.uint8, device=values.device)
    return memory.view(values.dtype).as_strided(values.shape, strides, offset).copy_(values)


def drawn(shape, dtype, device="cpu"):
    values = torch.randn(shape, device=device)
    return (values * 4 if dtype.is_floating_point else (values * 50).long()).to(dtype)


def assorted(dtype, device="cpu", shapes=SHAPES):
    """Tensors and partners: contiguous, strided and expanded, with partners of the same dtype, another, or none."""
    torch.manual_seed(0)
    rng, tensors, partners = random.Random(0), [], []
    for shape in shapes:
        values, same, other = (drawn(shape, kind, device) for kind in (dtype, dtype, torch.float32))
        tensors += [values, laid_out(values, rng), values, laid_out(values, rng)]
        partners += [same, same, laid_out(other, rng), None]
    return [*tensors, drawn((5, 1), dtype, device).expand(3, 5, 7)], [*partners, None]


def extremes(dtype, device="cpu"):
    """Each odd value among ordinary ones, and whole tensors of the largest and smallest."""
    limits, tensors = torch.finfo(dtype), []
    for value in (torch.nan, -torch.nan, torch.inf, -torch.inf, limits.max, limits.min):
        for place in (0, 1501, 2999):
            tensors.append(drawn(3000, dtype, device))
            tensors[-1][place] = value
    sizes = (limits.max, limits.tiny, limits.tiny / 4, 0.0)
    return tensors + [torch.full((100,), size, dtype=dtype, device=device) for size in sizes]


def assert_like_reference(rows, tensors, partners=None, wanted=ALL):
    for at, (tensor, partner) in enumerate(zip(tensors, partners or [None] * len(tensors), strict=True)):
        tensor, is_paired = tensor.cpu(), partner is not None and partner.dtype in MEASURABLE
        expected = scan_reference.scan(tensor, partner.cpu() if is_paired else None, wanted)
        total, squares, peak, dot = expected[1:].view(torch.float64).tolist()
        note = f"{at}: {tensor.dtype}, {tensor.shape}, {tensors[at].stride()}"
        assert rows.checksums[at] == expected[0].item(), note
        assert rows.measurable[at] == tensor.is_floating_point(), note
        np.testing.assert_equal(rows.peaks[at], peak, note)
        np.testing.assert_allclose(rows.squares[at], squares, rtol=1e-5, err_msg=note)
        # Round-off goes with the size of the terms, which may cancel.
        sizes = tensor.double().abs().nan_to_num(0, 0)
        products = (sizes * partner.cpu().double().abs()).nan_to_num(0, 0) if is_paired else sizes
        for found, value, terms in ((rows.sums[at], total, sizes), (rows.dots[at], dot, products)):
            np.testing.assert_allclose(found, value, atol=(1e-6 * terms).sum().item(), err_msg=note)
