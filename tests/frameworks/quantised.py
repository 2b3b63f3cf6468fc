"""Fine-tuning with adapters under transformers' Trainer, on a base that is quantised or offloaded."""

import contextlib
import re

import torch
import transformers
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from lightning_llmft import DualRecovery, Fault, FaultInjector
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.pytorch.writes import untraced
from tests.frameworks import loops
from tests.support import bits, sequences

STEPS, DEPTH = 14, 11
_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
BITSANDBYTES = {
    "nf4": _NF4,
    "nf4 twice": _NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16},
    "fp4 in bf16": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}


def load(device="cpu", **options):
    """A Qwen, since bitsandbytes casts its biases in the first pass."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=2, vocab_size=48, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained("base")
    return transformers.AutoModelForCausalLM.from_pretrained("base", **{"device_map": device} | options)


def with_adapters(model, **options):
    # Wide enough for quantised moments, which start at 4,096 elements.
    settings = {"r": 64, "lora_dropout": 0.1, "target_modules": ["up_proj"], "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(**settings | options))


def qlora(kind, device="cpu"):
    model = load(device, quantization_config=transformers.BitsAndBytesConfig(**BITSANDBYTES[kind]))
    return with_adapters(prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False}))


def opened(value):
    """With the tensors that hold a subclass's bytes in its place."""
    if isinstance(value, dict):
        return {key: opened(inner) for key, inner in value.items()}
    return inner_tensors(value) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def flipping(trainer, find, step=DEPTH):
    """Hardware that flips a bit in many bytes of ``find(trainer)`` once, as a step begins. Python sees no write."""
    done = []

    def strike(module, _):
        if module is trainer.model and trainer.state.global_step == step and not done:
            done.append(True)
            memory = untraced(find(trainer))
            memory.view(-1).view(torch.uint8)[max(memory.itemsize - 2, 0) :: memory.itemsize][:256] ^= 0x20

    with torch.nn.modules.module.register_module_forward_pre_hook(strike):
        yield


def train(make_model, callbacks=None, flip=None, resume=None, make_optimizer=None, **options):
    """Returns the bits of all that a run leaves behind, by name."""
    model = loops.start(make_model)
    rows = [{"input_ids": row, "labels": row} for row in sequences(4 * STEPS, length=9)]
    options = loops.arguments(**{"max_steps": STEPS, "per_device_train_batch_size": 2} | options)
    optimizers = make_optimizer and make_optimizer([one for one in model.parameters() if one.requires_grad]), None
    settings = transformers.TrainingArguments(**options)
    trainer = transformers.Trainer(model, settings, train_dataset=rows, optimizers=optimizers)
    if callbacks:
        loops.attach(trainer, callbacks=callbacks)
    with flipping(trainer, flip) if flip else contextlib.nullcontext(), contextlib.redirect_stdout(None):
        trainer.train(resume_from_checkpoint=resume)
    stored = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
    parts = {
        "adapters": {name: weight for name, weight in model.named_parameters() if weight.requires_grad},
        "stored": stored,
        "optimizer": dict(enumerate(trainer.optimizer.state.values())),
        "generator": torch.get_rng_state(),
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
    }
    return bits(opened(parts))


def differences(one, other):
    return [part for part in one if one[part] != other[part]]


def assert_same(one, other, but=()):
    found = [part for part in differences(one, other) if part not in but]
    assert not found, found


def assert_protected(run, flips, replayed="*.0.mlp.up_proj.lora_B*", resumes=True, drifts=False):
    """The three promises for ``run``, which is ``train`` with a set-up. ``flips`` find the tensors to damage.

    A set-up ``drifts`` if even a bare run that resumes ends with other bits than one that does not.
    """
    clean, recovery = run(), DualRecovery()
    assert_same(run([recovery], save_strategy="steps", save_steps=8), clean)
    assert recovery.incidents == [], recovery.incidents

    if resumes:
        # The first loss that a resumed run logs covers fewer steps.
        resumed = run([recovery := DualRecovery(), FaultInjector([fault_at(12, replayed)])], resume="out/checkpoint-8")
        assert_same(resumed, run(resume="out/checkpoint-8") if drifts else clean, but=["losses"])
        assert [(one.step, one.action) for one in recovery.incidents] == [(12, "replay")], recovery.incidents

    assert "adapters" in differences(run([FaultInjector([fault_at(3, replayed)])]), clean)
    for name, flip in flips.items():
        assert "adapters" in differences(run(flip=flip), clean), name
        recovery = DualRecovery(probation=0)  # whose look-back would bring a new snapshot
        repaired = run([FaultInjector([fault_at(3, replayed)]), recovery], flip)
        assert_same(repaired, clean)
        found = [(one.step, one.action) for one in recovery.incidents]
        assert found == [(3, "replay"), (DEPTH, "rollback")], (name, found)
        message = recovery.incidents[-1].message
        assert int(re.search(r"ran (\d+) steps again", message)[1]) >= 10, message


def fault_at(step, parameter):
    return Fault(step=step, site="weight_grad", parameter=parameter, bits="top_exponent")
