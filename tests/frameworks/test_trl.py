"""TRL's DPO and GRPO, which hold a reference model, and samples that must not be drawn twice."""

import ctypes
import functools

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig

from lightning_llmft import (
    ConfigurationError,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    LLMFTWarning,
    UnsupportedSetup,
    attach,
)
from lightning_llmft.finetune.tiny import byte_tokenizer, tiny_model
from lightning_llmft.recovery.python_state import saved
from tests.distributed.strategies import expect
from tests.distributed.zero import Outcome, Setup
from tests.frameworks.loops import Net, arguments, result_of, shard, start
from tests.ranks import on_ranks, rank
from tests.support import from_all_ranks, on_any_rank, sequences

FAULTS = [
    Fault(step=11, site="weight", parameter="*.1.input_layernorm.weight", bits="sign", count=16, rank=0),
    Fault(step=13, site="activation", module="*.0.mlp", bits="top_exponent", region="row", rank=0),
]


@functools.cache  # under ZeRO 3, a model that is made later has no whole weights
def base():
    start(lambda: tiny_model("tiny-llama")).save_pretrained("base")
    from_all_ranks(None)  # rank 0 has written it
    return "base"


def begin(zero):
    """Returns the model's folder, and the trainer's options."""
    folder = base()
    if zero is None:
        start()
        return folder, {}
    (setup := Setup(zero, more={"train_micro_batch_size_per_gpu": 2})).start()
    return folder, {"deepspeed": setup.config()}


def adapters(lora):
    return LoraConfig(r=4, lora_dropout=0.1, target_modules=["up_proj"], task_type="CAUSAL_LM") if lora else None


def finish(trainer, callbacks, meddle):
    if meddle:
        meddle(trainer)
    if not trainer.args.deepspeed:
        return result_of(trainer, callbacks)
    if callbacks:
        attach(trainer, callbacks=callbacks)
    trainer.train()
    return Outcome(trainer.model_wrapped, [row.get("loss") for row in trainer.state.log_history])


def dpo(callbacks, meddle=None, lora=False, zero=None, **options):
    from trl import DPOConfig, DPOTrainer

    model, more = begin(zero)
    rows = Dataset.from_list([{"prompt": f"{n}:", "chosen": f"{n + 1}", "rejected": f"{n * n}"} for n in range(128)])
    settings = DPOConfig(**arguments(max_steps=14, per_device_train_batch_size=2, bf16=False, **options, **more))
    parts = {"train_dataset": rows, "processing_class": byte_tokenizer(), "peft_config": adapters(lora)}
    return finish(DPOTrainer(model, None, settings, **parts), callbacks, meddle)


def grpo(callbacks, meddle=None, lora=False, zero=None, **options):
    from trl import GRPOConfig, GRPOTrainer

    def judge(completion_ids, **_):
        bill.append(completion_ids)
        return [float(sum(token % 2 for token in tokens)) for tokens in completion_ids]

    model, more = begin(zero)
    sizes = {"max_steps": 14, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    settings, bill = GRPOConfig(**arguments(**sizes, bf16=False, beta=0.04, **options, **more)), []
    rows = Dataset.from_list([{"prompt": f"Row {n}:"} for n in range(64)])
    parts = {"train_dataset": rows, "processing_class": byte_tokenizer(), "peft_config": adapters(lora)}
    trainer = GRPOTrainer(model, judge, settings, **parts)
    trainer.log = functools.partial(without_times, trainer, trainer.log)
    result = finish(trainer, callbacks, meddle)
    result.bits["bill"] = bill
    return result


def without_times(trainer, log, *args):
    for name in [name for name in trainer._metrics["train"] if "time" in name]:
        del trainer._metrics["train"][name]
    log(*args)


def flip_at(step, choose, when=lambda: True):
    """As the hardware would: in the middle of a forward pass, and without a trace."""

    def meddle(trainer):
        def strike(*_):
            if trainer.state.global_step == step and when() and signs:
                signs.pop().value ^= 0x80

        model, weight = choose(trainer)
        signs = [ctypes.c_uint8.from_address(getattr(weight, "_local_tensor", weight).data_ptr() + 3)] * (rank() == 0)
        model.register_forward_pre_hook(strike)

    return meddle


def in_reference(trainer):
    return trainer.ref_model.model.norm, trainer.ref_model.model.norm.weight


def repairs(recovery):
    return [(one.step, one.action) for one in recovery.incidents if one.verdict != "reproducible"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "train", "options"),
    [
        (1, dpo, {}),
        (2, dpo, {}),
        (1, grpo, {}),
        (1, grpo, {"num_iterations": 2, "steps_per_generation": 3}),
        (2, grpo, {"steps_per_generation": 1}),
        (1, dpo, {"lora": True}),
        (1, grpo, {"lora": True}),
        (2, dpo, {"zero": 3}),
        (2, grpo, {"zero": 2}),
        (2, grpo, {"zero": 3}),
    ],
)
@on_ranks()
def test_the_three_promises_without_a_second_call_of_the_judge(ranks, train, options):
    clean, detector, recovery = train(None, **options), FaultDetector(), DualRecovery()
    expect(train([detector, DualRecovery()], **options).differences(clean), [])
    assert detector._counts["snapshots"] <= 4
    assert on_any_rank("weights" in train([FaultInjector(FAULTS)], **options).differences(clean))
    expect(train([FaultInjector(FAULTS), recovery], **options).differences(clean), [])
    expect(repairs(recovery), [(11, "rollback"), (13, "replay")])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@on_ranks()
def test_a_flip_in_the_reference_model(ranks):
    clean, recovery = dpo(None), DualRecovery()
    assert "weights" in dpo(None, flip_at(6, in_reference)).differences(clean)
    expect(dpo([recovery], flip_at(6, in_reference)).differences(clean), [])
    expect(repairs(recovery), [(6, "rollback")])
    assert "trainer.ref_model.model.norm.weight" in recovery.incidents[-1].message


@pytest.mark.slow
@on_ranks(1)
def test_a_reference_model_that_follows_the_policy():
    train = functools.partial(dpo, sync_ref_model=True, ref_model_sync_steps=4)
    expect(train([FaultInjector(FAULTS), DualRecovery()]).differences(train(None)), [])


@pytest.mark.slow
@on_ranks(1)
def test_a_flip_during_generation_is_repaired_and_told():
    def in_policy(trainer):
        return trainer.model.model.norm, trainer.model.model.norm.weight

    recovery = DualRecovery()
    with pytest.warns(LLMFTWarning, match="step 6: the state was damaged while samples were generated"):
        result = grpo([recovery], flip_at(6, in_policy, when=lambda: not torch.is_grad_enabled()))
    expect([action for _, action in repairs(recovery)], ["rollback"])
    assert result.model.model.norm.weight[0] > 0
    expect(len(result.bits["bill"]), 14)


class Distiller(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        with torch.no_grad():
            weight = self.teacher(**inputs)["loss"]
        return model(**inputs)["loss"] * weight


def distil(callbacks, meddle=None, sharded=False, kind=Distiller):
    rows = [{"tokens": row} for row in sequences(256)]
    trainer = kind(start(), transformers.TrainingArguments(**arguments()), train_dataset=rows)
    trainer.teacher = Net().eval()
    if sharded:
        shard(trainer.model), shard(trainer.teacher)
        trainer.accelerator.prepare_model = lambda model, **_: model
    if meddle:
        meddle(trainer)
    return result_of(trainer, callbacks)


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), pytest.param(2, True, marks=pytest.mark.slow)])
@on_ranks()
def test_a_teacher_is_covered_like_frozen_weights(ranks, sharded):
    flip = flip_at(6, lambda trainer: (trainer.teacher, trainer.teacher.blocks[0].norm.weight))
    clean, recovery, copied = distil(None, sharded=sharded), DualRecovery(), []
    assert on_any_rank("weights" in distil(None, flip, sharded).differences(clean))
    original = saved._SavedTensor.__init__
    saved._SavedTensor.__init__ = lambda self, value, scope: copied.append(value) or original(self, value, scope)
    expect(distil([recovery], flip, sharded).differences(clean), [])
    expect([action for _, action in repairs(recovery)], ["rollback"])
    expect([one.shape for one in copied if isinstance(one, torch.nn.Parameter)], [])


@pytest.mark.slow
@on_ranks(2)
def test_teachers_may_differ_between_ranks():
    def own_teacher(trainer):
        trainer.teacher.head.bias.data += rank()

    recovery = DualRecovery()
    expect(distil([recovery], own_teacher).differences(distil(None, own_teacher)), [])
    expect(repairs(recovery), [])


@on_ranks(1)
def test_a_trainer_that_would_pay_the_judge_again_is_refused():
    with pytest.raises(UnsupportedSetup, match="Distiller, which would call its reward function or judge again"):
        distil([DualRecovery()], lambda trainer: setattr(trainer, "reward_funcs", [print]))


@on_ranks(1)
def test_a_callback_given_to_the_trainer_points_to_attach():
    settings = transformers.TrainingArguments(**arguments())
    rows = [{"tokens": row} for row in sequences(32)]
    trainer = transformers.Trainer(start(), settings, train_dataset=rows)
    trainer.add_callback(FaultDetector())
    for use in (trainer.train, lambda: transformers.Trainer(start(), settings, callbacks=[FaultDetector()])):
        with pytest.raises(ConfigurationError, match=r"attach\(trainer, callbacks=\[FaultDetector"):
            use()


@on_ranks(1)
def test_a_trainer_that_bypasses_the_wrapped_step_is_told():
    class Bypassing(transformers.Trainer):
        def get_batch_samples(self, *args):
            self.training_step = functools.partial(transformers.Trainer.training_step, self)
            return super().get_batch_samples(*args)

    with pytest.warns(LLMFTWarning, match="Bypassing has trained without `training_step`"):
        distil([FaultDetector()], kind=Bypassing)


@on_ranks(1)
def test_a_release_that_lacks_a_private_name_is_refused():
    trainer = transformers.Trainer(start(), transformers.TrainingArguments(**arguments()))
    del transformers.Trainer._get_grad_norm
    with pytest.raises(UnsupportedSetup, match=rf"transformers {transformers.__version__}: .* lacks _get_grad_norm"):
        attach(trainer, callbacks=[FaultDetector()])
