import warnings

import pytest
import torch

from lightning_llmft import Fault, FaultInjector, MatmulChecker, abft
from lightning_llmft.abft.tables import DTYPES
from lightning_llmft.finetune.tiny import tiny_model
from tests.abft.passes import checked_pass, doubled
from tests.abft.test_matmul_checker import PRODUCTS, small_fault
from tests.abft.test_triton import check_experts, check_fused, check_global
from tests.support import recover


def test_the_kernels():
    check_fused("cuda", DTYPES)
    check_global("cuda", DTYPES)
    check_experts("cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "count", "depth"), [(1, 8, 4096), (16, 1024, 14336), (8192, 16, 4096), (4096, 1024, 4096)]
)
def test_shapes_that_cublas_splits_raise_no_alarm(rows, count, depth, dtype):
    layer = torch.nn.Linear(depth, count, device="cuda", dtype=dtype)
    assert checked_pass(layer, torch.randn(rows, depth, device="cuda", dtype=dtype))[2] == []


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("groups", [1, 4, 64])
def test_cudnns_convolutions(groups, autocast):
    layer, x = torch.nn.Conv2d(64, 64, 3, padding=1, groups=groups).cuda(), torch.randn(8, 64, 28, 28, device="cuda")
    assert checked_pass(layer, x, [], autocast)[2] == []
    assert checked_pass(layer, x, [doubled("forward")], autocast)[2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", ["global", "fused", "auto"])
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-mixtral"])
def test_generate_is_repaired(name, scheme, dtype):
    model, prompt = tiny_model(name).to("cuda", dtype).eval(), torch.arange(40, device="cuda").view(2, 20)
    handle = abft.protect(model, scheme)
    expected = model.generate(prompt, max_new_tokens=8)
    assert handle.detections == []
    with FaultInjector([Fault(step=3, site="matmul", module="lm_head", bits="top_exponent", count=50)]).inference(
        model
    ):
        assert torch.equal(model.generate(prompt, max_new_tokens=8), expected)
    assert [found.repaired for found in handle.detections] == [True]


@pytest.mark.parametrize("scheme", ["global", "fused"])
@torch.no_grad()
def test_no_layer_waits_for_the_device(scheme):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).cuda()
    x = torch.randn(2, 64, device="cuda")
    with abft.protect(model, scheme), warnings.catch_warnings():
        model(x)
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")  # the one wait, for an event, is not counted
        try:
            model(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training(product, precision):
    options = {"accelerator": "cuda", "deterministic": True, "precision": precision, "steps": 6}
    assert recover([small_fault(product)], others=lambda: [MatmulChecker()], **options).faults == [
        (3, "transient", "replay")
    ]
