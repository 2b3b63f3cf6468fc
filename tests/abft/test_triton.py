"""The GPU kernel without a GPU. The interpreter is chosen at import, so each test is a process of its own."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from lightning_llmft.abft.product import Product
from lightning_llmft.pytorch.bits import bit_field, bit_mask, words

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


def check_kernel(device, dtypes):
    torch.manual_seed(0)
    for dtype in dtypes:
        for rows, count, depth, transposed in ((1, 130, 70, False), (19, 64, 129, True), (3, 5, 8, False)):
            x, weight = (torch.randn(size, depth, device=device).to(dtype) for size in (rows, count))
            bias = torch.randn(count, device=device).to(dtype) if rows != 3 else None
            product = Product(weight.T.contiguous().T if transposed else weight, bias, dtype)
            y, excess = product.in_triton(x, rows, None)
            torch.testing.assert_close(y, torch.nn.functional.linear(x, weight, bias), rtol=0.02, atol=0.02)
            assert excess.max() < 1
            for bit in (bit_field("top_exponent", dtype)[0], bit_field("sign", dtype)[0]):
                flips = torch.zeros_like(words(y))
                flips[-1, y[-1].abs().argmax()] = bit_mask(bit, dtype)
                struck, excess = product.in_triton(x, rows, flips)
                assert torch.equal(words(struck), words(y) ^ flips) and (excess > 1).sum() == 1
            words(product._weight)[0, 0] ^= bit_mask(bit_field("top_exponent", dtype)[0], dtype)
            assert product.in_triton(x, rows, None)[1].max() > 1


def compile_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    from lightning_llmft.abft import triton_kernel

    kernel = triton_kernel.checked_product
    for kind, word in (("fp32", "i32"), ("bf16", "i16"), ("fp16", "i16")):
        constants = {"HAS_BIAS": True, "HAS_FLIPS": kind != "fp32"}
        constants |= {name: getattr(triton_kernel, name) for name in ("ROWS", "TILE", "DEPTH")}
        types = [f"*{kind}"] * 4 + [f"*{word}"] + ["*fp32"] * 6 + ["i32"] * 5 + ["fp32"] * 4 + ["constexpr"] * 5
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        assert ".target sm_90" in built.asm["ptx"] and built.asm["cubin"]
        assert ("mma" in built.asm["ptx"]) == (kind != "fp32")  # fp32 must not be shortened to TF32


def in_a_process(call, **variables):
    code = f"import torch; from tests.abft.test_triton import *; {call}"
    variables = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[2]), "TRITON_CACHE_DIR": "cache"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


def test_in_the_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("this Triton's interpreter cannot run a loop under NumPy 2.4")
    # NumPy, on which it runs, has no bf16.
    in_a_process("check_kernel('cpu', [torch.float32, torch.float16])", TRITON_INTERPRET="1")


def test_it_builds_for_sm_90():
    in_a_process("compile_for_sm_90()", TRITON_INTERPRET="0")
