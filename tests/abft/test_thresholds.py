"""No healthy product misses its checksum, and a flip that matters does."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from lightning_llmft.abft.product import Product
from lightning_llmft.abft.tables import DTYPES, excess
from lightning_llmft.pytorch.bits import bit_mask, words

KINDS = {
    "normal": lambda shape: torch.randn(shape),
    "constant": lambda shape: torch.full(shape, 0.1),
    "positive": lambda shape: torch.rand(shape) + 1,
    "outliers": lambda shape: torch.randn(shape) * (1 + 300 * (torch.rand(shape[-1]) < 0.01)),
    "tiny": lambda shape: torch.randn(shape) * 1e-22,
    "zero": torch.zeros,
}


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(
    st.integers(1, 17),
    st.sampled_from([1, 3, 17, 64, 250, 2049]),
    st.sampled_from([1, 7, 64, 333]),
    st.sampled_from(DTYPES),
    st.sampled_from(list(itertools.product(KINDS, repeat=2))),
    st.booleans(),
    st.booleans(),
)
def test_every_scheme_computes_the_product_and_finds_no_fault(rows, count, depth, dtype, kinds, has_bias, transposed):
    torch.manual_seed(0)
    x, weight = KINDS[kinds[0]]((rows, depth)).to(dtype), (KINDS[kinds[1]]((count, depth)) / 50).to(dtype)
    weight, bias = weight.T.contiguous().T if transposed else weight, torch.randn(count).to(dtype) if has_bias else None
    product, y = Product(weight, bias, dtype), linear(x, weight, bias)
    assert torch.as_tensor(product.check(x, y, rows)).max() < 1 and excess(x, y, product.tables).max() < 1
    if product.can_fuse(rows):
        fused, found = product.fused(x, rows)
        scale = float((x.float().abs() @ weight.float().abs().T).max()) + has_bias
        torch.testing.assert_close(fused, y, rtol=2 * torch.finfo(dtype).eps, atol=1e-5 * scale + 1e-30)
        assert found < 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_flip_above_the_rms_is_caught_in_every_tile(dtype, backend):
    torch.manual_seed(0)
    x, weight = KINDS["outliers"]((3, 256)).to(dtype), (torch.randn(4200, 256) / 100).to(dtype)
    product, y = Product(weight, None, dtype), linear(x, weight)
    tried = 0
    for row, column, bit in itertools.product((0, 2), (0, 2047, 2048, 4199), range(8 * dtype.itemsize)):
        struck = y.clone()
        words(struck)[row, column] ^= bit_mask(bit, dtype)
        if not abs(float(struck[row, column]) - float(y[row, column])) <= y[row].float().square().mean().sqrt():
            tried += 1
            assert torch.as_tensor(product.check(x, struck, 3)).max() > 1
    assert tried > 15


def test_inputs_that_are_not_finite_are_no_fault(backend):
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    assert torch.as_tensor(Product(weight, None, x.dtype).check(x, linear(x, weight), 3)).max() < 1


def test_products_that_shorten_their_inputs_get_room_for_it(request):
    torch.manual_seed(0)
    x, weight = torch.randn(8, 64), torch.randn(300, 64)
    short = linear(x.bfloat16().float(), weight.bfloat16().float())
    assert Product(weight, None, x.dtype).check(x, short, 8) > 1
    if backend := getattr(torch.backends.mkldnn, "matmul", None):
        before, backend.fp32_precision = backend.fp32_precision, "bf16"
        request.addfinalizer(lambda: setattr(backend, "fp32_precision", before))
    else:
        torch.set_float32_matmul_precision("medium")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert Product(weight, None, x.dtype).check(x, short, 8).max() < 1
