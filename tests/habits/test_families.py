"""Model families of transformers keep their bits. The lengths vary, so position tables grow and shrink."""

import functools

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, Fault, FaultInjector
from tests.support import VOCABULARY, TinyLM, assert_same, fit, same_weights, sequences

LENGTHS = [6, 7, 12, 5, 15, 6, 20, 9]
SHORT = {"max_position_embeddings": 8}
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **fields}}


ORIGINAL = {"original_max_position_embeddings": 8}
VARIANTS = {
    "llama": {},
    "llama dynamic": rope("dynamic", factor=2.0) | SHORT,
    "llama yarn": rope("yarn", factor=4.0, **ORIGINAL) | {"max_position_embeddings": 32},
    "llama llama3": rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "llama without cache": {"use_cache": False},
    "phi3 longrope": rope("longrope", short_factor=[1.0] * 8, long_factor=[3.0] * 8) | ORIGINAL,
    "phi": {},
    "mistral sliding": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.01},
    "qwen2 dynamic": rope("dynamic", factor=2.0) | SHORT,
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8}
    | {"q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gemma": {"head_dim": 16},
    "gemma2 sliding": {"head_dim": 16, "sliding_window": 4},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "cohere": {},
    "olmo2": {},
    "granite": {},
    "stablelm": {},
    "starcoder2": {},
    "gpt2": {},
    "gpt2 without cache": {"use_cache": False},
    "gpt_neox dynamic": rope("dynamic", factor=2.0) | SHORT,
    "gptj": {"rotary_dim": 8},
    "opt layerdrop": {"ffn_dim": 48, "word_embed_proj_dim": 32, "layerdrop": 0.3},
    "bloom": {},
    "falcon alibi": {"alibi": True},
    "falcon": {},
    "xglm": {"ffn_dim": 48} | SHORT,
    "mamba": {"state_size": 4},
}
QUICK = ("llama dynamic", "xglm")


class Family(TinyLM):
    def __init__(self, variant):
        super(TinyLM, self).__init__()
        config = transformers.AutoConfig.for_model(variant.split()[0], **SMALL | VARIANTS[variant])
        self.lr, self.model = 3e-3, transformers.AutoModelForCausalLM.from_config(config)

    def loss(self, batch):
        return self.model(batch, labels=batch).loss


def batches():
    return DataLoader([sequences(2, length, seed) for seed, length in enumerate(LENGTHS)], None)


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in VARIANTS]
)
def test_audits_and_a_rollback_keep_the_bits(variant):
    run = functools.partial(fit, make_model=lambda: Family(variant), data=batches, steps=len(LENGTHS))
    bare, audited = run(), run([DualRecovery(audit_every=1)])
    assert_same(audited, bare)
    assert not audited.faults

    name = next(name for name, weight in bare.model.named_parameters() if weight.dim() == 2 and "emb" not in name)
    flip = [Fault(step=7, site="weight", parameter=name, element=40, bits=22)]
    assert not same_weights(run([FaultInjector(flip)]), bare)
    repaired = run([DualRecovery(probation=0), FaultInjector(flip)])
    assert_same(repaired, bare)
    assert repaired.faults == [(7, "corrupt_state", "rollback")]
    assert all(torch.isfinite(weight).all() for weight in bare.model.parameters())
