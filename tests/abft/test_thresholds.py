"""No healthy product misses its checksum, and a flip that matters does."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from lightning_llmft.abft import tables
from lightning_llmft.abft.backends import tabulated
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
    assert torch.as_tensor(product.check(x, y, rows)).max() < 1 and excess(x, y, product.tabulated.tables).max() < 1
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("by_columns", list(itertools.product([False, True], repeat=3)), ids=str)
def test_the_compiled_check_agrees_with_the_eager_one_in_any_layout(by_columns, dtype):
    torch.manual_seed(0)
    for rows, count, depth in ((2100, 3, 19), (5, 2100, 1100), (1, 1, 1)):
        x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, depth), (count, depth), (count,)))
        y = linear(x.float(), weight.float(), bias.float()).to(dtype)
        x, weight, y = (one.T.contiguous().T if by else one for one, by in zip((x, weight, y), by_columns, strict=True))
        compiled = tabulated(weight, bias, dtype)
        assert compiled.check(x, y) < 1
        y[-1, -1] += 500
        assert compiled.check(x, y) == pytest.approx(
            float(excess(x, y, tables.Tables.of(weight, bias)).max()), rel=0.01
        )


def split_product(x, weight, splits):
    """Each part is rounded and added to the result in its own type, as cuBLAS may do."""
    parts = zip(x.float().chunk(splits, 1), weight.float().chunk(splits, 1), strict=True)
    return sum(linear(*part).to(x.dtype) for part in parts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("splits", [2, 4, 32])
def test_a_product_whose_depth_is_split_gets_room_for_it(splits, dtype, monkeypatch):
    torch.manual_seed(0)
    unaware, aware = [], []
    for kind, count in itertools.product(("normal", "positive", "outliers"), (1, 8, 256)):
        x, weight = KINDS[kind]((300, 2048)).to(dtype), (torch.randn(count, 2048) / 50).to(dtype)
        y, known = split_product(x, weight, splits), tables.Tables.of(weight, None)
        for assumed, found in ((1, unaware), (splits, aware)):
            monkeypatch.setattr(tables, "possible_splits", lambda *_, assumed=assumed: assumed)
            found.append(float(excess(x, y, known).max()))
    assert max(aware) < 0.6 and max(unaware) > 0.75


def test_only_small_results_in_half_precision_on_a_gpu_may_be_split(monkeypatch, request):
    monkeypatch.setattr(tables, "_processors", lambda _: 132)
    gpu, decoding = torch.device("cuda", 0), (1, 4096, 4096)
    assert tables.possible_splits(gpu, torch.bfloat16, *decoding) == 16
    assert tables.possible_splits(gpu, torch.bfloat16, 4096, 4096, 4096) == 1
    assert tables.possible_splits(gpu, torch.float32, *decoding) == 1
    assert tables.possible_splits(torch.device("cpu"), torch.bfloat16, *decoding) == 1
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", True))
    assert tables.possible_splits(gpu, torch.bfloat16, *decoding) == 1
