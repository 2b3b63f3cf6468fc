import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_llmft import Fault, FaultInjector, LLMFTError, LLMFTWarning, UnrecoverableFault, abft
from lightning_llmft.abft.protection import Protection
from lightning_llmft.abft.training import TrainingChecks
from lightning_llmft.finetune.tiny import tiny_model
from tests.abft.passes import PRODUCTS, checked_pass, doubled
from tests.abft.test_protect import PROMPT, generate
from tests.support import bits, flip

WAYS = ["eager", "grouped_mm", "batched_mm"]
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    # Biases, and weights that are stored as inputs by outputs.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    # Experts that get no token, beside a shared one.
    "qwen2_moe": {"num_experts": 60, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    # A router that is an nn.Linear, and one batched product for all experts.
    "llama4_text": {"num_local_experts": 2, "head_dim": 8, "intermediate_size_mlp": 16},
}


def mixture(way, family="mixtral"):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(family, num_hidden_layers=2, **sizes, **tokens, **FAMILIES[family])
    torch.manual_seed(0)
    options = {} if family == "llama4_text" else {"experts_implementation": way}
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options).eval()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", WAYS)
def test_nothing_but_attention_is_left_and_no_bit_changes(family, way):
    model = mixture(way, family)
    expected = generate(model)
    with abft.protect(model, "global") as handle:
        assert generate(model) == expected and handle.detections == []
    assert set(handle.unchecked) <= {"attention", "matmul without a weight"}
    assert bits(checked_pass(model, PROMPT)) == bits(checked_pass(model, PROMPT, checks=False))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
def test_each_product_of_each_weight_is_checked_in_training(way, product, autocast, backend):
    model = mixture(way)
    clean = checked_pass(model, PROMPT, [], autocast)
    assert clean[2] == []
    for name in ("model.layers.1.mlp.experts", "model.layers.0.mlp.gate"):
        faults = [doubled(product, name)]
        struck = checked_pass(model, PROMPT, faults, autocast, checks=False)
        *results, mismatches = checked_pass(model, PROMPT, faults, autocast)
        assert bits(results) == bits(list(struck[:2]))
        # In bf16, the score of an expert that is not chosen may leave no trace.
        assert bits(results) != bits(list(clean[:2])) or (autocast and name.endswith("gate"))
        assert [(one.layer, one.product) for one in mismatches] == [(name, product)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("defers", [False, True], ids=["at once", "as on a GPU"])
def test_a_fault_in_either_weights_product_is_repaired(way, defers):
    model, fault = mixture(way), Fault(step=2, site="matmul", module="*.0.mlp.experts", bits=30, count=1000)
    expected, sizes = generate(model), set()
    for seed in range(4):
        with FaultInjector([fault], seed=seed).inference(model):
            assert generate(model) != expected
        with abft.protect(model, "global") as handle, FaultInjector([fault], seed=seed).inference(model) as injector:
            handle._defers = defers
            assert generate(model) == expected
        assert [(one.layer, one.repaired) for one in handle.detections] == [("model.layers.0.mlp.experts", True)]
        sizes.add(len(injector.flips))
    assert len(sizes) == 2


@pytest.mark.parametrize("way", ["eager", "grouped_mm"])
def test_an_expert_that_changed_in_memory_is_named_and_a_stuck_fault_stops(way):
    model = mixture(way)
    handle = abft.protect(model)
    model(PROMPT)
    stuck = Fault(step=0, site="matmul", module="*.experts", bits=30, kind="permanent")
    with FaultInjector([stuck]).inference(model), pytest.raises(UnrecoverableFault, match="experts was wrong in 4"):
        model(PROMPT)
    for expert in range(4):
        flip(model.model.layers[1].mlp.experts.down_proj, 30, expert * 32 * 48)
    with pytest.raises(LLMFTError, match=r"layers\.1\.mlp\.experts\.down_proj has changed in memory"):
        model(PROMPT)
    handle.remove()


def test_the_share_of_a_mixtral_is_as_high_as_a_llamas():
    shares = []
    for name in ("tiny-llama", "tiny-mixtral"):
        handle = abft.protect(model := tiny_model(name), "global")
        model(PROMPT)
        shares.append(1 - sum(handle.unchecked.values()))
    assert 0.9 < shares[0] <= shares[1]


def test_experts_that_multiply_in_another_way_are_named(capsys):
    class OwnExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(2, 4, 4))

        def forward(self, x):
            return (x[:, None, None] * self.weights).sum((1, 3))

    abft.protect(model := nn.Sequential(nn.Linear(4, 4), OwnExperts()))
    model(torch.randn(3, 4))
    assert "Unchecked: 1." in capsys.readouterr().err


def test_gathered_weights_are_taken_for_right_and_a_line_says_so(capsys):
    abft.protect(model := mixture("batched_mm"))
    generate(model)
    assert capsys.readouterr().err.count("flip in the stored weights goes unseen") == 1


def test_backward_products_that_are_out_of_reach_get_a_warning():
    class RecomputedExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(2, 4, 4))

        def forward(self, x):
            return checkpoint(torch.bmm, x, self.weights, use_reentrant=True)

    model = RecomputedExperts()
    with Protection(model, "global", False, None) as protection, pytest.warns(LLMFTWarning, match="backward products"):
        TrainingChecks(protection).attach()
        model(torch.randn(2, 3, 4))
