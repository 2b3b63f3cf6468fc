"""QLoRA, torchao's weights, and optimizers that quantise their state."""

import functools
from operator import attrgetter

import pytest
import torch
import transformers

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, UnsupportedSetup
from tests.frameworks.quantised import assert_protected, assert_same, differences, load, qlora, train, with_adapters

bitsandbytes = pytest.importorskip("bitsandbytes")
torchao = pytest.importorskip("torchao")


def in_layer(path):
    return lambda trainer: attrgetter(path)(
        trainer.model.get_submodule("base_model.model.model.layers.1.mlp.down_proj")
    )


def in_state(key, part=None):
    def find(trainer):
        state = list(trainer.optimizer.state.values())[-1][key]
        return getattr(state, part) if part else state

    return find


def by_torchao():
    config = transformers.TorchAoConfig(torchao.quantization.Int8WeightOnlyConfig())
    return with_adapters(load(quantization_config=config))


_SCALES = "weight.quant_state."
_PARTS = {
    "nf4": ["weight", f"{_SCALES}absmax"],
    "nf4 twice": ["weight", *(_SCALES + part for part in ("absmax", "offset", "state2.absmax", "state2.code"))],
    "fp4 in bf16": ["weight"],
    "int8": ["weight", "state.SCB"],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", _PARTS)
def test_qlora(kind):
    run = functools.partial(train, functools.partial(qlora, kind), optim="paged_adamw_8bit")
    assert_protected(run, {path: in_layer(path) for path in _PARTS[kind]})


@pytest.mark.slow
def test_weights_that_torchao_has_quantised():
    parts = ("weight.qdata", "weight.scale")
    assert_protected(functools.partial(train, by_torchao), {path: in_layer(path) for path in parts})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optim", "keys"),
    [
        ("adamw_8bit", ["state1", "absmax2", "qmap1"]),
        ("paged_adamw_32bit", ["state2"]),
        ("paged_lion_8bit", ["state1"]),
        ("ademamix_8bit", ["state1"]),
        ("rmsprop_bnb_8bit", ["absmax1"]),
    ],
)
def test_an_optimizer_of_bitsandbytes(optim, keys):
    run = functools.partial(train, lambda: with_adapters(load()), optim=optim)
    assert_protected(run, {key: in_state(key) for key in keys})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optim", "is_stochastic", "parts"),
    [("adamw_torch_4bit", False, ["codes", "scale"]), ("adamw_torch_8bit", True, ["codes", "qmap"])],
)
def test_an_optimizer_of_torchao(optim, is_stochastic, parts):
    def make_model():
        # Each shape is compiled anew, so both adapters have the same.
        model = with_adapters(load(), target_modules=["q_proj"])
        return model.bfloat16() if is_stochastic else model

    run = functools.partial(train, make_model, optim=optim, optim_args=f"bf16_stochastic_round={is_stochastic}")
    flips = {part: in_state("exp_avg", part) for part in parts}
    assert_protected(run, flips, replayed="*.0.self_attn.q_proj.lora_B*", drifts=is_stochastic)


@pytest.mark.parametrize(
    ("make_model", "fault"),
    [
        (functools.partial(qlora, "int8"), {"site": "weight", "parameter": "*.1.mlp.down_proj.weight"}),
        pytest.param(by_torchao, {"site": "weight", "parameter": "*.1.mlp.down_proj.weight"}, marks=pytest.mark.slow),
        pytest.param(
            functools.partial(qlora, "nf4"), {"site": "optimizer_state", "state": "state1"}, marks=pytest.mark.slow
        ),
    ],
    ids=["int8", "torchao", "moments"],
)
def test_a_drill_strikes_codes(make_model, fault):
    run = functools.partial(train, make_model, max_steps=3, gradient_accumulation_steps=1, optim="adamw_8bit")
    faults = [Fault(step=2, count=50, **fault)]
    clean, recovery = run(), DualRecovery(probation=0)
    assert "adapters" in differences(run([injector := FaultInjector(faults)]), clean)
    assert injector.flips[0].dtype in ("int8", "uint8")
    assert_same(run([FaultInjector(faults), recovery]), clean)
    assert [(one.step, one.action) for one in recovery.incidents] == [(2, "rollback")]


def test_an_optimizer_that_hides_its_state_is_refused():
    class Offloading(torch.optim.Optimizer):
        """Built as torchao's CPUOffloadOptimizer is, which needs a GPU."""

        def __init__(self, weights):
            self.inner = torch.optim.AdamW(weights)
            self.param_groups, self.step = self.inner.param_groups, self.inner.step
            self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    with pytest.raises(UnsupportedSetup, match="Offloading has no `state`"):
        train(lambda: with_adapters(load()), [FaultDetector()], make_optimizer=Offloading)
