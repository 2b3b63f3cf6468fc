"""transformers' Trainer and TRL's SFTTrainer."""

import functools
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset

from lightning_llmft import (
    ConfigurationError,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    LLMFTWarning,
    UnrecoverableFault,
    attach,
    latest_checkpoint,
)
from lightning_llmft.finetune.tiny import byte_tokenizer, tiny_model
from tests.distributed.strategies import expect
from tests.frameworks.loops import Net, arguments, in_transformers, result_of, start
from tests.ranks import on_ranks, rank
from tests.support import from_all_ranks, gradient_fault, on_any_rank, weight_fault

pytestmark = pytest.mark.slow


def recovers(train, faults, **options):
    clean, recovery = train(None), DualRecovery(**options)
    assert on_any_rank("weights" in train([FaultInjector(faults)]).differences(clean))
    expect(train([FaultInjector(faults), recovery]).differences(clean), [])
    return [(one.step, one.action) for one in recovery.incidents if one.verdict != "reproducible"]


def sft(callbacks, quantised):
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    model, options = start(lambda: tiny_model("tiny-llama")), {}
    if quantised:
        model.save_pretrained(folder := f"base{rank()}")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=four_bits, device_map="cpu"
        )
        options = {"optim": "adamw_8bit"}
    rows = Dataset.from_list([{"text": f"Row {n} says {'la ' * (n % 5)}."} for n in range(64)])
    settings = SFTConfig(**arguments(max_steps=8, per_device_train_batch_size=2, bf16=False, **options))
    # Wide enough for 8-bit moments, which start at 4,096 elements.
    adapters = LoraConfig(r=64, lora_dropout=0.1, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=byte_tokenizer(), peft_config=adapters)
    result = result_of(trainer, callbacks)
    assert {"mean_token_accuracy", "num_tokens", "entropy"} <= result.logged[0].keys()
    if quantised:
        assert any(weight.dtype == torch.uint8 for weight in model.parameters())
        assert any(state["state1"].dtype == torch.uint8 for state in result.optimizers[0].state.values())
    return result


@pytest.mark.parametrize(("ranks", "quantised"), [(1, False), (2, False), (1, True)])
@on_ranks()
def test_trls_sft_trainer_with_lora(ranks, quantised):
    faults = [
        Fault(step=3, site="weight_grad", parameter="*.0.mlp.up_proj.lora_B*", bits="top_exponent", rank=ranks - 1),
        Fault(step=5, site="weight", parameter="*.1.mlp.up_proj.lora_A*", bits="sign", micro_batch=1, rank=0),
        Fault(step=6, site="weight", parameter="*.norm.weight", bits="sign", rank=0),  # frozen
    ]
    found = recovers(functools.partial(sft, quantised=quantised), faults)
    expect(found, [(3, "replay"), (5, "rollback"), (6, "rollback")])


@on_ranks(1)
def test_a_flip_in_four_bit_weights_or_their_scales():
    def flipping(callbacks, part):
        hook = torch.nn.modules.module.register_module_forward_pre_hook
        calls = []

        def strike(module, _):
            if (
                hasattr(getattr(module, "weight", None), "quant_state")
                and calls.append(None) is None
                and len(calls) == 200
            ):
                target = module.weight.data if part == "codes" else module.weight.quant_state.absmax
                target.view(-1).view(torch.uint8)[2] ^= 0x40

        with hook(strike):
            return sft(callbacks, quantised=True)

    clean = sft(None, quantised=True)
    for part in ("codes", "scales"):
        recovery = DualRecovery()
        assert "weights" in flipping(None, part).differences(clean)
        expect(flipping([recovery], part).differences(clean), [])
        expect([incident.action for incident in recovery.incidents], ["rollback"])


@pytest.mark.parametrize("step", [1, 3, 5, 6])
@on_ranks(1)
def test_the_logged_loss_is_repaired_after_a_wrong_update(step):
    faults = [Fault(step=step, site="update", parameter="head.weight", bits=30), gradient_fault(8, micro_batch=0)]
    expect(recovers(in_transformers, faults), [(step, "rollback"), (8, "replay")])


@on_ranks(1)
def test_callbacks_that_edit_and_evaluation():
    class Editor(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.head.weight.grad.mul_(1 / (1 + state.global_step))

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.head.bias.data.add_(0.5)

    train = functools.partial(in_transformers, others=[Editor()], eval_strategy="steps", eval_steps=3)
    expect(recovers(train, [gradient_fault(4), weight_fault(8)]), [(4, "replay"), (8, "rollback")])


@on_ranks(1)
def test_a_nan_batch_is_skipped():
    class Spoilt(Net):
        def forward(self, tokens):
            seen.setdefault(tokens.sum().item(), len(seen))
            return {"loss": super().forward(tokens)["loss"] * (torch.nan if seen[tokens.sum().item()] == 6 else 1)}

    seen, recovery = {}, DualRecovery()
    result = in_transformers([recovery], make_model=Spoilt, max_steps=5)
    expect([(incident.step, incident.action) for incident in recovery.incidents], [(3, "skip")])
    assert all(weight.isfinite().all() for weight in result.model.parameters())


@pytest.mark.parametrize("ranks", [1, 2])
@on_ranks()
def test_resuming_passes_over_a_checkpoint_that_was_cut_short(ranks):
    clean = in_transformers([FaultDetector()], save_at=2, save_total_limit=3)
    expect(sorted(path.name for path in Path("out").glob("checkpoint-*")), [f"checkpoint-{n}" for n in (10, 12, 8)])
    from_all_ranks(None)
    if rank() == 0:
        Path("out/checkpoint-12/llmft-checksums.json").unlink()
        Path("out/checkpoint-10/optimizer.pt").write_bytes(b"")
        with pytest.warns(LLMFTWarning, match="passed over") as caught:
            resumed = in_transformers([DualRecovery()], resume=True)
        expect(sum("passed over" in str(one.message) for one in caught), 2)
    else:
        resumed = in_transformers([DualRecovery()], resume=True)
    expect(set(resumed.differences(clean)) - {"logged"}, set())


def test_a_wrong_trainer():
    with pytest.raises(ConfigurationError, match=r"must be a transformers\.Trainer"):
        attach(object(), callbacks=[FaultDetector()])


@on_ranks(1)
def test_a_stop_saves_the_optimizer_though_other_checkpoints_do_not():
    stuck = FaultInjector([weight_fault(7, kind="permanent")])
    with pytest.raises(UnrecoverableFault) as stop:
        in_transformers([stuck, DualRecovery(snapshot_every=4)], save_at=3, save_only_model=True)
    assert Path("out/checkpoint-6").exists()
    expect((latest_checkpoint("out").name, (stop.value.checkpoint / "optimizer.pt").exists()), ("checkpoint-4", True))


@on_ranks(1)
def test_a_checkpoint_that_sigterm_brings_in_the_middle_of_a_step():
    class Preemption(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 3:
                signal.getsignal(signal.SIGTERM).__self__.is_checkpoint_requested = True  # as its timer does

    def interrupted(callbacks):
        in_transformers(callbacks, others=[Preemption()], enable_jit_checkpoint=True)

    interrupted(None)
    bare = in_transformers(None, resume=True)
    shutil.rmtree("out")
    interrupted([detector := FaultDetector(), DualRecovery()])
    expect((latest_checkpoint("out").name, detector._counts["edits"]), ("checkpoint-3", 0))
    expect(json.loads(Path("out/checkpoint-3/llmft-checksums.json").read_text())["step"], 3)
    expect(in_transformers([DualRecovery()], resume=True).differences(bare), [])
