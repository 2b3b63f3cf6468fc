"""QLoRA, torchao's weights, and optimizers that quantise their state."""

import functools
from operator import attrgetter

import pytest
import transformers

from tests.frameworks.quantised import assert_protected, load, qlora, train, with_adapters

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
    def make_model():
        config = transformers.TorchAoConfig(torchao.quantization.Int8WeightOnlyConfig())
        return with_adapters(load(quantization_config=config))

    parts = ("weight.qdata", "weight.scale")
    assert_protected(functools.partial(train, make_model), {path: in_layer(path) for path in parts})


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
    assert_protected(run, flips, replayed="*.0.self_attn.q_proj.lora_B*")
