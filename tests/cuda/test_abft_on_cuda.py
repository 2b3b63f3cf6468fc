import warnings

import pytest
import torch

from lightning_llmft import Fault, FaultInjector, MatmulChecker, abft
from lightning_llmft.abft.tables import DTYPES
from lightning_llmft.finetune.tiny import tiny_model
from tests.abft.test_matmul_checker import PRODUCTS, small_fault
from tests.abft.test_triton import check_kernel
from tests.support import recover


def test_the_kernel():
    check_kernel("cuda", DTYPES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", ["global", "fused", "auto"])
def test_generate_is_repaired(scheme, dtype):
    model, prompt = tiny_model("tiny-llama").to("cuda", dtype).eval(), torch.arange(40, device="cuda").view(2, 20)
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
