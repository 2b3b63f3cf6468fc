"""Small runs under the real DeepSpeed, on CPU ranks."""

import contextlib
import importlib
import io
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

from lightning_llmft import Guard, attach
from tests.frameworks.loops import BATCH, Net, arguments, decay, start
from tests.ranks import rank, world
from tests.support import bits, sequences

STEPS = 16


def prepare_rank():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(world()))
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # DeepSpeed builds with ninja
    from deepspeed import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True  # PyTorch emulates it
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # or it would compile for a minute


@dataclass
class Setup:
    """``zero`` and ``more`` are added to DeepSpeed's ``zero_optimization``, and to the rest of its config."""

    stage: int
    precision: str = "no"
    accumulation: int = 2
    clip: float = 0.5
    zero: dict | None = None
    more: dict | None = None
    make_model: object = Net

    def config(self):
        # Several buckets to a pass. Under stage 3 the smaller weights stay gathered, and the others do not.
        zero = {"stage": self.stage, "reduce_bucket_size": 6000, "stage3_param_persistence_threshold": 2000}
        return {
            "zero_optimization": zero | (self.zero or {}),
            "train_micro_batch_size_per_gpu": BATCH,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clip,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 20, "loss_scale_window": 3},
        } | (self.more or {})

    def start(self):
        prepare_rank()
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        model = start(self.make_model)
        if world() > 1:
            PartialState(cpu=True)  # or Accelerate would not see the other ranks
        return model


class Outcome:
    def __init__(self, engine, logged):
        self.engine, self.logged, inner = engine, logged, engine.basic_optimizer
        self.bits = bits(
            {
                "weights": [getattr(weight, "ds_tensor", weight) for weight in engine.module.parameters()],
                "masters and moments": list(inner.state.items()),
                "rates": [group["lr"] for group in inner.param_groups],
                "counters": [engine.global_steps, engine.skipped_steps, engine.global_samples],
                "scale": engine._get_optimizer_loss_scale(),
                "generator": torch.get_rng_state(),
                "logged": logged,
            }
        )

    def differences(self, other):
        return [part for part in self.bits if self.bits[part] != other.bits[part]]


def under_guard(setup, callbacks, *, resume=None, save_at=None, between=None, spoil=None):
    """``between`` gets the engine and the number of steps done. ``spoil`` names a step whose loss is NaN."""
    model, config = setup.start(), setup.config()
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config), gradient_accumulation_steps=setup.accumulation
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if "optimizer" in config:
        scheduler = DummyScheduler(optimizer := DummyOptim(trained))
    else:
        groups = [{"params": trained[:3], "weight_decay": 0.0}, {"params": trained[3:]}]
        scheduler = decay(optimizer := torch.optim.AdamW(groups, lr=3e-3))
    engine, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    guard = callbacks and Guard(accelerator, engine, optimizer, callbacks, max_grad_norm=setup.clip or None)
    if resume:
        accelerator.load_state(str(resume))

    def compute_loss(tokens, factor):
        return engine(tokens)["loss"] * factor

    logged, batches = [], sequences(BATCH * setup.accumulation * STEPS, seed=rank()).split(BATCH)
    with guard or contextlib.nullcontext():
        for number, batch in list(enumerate(batches))[setup.accumulation * engine.global_steps :]:
            step = number // setup.accumulation
            factor = torch.nan if step == spoil else 1.0
            with accelerator.accumulate(engine):
                if guard:
                    loss = guard.backward(compute_loss, batch, factor)
                else:
                    accelerator.backward(loss := compute_loss(batch, factor))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                norm = guard.grad_norm if guard else accelerator.clip_grad_norm_(None, setup.clip)
                logged.append((loss.item(), optimizer.param_groups[0]["lr"], norm if setup.clip else None))
                if between:
                    between(engine, step + 1)
                if step + 1 == save_at:
                    accelerator.save_state(f"checkpoint-{save_at}")
    return Outcome(engine, logged)


def under_trainer(setup, callbacks, *, resume=None, save_at=None, rows=None, others=(), **options):
    model = setup.start()
    options |= {"gradient_accumulation_steps": setup.accumulation, "max_grad_norm": setup.clip, "max_steps": STEPS}
    options |= {"bf16": setup.precision == "bf16", "fp16": setup.precision == "fp16"}
    if "scheduler" in setup.config():
        options["warmup_steps"] = setup.config()["scheduler"]["params"]["warmup_num_steps"]
    if save_at:
        options |= {"save_strategy": "steps", "save_steps": save_at}
    settings = transformers.TrainingArguments(**arguments(deepspeed=setup.config(), logging_steps=3, **options))
    rows = rows or [{"tokens": row} for row in sequences(BATCH * 9 * world())]  # with a short last window
    trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:16], callbacks=list(others))
    outcome = outcome_of(trainer, callbacks, resume)
    assert (settings.world_size, outcome.engine.zero_optimization_stage()) == (world(), setup.stage)
    return outcome


def outcome_of(trainer, callbacks, resume=None):
    if callbacks:
        attach(trainer, callbacks=callbacks)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(resume_from_checkpoint=resume and str(resume))
    timed = ("runtime", "per_second")
    logged = [{key: row[key] for key in row if not key.endswith(timed)} for row in trainer.state.log_history]
    return Outcome(trainer.model_wrapped, logged)


LOOPS = {"guard": under_guard, "trainer": under_trainer}
