"""Models that accelerate's hooks spread over devices, host memory and disk."""

import functools

import accelerate
import pytest
import torch

from lightning_llmft import DualRecovery, FaultDetector, FaultInjector, LLMFTWarning, MatmulChecker
from lightning_llmft.measure.index import TrainingState
from tests.frameworks.quantised import assert_protected, assert_same, differences, fault_at, load, train, with_adapters

# peft cannot load a checkpoint into such a model, with or without protection.
# The adapters lie before the offloaded layer, so that their gradients pass through it.
_PLACES = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu")


def on_disk():
    model = load(device_map=_PLACES | {"model.layers.1": "disk"}, offload_folder="offloaded")
    assert model.model.layers[1].mlp.down_proj.weight.is_meta
    return with_adapters(model, layers_to_transform=[0])


def in_host_memory():
    """With a GPU, a device map's "cpu" makes the same hooks."""
    model = on_disk()
    stored = model.get_submodule("base_model.model.model.layers.1.mlp.down_proj")._hf_hook.weights_map.dataset
    stored.state_dict.update({name: stored[name].clone() for name in stored if name.startswith("model.layers.1.")})
    return model


def offloaded_weight(trainer):
    return trainer.model.get_submodule("base_model.model.model.layers.1.mlp.down_proj")._hf_hook.weights_map["weight"]


@pytest.mark.slow
def test_weights_in_host_memory_are_covered():
    assert_protected(functools.partial(train, in_host_memory), {"weight": offloaded_weight}, resumes=False)


@pytest.mark.slow
def test_weights_on_disk_are_left_out_loudly():
    with pytest.warns(LLMFTWarning, match=r"offloaded to disk get no checksum.*layers\.1\.self_attn\.q_proj\.weight"):
        assert_protected(
            functools.partial(train, on_disk), {"norm": lambda one: one.model.lm_head.weight}, resumes=False
        )


def test_a_replay_with_checked_products():
    run, fault = functools.partial(train, in_host_memory, max_steps=3), fault_at(2, "*.lora_B*")
    clean, recovery, checker = run(), DualRecovery(probation=0), MatmulChecker()
    assert differences(run([FaultInjector([fault])]), clean)
    assert_same(run([FaultInjector([fault]), FaultDetector(), recovery, checker]), clean)
    assert [(one.step, one.action) for one in recovery.incidents] == [(2, "replay")]
    assert set(checker.unchecked) - {"matmul without a weight"} == {"attention"} and checker.detections == []


@pytest.mark.parametrize("options", [{}, {"offload_buffers": True, "preload_module_classes": ["Sequential"]}])
def test_the_index_outlasts_a_pass_but_not_the_hooks(options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    state, names = TrainingState(model, list), set(model.state_dict())
    accelerate.cpu_offload(model, "cpu", **options)
    index = state.index()
    model(torch.ones(2, 4))
    assert state.index() is index and set(index.names) == names
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert state.slots()["0.weight"].tensor is model[0].weight
