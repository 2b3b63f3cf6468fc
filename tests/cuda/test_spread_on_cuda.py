"""Quantised and offloaded models on a GPU, and models that are spread over two."""

import functools

import pytest
import torch

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, MatmulChecker
from lightning_llmft.pytorch.devices import name_of
from lightning_llmft.recovery.strikes import STRIKE_LOG_NAME, read_strikes
from tests.frameworks.quantised import assert_protected, assert_same, differences, load, qlora, train, with_adapters

two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
on_cuda = functools.partial(train, use_cpu=False, full_determinism=True)
LAST = "base_model.model.model.layers.1.mlp.down_proj"


def spread(last, **options):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], 0)
    return with_adapters(load(device_map=places | {"model.layers.1": last}), **options)


@pytest.mark.parametrize("kind", ["nf4 twice", "int8"])
def test_qlora(kind):
    run = functools.partial(on_cuda, functools.partial(qlora, kind, "auto"), optim="paged_adamw_8bit")
    assert_protected(run, {"weight": lambda trainer: trainer.model.get_submodule(LAST).weight})


def test_a_flip_in_offloaded_weights_is_no_strike_against_the_gpu(tmp_path):
    run = functools.partial(on_cuda, functools.partial(spread, "cpu", layers_to_transform=[0]))
    flips = {"weight": lambda trainer: trainer.model.get_submodule(LAST)._hf_hook.weights_map["weight"]}
    assert_protected(run, flips, resumes=False)
    devices = [record["device"] for record in read_strikes(tmp_path / "out" / STRIKE_LOG_NAME)]
    assert devices == [name_of(torch.device("cuda", 0)), "cpu"]


@two_devices
@pytest.mark.parametrize(
    ("fault", "erring"),
    [
        ({"site": "weight", "parameter": "*.0.mlp.up_proj.lora_A*"}, [0]),
        ({"site": "weight", "parameter": "*.1.mlp.up_proj.lora_A*"}, [1]),
        ({"site": "update", "parameter": "*.1.mlp.up_proj.lora_A*"}, [1]),
        ({"site": "matmul", "module": "*.1.mlp.down_proj", "count": 50}, [1]),
        ({"site": "weight_grad", "parameter": "*.1.mlp.up_proj.lora_B*"}, [0, 1]),
    ],
)
def test_a_strike_names_the_gpu_that_erred(fault, erring):
    run, faults = functools.partial(on_cuda, lambda: spread(1)), [Fault(step=5, bits="top_exponent", **fault)]
    clean, recovery = run(), DualRecovery()
    assert differences(run([FaultInjector(faults)]), clean)
    assert_same(run([FaultInjector(faults), FaultDetector(), recovery, MatmulChecker()]), clean)
    expected = "|".join(sorted(name_of(torch.device("cuda", index)) for index in erring))
    assert [one.device for one in recovery.incidents] == [expected]
