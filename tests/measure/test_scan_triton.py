"""The GPU's kernels without a GPU. The interpreter is chosen at import, so each test is a process of its own."""

import os
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_llmft.measure import scan, scan_triton
from lightning_llmft.measure.scan_native import KINDS
from lightning_llmft.measure.scan_reference import Wanted
from tests.measure.cases import COMMON, EVERYTHING, assert_like_reference, assorted, drawn, extremes

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


def check_kernels():
    warnings.simplefilter("error", scan.LLMFTWarning)
    scan.on_host = lambda _: False
    for dtype in [*COMMON, torch.float8_e8m0fnu]:
        tensors, partners = assorted(dtype, shapes=[(0, 3), (4, 1040), (2, 3, 2, 3, 2, 5)])
        assert_like_reference(EVERYTHING(tensors, partners).result(), tensors, partners)
    for dtype in (torch.float32, torch.bfloat16):
        tensors = extremes(dtype)[1::3]
        assert_like_reference(EVERYTHING(tensors).result(), tensors)
    mixed = [drawn(40_001, torch.float32), drawn(0, torch.float32), drawn(5, torch.int8), drawn(48, torch.bfloat16)]
    for flag in Wanted:
        assert_like_reference(scan.Scan(**{flag.name.lower(): True})(mixed).result(), mixed, wanted=flag)


def check_many_chunks():
    """More than the second kernel takes at a time, without the minutes that so many bytes would take here."""
    partials = torch.rand(300, 5, dtype=torch.float64)
    table, results = torch.zeros(1, 16, dtype=torch.int64), torch.zeros(5, dtype=torch.int64)
    table[0, scan_triton.FIRST], table[0, scan_triton.END] = 3, 299
    scan_triton._launch("add_chunks", 1, table, partials.view(torch.int64), results, 16)
    assert results[0] == partials[3:299, 0].view(torch.int64).sum()
    expected = partials[3:299].sum(0)
    expected[3] = partials[3:299, 3].max()
    torch.testing.assert_close(results.view(torch.float64)[1:], expected[1:])


def compile_for(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from lightning_llmft.measure.scan_kernels import add_chunks, scan_chunks

    def build(kernel, types, constants):
        names = kernel.arg_names
        signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(at,): [["tt.divisibility", 16]] for at in range(3)}
        constants = dict(zip(names[len(types) :], constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in built.asm["ptx"] and built.asm["cubin"]
        return built.asm["ptx"]

    build(add_chunks, ["*i64"] * 3 + ["i32"], ())
    for dtype, partner, is_dense in (
        (torch.bfloat16, torch.bfloat16, True),
        (torch.float32, torch.float16, False),
        (torch.float64, torch.float8_e4m3fn, True),
        (torch.int8, torch.int8, True),
    ):
        sort = (KINDS.index(dtype), dtype.itemsize, KINDS.index(partner), partner.itemsize, is_dense)
        code = build(scan_chunks, ["*i64", "*i64", "*fp32"] + ["i32"] * 3, (*sort, True, True, True))
        assert ("ld.global.v4.b32" in code or "ld.global.v2.b64" in code) == is_dense, dtype


def check_fallback():
    tensors, partners = assorted(torch.float32, shapes=[(33, 65)])
    with mock.patch.object(scan, "on_host", lambda _: False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_like_reference(EVERYTHING(tensors, partners).result(), tensors, partners)
    assert ["Triton cannot run" in str(one.message) for one in caught if one.category is scan.LLMFTWarning] == [True]


def in_a_process(call, **variables):
    code = f"from tests.measure.test_scan_triton import *; {call}"
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    variables = os.environ | variables | {"PYTHONPATH": paths, "TRITON_CACHE_DIR": "cache"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]


def test_in_the_interpreter():
    in_a_process("check_kernels(); check_many_chunks()", TRITON_INTERPRET="1")


def test_it_builds_for_sm_80_and_sm_90():
    in_a_process("compile_for(80); compile_for(90)", TRITON_INTERPRET="0")


def test_where_triton_cannot_launch_it_warns_once_and_uses_pytorch():
    in_a_process("check_fallback()", TRITON_INTERPRET="0", CC="no-such-compiler", CUDA_VISIBLE_DEVICES="")
