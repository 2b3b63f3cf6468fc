"""The GPU's kernels without a GPU. The interpreter is chosen at import, so each test is a process of its own."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch import nn

from lightning_llmft.abft import backends, cpu
from lightning_llmft.abft.backends import tabulated
from lightning_llmft.abft.convolution import ConvolutionProduct
from lightning_llmft.abft.product import Product
from lightning_llmft.abft.tables import DTYPES, Tables, excess
from lightning_llmft.pytorch.bits import bit_field, bit_mask, words
from lightning_llmft.pytorch.multiplications import Convolution, Geometry
from tests.abft.passes import PRODUCTS, checked_pass, doubled

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


def in_triton():
    """Sends the CPU's tensors down a GPU's path, for the interpreter."""
    backends.has_triton, cpu.library = (lambda _: True), (lambda: None)


def check_flips(product, x, size, expected):
    y, excess = product.fused(x, size)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.05)
    assert excess < 1
    for field in ("top_exponent", "sign"):
        flips = torch.zeros_like(words(y))
        flips.view(-1)[y.abs().argmax()] = bit_mask(bit_field(field, y.dtype)[0], y.dtype)
        struck, excess = product.fused(x, size, flips)
        assert torch.equal(words(struck), words(y) ^ flips) and excess > 1
    words(product._weight)[0, 0] ^= bit_mask(bit_field("top_exponent", y.dtype)[0], y.dtype)
    assert product.fused(x, size)[1] > 1


def check_fused(device, dtypes):
    torch.manual_seed(0)
    for dtype in dtypes:
        for rows, count, depth, transposed in ((1, 130, 70, False), (19, 64, 129, True), (3, 5, 8, False)):
            x, weight = (torch.randn(size, depth, device=device).to(dtype) / 2 for size in (rows, count))
            bias = torch.randn(count, device=device).to(dtype) if rows != 3 else None
            product = Product(weight.T.contiguous().T if transposed else weight, bias, dtype)
            check_flips(product, x, rows, nn.functional.linear(x, weight, bias))
        for layer, shape in (
            (nn.Conv2d(9, 70, (3, 4), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (2, 9, 8, 7)),
            (nn.Conv2d(5, 3, 1, bias=False), (1, 5, 3, 4)),
            (nn.Conv1d(2, 3, 3, stride=2, padding=1), (3, 2, 9)),
        ):
            layer, x = layer.to(device, dtype).requires_grad_(False), torch.randn(shape, device=device).to(dtype)
            call = Convolution(x, layer.weight, layer.bias, Geometry(layer.stride, layer.padding, layer.dilation, 1))
            check_flips(ConvolutionProduct(call, dtype), call, x.shape, layer(x))


def check_global(device, dtypes):
    """Against the same check in PyTorch, in each layout, and with operands that autocast would round."""
    torch.manual_seed(0)
    for dtype in dtypes:
        for rows, count, depth, by_columns in ((1, 2100, 40, False), (35, 9, 300, True)):
            x, weight = (torch.randn(size, depth, device=device) for size in (rows, count))
            bias = torch.randn(count, device=device)
            y = nn.functional.linear(x.to(dtype), weight.to(dtype), bias.to(dtype))
            x, weight, y = (one.T.contiguous().T if by_columns else one for one in (x, weight, y))
            tables, reference = tabulated(weight, bias, dtype), Tables.of(weight.to(dtype), bias.to(dtype))
            assert type(tables).__name__ == "DeviceTables" and tables.check(x, y) < 1
            y[-1, -1] += 100
            expected = float(excess(x.to(dtype), y, reference).max())
            assert expected > 1 and float(tables.check(x, y)) == pytest.approx(expected, rel=0.02)
            y[-1, -1] = torch.inf
            assert tables.check(x, y, may_overflow=True) < 1 < tables.check(x, y)
            x[-1, 0] = torch.nan
            assert tables.check(x, y) < 1


def check_experts(device):
    """Their rows end within the kernel's blocks, one has none, and the last rows belong to no expert."""
    torch.manual_seed(0)

    class Experts(nn.Module):
        def __init__(self, multiply):
            super().__init__()
            self.weights, self.multiply = nn.Parameter(torch.randn(3, 16, 8, device=device)), multiply

        def forward(self, x):
            return self.multiply(x, self.weights)

    ends = torch.tensor([70, 70, 75], dtype=torch.int32, device=device)
    cases = [(Experts(torch.bmm), (3, 5, 16))]
    if hasattr(nn.functional, "grouped_mm"):
        cases.append((Experts(lambda x, weights: nn.functional.grouped_mm(x, weights, offs=ends)[:75]), (75, 16)))
    for experts, shape in cases:
        x = torch.randn(shape, device=device)
        assert checked_pass(experts, x)[2] == []
        for product in PRODUCTS:
            assert [one.product for one in checked_pass(experts, x, [doubled(product)])[2]] == [product]
    x, weights = torch.randn(80, 16, device=device), cases[0][0].weights.detach()
    y = torch.cat([x[:70] @ weights[0], x[70:75] @ weights[2], x[75:, :8] * torch.nan])
    tables = tabulated(weights.mT, None, x.dtype)
    assert tables.check(x, y, ends) < 1
    for row in (0, 69, 70, 74):
        assert tables.check(x, y.index_fill(0, torch.tensor(row, device=device), 1), ends) > 1


def compile_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    from lightning_llmft.abft import triton_checks, triton_kernel

    built = {}

    def build(kernel, _, *arguments):
        """As Triton's launcher does, it takes an integer of 1 for a constant."""
        names = {
            torch.float32: "fp32",
            torch.bfloat16: "bf16",
            torch.float16: "fp16",
            torch.int32: "i32",
            torch.int16: "i16",
        }
        types, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr or (type(value) is int and value == 1):
                types[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                types[parameter.name] = {int: "i32", float: "fp32"}.get(type(value)) or f"*{names[value.dtype]}"
        result = triton.compile(triton.compiler.ASTSource(kernel, types, constants), target=GPUTarget("cuda", 90, 32))
        assert ".target sm_90" in result.asm["ptx"] and result.asm["cubin"]
        built[kernel.__name__] = result.asm["ptx"]

    in_triton()
    triton_checks.launch = triton_kernel.launch = build
    ends = torch.tensor([1, 4], dtype=torch.int32)
    for dtype in DTYPES:
        x, y = torch.ones(4, 8, dtype=dtype), torch.ones(4, 1, dtype=dtype)
        product = Product(x[:1], y[0], dtype)
        product.fused(x, 4, None if dtype == torch.float32 else words(y))
        assert ("mma" in built["checked_product"]) == (dtype != torch.float32)  # fp32 must not be shortened to TF32
        product.tabulated.check(x[:1].float(), y[:1], may_overflow=dtype == torch.float16)
    stack = torch.ones(2, 8, 8, dtype=dtype)
    tabulated(stack, None, dtype).check(x, x, ends)
    tabulated(x.T, None, dtype, ends).check(x.T, stack, ends)
    call = Convolution(stack[None], stack[None, :, :3, :3].contiguous(), None, Geometry((2, 2), (1, 1), (1, 1), 1))
    ConvolutionProduct(call, dtype).fused(call, call.left.shape)
    assert built.keys() == {"tabulate", "check", "checked_product"}


def in_a_process(call, **variables):
    code = f"import torch; from tests.abft.test_triton import *; {call}"
    variables = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[2]), "TRITON_CACHE_DIR": "cache"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


def test_in_the_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("this Triton's interpreter cannot run a loop under NumPy 2.4")
    # NumPy, on which it runs, has no bf16.
    calls = (f"check_{scheme}('cpu', [torch.float32, torch.float16])" for scheme in ("fused", "global"))
    in_a_process(f"in_triton(); {'; '.join(calls)}; check_experts('cpu')", TRITON_INTERPRET="1")


def test_it_builds_for_sm_90():
    in_a_process("compile_for_sm_90()", TRITON_INTERPRET="0")
