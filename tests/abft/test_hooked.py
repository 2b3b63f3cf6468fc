"""Layers that accelerate's hooks move to their device, or load for each call."""

import copy
import gc
import weakref

import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module

from lightning_llmft import ConfigurationError, Fault, FaultInjector, abft
from lightning_llmft.finetune.tiny import tiny_model
from tests.support import bits

PROMPT = torch.arange(40).view(2, 20)


def aligned(model):
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))


HOOKS = {
    "aligned": aligned,
    "host": lambda model: accelerate.cpu_offload(model, "cpu"),
    "disk": lambda model: accelerate.disk_offload(model, "offloaded", "cpu"),
    "whole blocks": lambda model: accelerate.cpu_offload(model, "cpu", preload_module_classes=["LlamaMLP"]),
}


@torch.no_grad()
def logits(model):
    return bits(model(PROMPT).logits)


def covers_every_layer(handle):
    return set(handle.unchecked) - {"matmul without a weight"} == {"attention"}  # older rotary embeddings have that


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("hooks_come_first", [True, False])
def test_a_wrong_product_is_repaired_and_the_hooks_stay(hooks, hooks_come_first, capsys):
    model = tiny_model("tiny-llama").eval()
    expected = logits(model)
    fault = Fault(site="matmul", step=0, bits="top_exponent", module="*.0.mlp", count=50)
    if hooks_come_first:
        HOOKS[hooks](model)
    handle = abft.protect(model, "global")
    if not hooks_come_first:
        HOOKS[hooks](model)
    with pytest.raises(ConfigurationError, match="checked already"):
        abft.protect(model)

    assert logits(model) == expected and covers_every_layer(handle)
    assert ("15 are offloaded" in capsys.readouterr().err) == (hooks != "aligned")
    with FaultInjector([fault]).inference(model) as injector:
        assert logits(model) == expected
    assert [(one.layer, one.repaired) for one in handle.detections] == [(injector.flips[0].target, True)]

    handle.remove()
    assert logits(model) == expected
    with FaultInjector([fault]).inference(model):
        assert logits(model) != expected


def test_an_offloaded_weight_is_not_kept():
    model, loaded = torch.nn.Sequential(torch.nn.Linear(16, 8)), []
    accelerate.disk_offload(model, "offloaded", "cpu")
    hook = model[0]._hf_hook
    after = hook.post_forward

    def note_weight(module, output):
        loaded.append(weakref.ref(module.weight.untyped_storage()))
        return after(module, output)

    hook.post_forward = note_weight
    with abft.protect(model, "fused"), torch.no_grad():
        model(torch.ones(2, 16))
        gc.collect()
        assert [storage() for storage in loaded] == [None]


def test_a_copy_and_a_model_whose_hooks_are_gone():
    aligned(model := tiny_model("tiny-llama").eval())
    expected = logits(model)
    with abft.protect(model, "global"):
        twin = copy.deepcopy(model)
        assert logits(twin) == expected
        remove_hook_from_module(model, recurse=True)
    for one in (model, twin):
        with abft.protect(one, "global") as handle:
            assert logits(one) == expected and covers_every_layer(handle)
