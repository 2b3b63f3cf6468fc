"""Recovery under DeepSpeed, through Accelerate's Guard and transformers' Trainer."""

import functools
import operator
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from accelerate import Accelerator, DeepSpeedPlugin

from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    Guard,
    UnrecoverableFault,
    UnsupportedSetup,
    latest_checkpoint,
)
from lightning_llmft.finetune.tiny import byte_tokenizer
from lightning_llmft.integrations import deepspeed
from lightning_llmft.integrations.patching import wrap
from tests.distributed.strategies import expect
from tests.distributed.zero import LOOPS, Setup, outcome_of, under_guard, under_trainer
from tests.frameworks.loops import BATCH, adam, arguments, batches
from tests.ranks import on_ranks, rank
from tests.support import VOCABULARY, flip, gradient_fault, on_any_rank, sequences, weight_fault

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="the oldest set has no DeepSpeed")

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def cpu_adam():
    """The first offloaded optimizer compiles for longer than ranks may take."""
    build = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
    path = os.environ["PATH"] + f"{os.pathsep}{Path(sys.executable).parent}"
    subprocess.run([sys.executable, "-c", build], env=os.environ | {"DS_ACCELERATOR": "cpu", "PATH": path}, check=True)


def incidents(recovery):
    return [(one.step, one.action, one.rank) for one in recovery.incidents if one.verdict != "reproducible"]


def keeps_the_promises(train, module="blocks.0.mlp.0", parameter="blocks.1.mlp.2.weight"):
    clean = train(None)
    expect(train([healthy := DualRecovery(audit_every=4)]).differences(clean), [])
    expect(incidents(healthy), [])

    in_pass = Fault(step=2, site="activation", module=module, corruption=lambda values, _: values / 0, rank=1)
    in_weight = weight_fault(13, bits="sign", parameter=parameter, rank=0)
    for fault in (in_pass, in_weight):
        assert on_any_rank("weights" in train([FaultInjector([fault])]).differences(clean))
    recovery = DualRecovery(probation=0)
    expect(train([FaultInjector([in_pass, in_weight]), recovery]).differences(clean), [])
    expect(incidents(recovery), [(2, "replay", 1), (13, "rollback", 0)])
    assert int(re.search(r"ran (\d+) steps", message := recovery.incidents[-1].message)[1]) >= 10, message


@pytest.mark.parametrize(
    ("loop", "stage", "precision", "accumulation", "clip"),
    [
        case if case == ("trainer", 2, "bf16", 2, 0.5) else slow(*case)
        for loop in LOOPS
        for stage in range(4)
        for precision in ("no", "bf16")
        for case in [(loop, stage, precision, 2, 0.5), (loop, stage, precision, 1, 0.0)]
    ],
)
@on_ranks(2)
def test_each_stage_keeps_the_promises(loop, stage, precision, accumulation, clip):
    keeps_the_promises(functools.partial(LOOPS[loop], Setup(stage, precision, accumulation, clip)))


OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
OWN_SCHEDULER = {
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 3e-3, "warmup_num_steps": 20}},
}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
VARIANTS = {
    "offload-2": ("guard", Setup(2, "bf16", zero=OFFLOAD)),
    "offload-3": (
        "trainer",
        Setup(3, "bf16", zero=OFFLOAD | {"offload_param": {"device": "cpu", "pin_memory": False}}),
    ),
    "fp16-0": ("guard", Setup(0, "fp16")),
    "fp16-2": ("trainer", Setup(2, "fp16")),
    "fp16-3": ("guard", Setup(3, "fp16")),
    "fp32-sums-1": ("guard", Setup(1, "bf16", more=FP32_SUMS)),
    "fp32-sums-2": ("guard", Setup(2, "bf16", more=FP32_SUMS)),
    "overlap-1": ("guard", Setup(1, zero={"overlap_comm": True, "round_robin_gradients": True})),
    "own-scheduler-2": ("trainer", Setup(2, more=OWN_SCHEDULER)),
    "own-scheduler-3": ("guard", Setup(3, more=OWN_SCHEDULER, zero={"sub_group_size": 2000})),
}


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_adam")
@pytest.mark.parametrize("variant", VARIANTS)
@on_ranks(2)
def test_other_settings_keep_the_promises(variant):
    loop, setup = VARIANTS[variant]
    keeps_the_promises(functools.partial(LOOPS[loop], setup))


def llama(vocabulary=300):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))


def llama_with_lora():
    import peft

    return peft.get_peft_model(llama(VOCABULARY), peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))


@pytest.mark.slow
@on_ranks(2)
def test_lora_with_checkpointing_under_stage_3():
    rows = [{"input_ids": row, "labels": row} for row in sequences(BATCH * 18)]
    setup = Setup(3, "bf16", make_model=llama_with_lora)
    train = functools.partial(under_trainer, setup, rows=rows, gradient_checkpointing=True)
    keeps_the_promises(train, module="*.mlp.up_proj", parameter="*.mlp.down_proj.weight")


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_adam")
@pytest.mark.parametrize(("stage", "zero"), [(2, None), (3, OFFLOAD)], ids=["2", "offload-3"])
@on_ranks(2)
def test_flips_in_master_weights_and_moments_are_rolled_back(stage, zero):
    """With a snapshot from the middle of the run, where the offloaded Adam's own count has to go back too."""

    def train(callbacks, *, strikes):
        def strike(engine, steps):
            master, state = next(iter(engine.basic_optimizer.state.items()))
            if strikes and rank() == 1 and (struck := {9: master, 14: state["exp_avg"]}.get(steps)) is not None:
                # In the next pass, and once. Between steps it would be taken for an edit.
                def once(*_):
                    hook.remove()
                    flip(struck, 31, element=40, unseen=True)

                hook = engine.register_forward_pre_hook(once)

        return under_guard(Setup(stage, "bf16", 1, zero=zero), callbacks, between=strike)

    clean = train(None, strikes=False)
    assert on_any_rank("masters and moments" in train(None, strikes=True).differences(clean))
    expect(train([recovery := DualRecovery(snapshot_every=5, probation=0)], strikes=True).differences(clean), [])
    expect(incidents(recovery), [(9, "rollback", 1), (14, "rollback", 1)])
    assert any("restored step 5 " in one.message for one in recovery.incidents), recovery.incidents


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "stage"), [("guard", 1), ("guard", 3), ("trainer", 2), ("trainer", 3)])
@on_ranks(2)
def test_a_checkpoint_and_a_stop_resume_exactly(loop, stage):
    train = functools.partial(LOOPS[loop], Setup(stage, "bf16"))
    clean = train(None)
    stuck = weight_fault(8, kind="permanent", bits="sign", rank=1)
    with pytest.raises(UnrecoverableFault, match="persistent") as stop:
        train([FaultInjector([stuck]), DualRecovery(snapshot_every=6)], save_at=5)
    expect(latest_checkpoint(".").resolve(), stop.value.checkpoint.resolve())
    expect(set(train([DualRecovery()], resume=stop.value.checkpoint).differences(clean)) - {"logged"}, set())

    recovery, checkpoint = DualRecovery(probation=0), stop.value.checkpoint.with_name("checkpoint-5")
    resumed = train([FaultInjector([weight_fault(9, bits="sign", rank=1)]), recovery], resume=checkpoint)
    expect(set(resumed.differences(clean)) - {"logged"}, set())
    expect(incidents(recovery), [(9, "rollback", 1)])


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_adam")
@pytest.mark.parametrize("zero", [None, OFFLOAD], ids=["plain", "offload"])
@on_ranks(2)
def test_a_skipped_step_leaves_nothing_behind(zero):
    """DeepSpeed skips such a step too, so even a bare run has these bits."""
    train = functools.partial(under_guard, Setup(3 if zero is None else 2, zero=zero), spoil=3)
    recovery = DualRecovery(probation=0)
    outcome = train([FaultInjector([weight_fault(5, bits="sign", rank=1)]), recovery])
    expect([(one.step, one.action) for one in recovery.incidents], [(3, "skip"), (5, "rollback")])
    expect(set(outcome.differences(train(None))) - {"logged"}, set())


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_fault_in_the_reduce_is_replayed(stage):
    def train(callbacks, *, strikes):
        def strike(engine, steps):
            def once(original, *args, **kwargs):
                remove()
                original(*args, **kwargs)
                if rank() == 1:
                    engine.optimizer.averaged_gradients[1][0].view(-1)[3] = 1e6

            if strikes and steps == 9:
                remove = wrap(engine, "backward", once)

        return under_guard(Setup(stage, accumulation=1), callbacks, between=strike)

    clean = train(None, strikes=False)
    assert on_any_rank("weights" in train(None, strikes=True).differences(clean))
    expect(train([recovery := DualRecovery(probation=0)], strikes=True).differences(clean), [])
    expect(incidents(recovery), [(9, "replay", None)])


@pytest.mark.slow
@on_ranks(2)
def test_a_hard_batch_is_no_jump_of_the_flat_moments():
    def harden(engine, steps):
        if steps == 5:
            wrap(engine, "backward", lambda original, loss, **options: original(loss * 1e3, **options))

    outcome = under_guard(Setup(2, accumulation=1, clip=0.0), [detector := FaultDetector()], between=harden)
    assert max(state["exp_avg_sq"].max() for state in outcome.engine.basic_optimizer.state.values()) > 1e-2
    expect([alarm for alarm in detector.alarms if alarm.kind == "state_jump"], [])


@pytest.mark.slow
@on_ranks(2)
def test_evaluations_and_a_probation_under_stage_3():
    """Weights stay gathered after an evaluation, and a probation looks back and replays every step."""
    train = functools.partial(under_trainer, Setup(3), eval_strategy="steps", eval_steps=4, label_names=[])
    faults = [gradient_fault(9, rank=1), weight_fault(12, bits="sign", parameter="head.bias", rank=0)]
    outcome = train([FaultInjector(faults), recovery := DualRecovery(snapshot_every=6, probation=4)])
    expect(outcome.differences(clean := train(None)), [])
    expect(incidents(recovery), [(9, "replay", 1), (12, "rollback", 0)])
    assert on_any_rank("weights" in train([FaultInjector(faults)]).differences(clean))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_flip_in_the_reference_model_of_dpo(stage):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    def train(callbacks, *, strikes):
        def strike(*_):
            if strikes and rank() == 0 and trainer.state.global_step == 3:
                hook.remove()
                weight = trainer.ref_model.module.model.layers[0].mlp.down_proj.weight
                flip(getattr(weight, "ds_tensor", weight), 29, unseen=True)

        # Or a model this small would never gather from the struck partition again.
        setup = Setup(stage, accumulation=1, zero={"stage3_max_reuse_distance": 0}, make_model=llama)
        models = setup.start(), setup.start()
        options = {"max_steps": 6, "gradient_accumulation_steps": 1, "bf16": False, "gradient_checkpointing": False}
        rows = Dataset.from_list([{"prompt": f"{n}:", "chosen": f"{n + 1}", "rejected": f"{n * n}"} for n in range(96)])
        settings = DPOConfig(**arguments(deepspeed=setup.config(), **options))
        trainer = DPOTrainer(*models, settings, train_dataset=rows, processing_class=byte_tokenizer())
        hook = trainer.ref_model.register_forward_pre_hook(strike)
        return outcome_of(trainer, callbacks)

    clean = train(None, strikes=False)
    assert on_any_rank("weights" in train(None, strikes=True).differences(clean))
    expect(train([recovery := DualRecovery(probation=0)], strikes=True).differences(clean), [])
    expect(incidents(recovery), [(3, "rollback", 0)])


def guarded(setup, callbacks):
    model = setup.start()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=setup.config()))
    engine, optimizer = accelerator.prepare(model, adam(model))
    return engine, Guard(accelerator, engine, optimizer, callbacks)


@pytest.mark.slow
@on_ranks(2)
def test_what_cannot_be_exact_is_refused_by_name():
    batch = batches(1)[0]
    for setup, named in [
        (Setup(3, zero={"zero_hpz_partition_size": 2}), "zero_hpz_partition_size"),
        (Setup(2, more={"flops_profiler": {"enabled": True}}), "flops_profiler"),
    ]:
        engine, guard = guarded(setup, [DualRecovery()])
        with guard, pytest.raises(UnsupportedSetup, match=f"{named}.*switch that off"):
            guard.backward(engine, batch)

    engine, guard = guarded(Setup(2), [DualRecovery()])
    del engine.optimizer.micro_step_id  # as another release might
    with guard, pytest.raises(UnsupportedSetup, match=r"lacks optimizer\.micro_step_id: install DeepSpeed"):
        guard.backward(engine, batch)

    engine, guard = guarded(Setup(2), [DualRecovery()])
    with guard, pytest.raises(UnsupportedSetup, match=r"before its window is complete.*accelerator\.accumulate"):
        guard.backward(engine, batch, sync=False)

    for stage in (2, 3):
        engine, guard = guarded(Setup(stage), [DualRecovery()])
        engine.backward(engine(batch)["loss"])
        with guard, pytest.raises(UnsupportedSetup, match="starts with gradients from before it"):
            guard.backward(engine, batch)


@on_ranks(2)
def test_every_refused_setting_exists():
    """A setting that has moved would no longer be refused."""
    engine, _ = guarded(Setup(3, zero={"offload_optimizer": {}, "offload_param": {}}), [])
    for path, _ in deepspeed._REFUSED.values():
        operator.attrgetter(path)(engine)
    expect(deepspeed.problems(engine), [])
