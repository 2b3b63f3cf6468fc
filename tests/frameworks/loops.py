"""One small training run in each framework. Without callbacks, each is the framework's own plain loop."""

import contextlib
import functools
from dataclasses import dataclass, field

import lightning
import pytorch_lightning
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint import save as save_sharded
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_llmft import Guard, attach
from tests.ranks import rank, world
from tests.released.stored_recipe import SAFELY
from tests.support import VOCABULARY, WIDTH, Block, MemoryLogger, bits, sequences

STEPS, ACCUMULATION, CLIP, BATCH = 12, 2, 0.5, 8
# On CPU ranks, transformers 5.3 loads the optimizer onto "cpu:0", which PyTorch 2.7 does not know.
torch.serialization.register_package(99, lambda _: None, lambda storage, place: storage if "cpu:" in place else None)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())}


@dataclass
class Result:
    model: nn.Module
    optimizers: list
    logged: list
    more: dict = field(default_factory=dict)

    def __post_init__(self):
        states = [(list(one.state.values()), [group["lr"] for group in one.param_groups]) for one in self.optimizers]
        parts = {"weights": list(self.model.parameters()), "optimizers": states, "generator": torch.get_rng_state()}
        self.bits = bits(parts | {"logged": self.logged, **self.more})

    def differences(self, other):
        return [part for part in self.bits if self.bits[part] != other.bits[part]]


def start(make_model=Net):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    lightning.seed_everything(0, verbose=False)
    return make_model()


def shard(model, mesh=None):
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh or init_device_mesh("cpu", (world(),)))
    return model


def batches(steps=STEPS):
    return sequences(BATCH * ACCUMULATION * steps, seed=rank()).split(BATCH)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=4)


def in_lightning(callbacks, package=lightning.pytorch):
    class Module(package.LightningModule, Net):
        forward = Net.forward

        def training_step(self, batch, _):
            self.log("loss", loss := self(batch)["loss"])
            return loss

        def configure_optimizers(self):
            optimizer = adam(self)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay(optimizer), "interval": "step"}}

    model, logger = start(Module), MemoryLogger()
    trainer = package.Trainer(
        accelerator="cpu",
        devices=world(),
        callbacks=list(callbacks or ()),
        max_steps=STEPS,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=CLIP,
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(sequences(BATCH * ACCUMULATION * 5 * world()), BATCH, shuffle=True))
    return Result(model, trainer.optimizers, [row for row in logger.rows if "loss" in row[1]])


def in_accelerate(callbacks, *, sharded=False, precision="no", make_optimizers=None, resume=None, save_at=None):
    model = start()
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=ACCUMULATION, mixed_precision="no" if precision == "fp16" else precision
    )
    assert accelerator.num_processes == world()
    if precision == "fp16":  # Accelerate gives a CPU no scaler
        accelerator.native_amp, accelerator.scaler, accelerator.state._mixed_precision = True, scaler(), "fp16"
    # Accelerate itself shards only on a GPU.
    model = shard(model) if sharded else accelerator.prepare(model)
    optimizers = make_optimizers(model) if make_optimizers else [adam(model)]
    plain_schedulers = [decay(optimizer) for optimizer in optimizers]
    optimizers = [accelerator.prepare(optimizer) for optimizer in optimizers]
    schedulers = [accelerator.prepare(scheduler) for scheduler in plain_schedulers]
    guard = callbacks and Guard(accelerator, model, optimizers, callbacks=callbacks, max_grad_norm=CLIP)
    if resume:
        accelerator.load_state(str(resume))
    logged = []
    for number, batch in list(enumerate(batches(), 1))[ACCUMULATION * guard.step if resume else 0 :]:
        with accelerator.accumulate(model):
            if guard:
                loss = guard.backward(model, batch)["loss"]
            else:
                accelerator.backward(loss := model(batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if accelerator.sync_gradients:
            logged.append(loss.item())
        if number == ACCUMULATION * (save_at or 0):
            accelerator.save_state(f"checkpoint-{save_at}")
    if guard:
        guard.close()
    more = {"scaler": accelerator.scaler and accelerator.scaler.state_dict()}
    return Result(model, [optimizer.optimizer for optimizer in optimizers], logged, more)


def in_fabric(callbacks, *, sharded=False, precision="32-true", resume=None, save_at=None, strategy="auto"):
    """As litgpt does it: the loop counts the accumulation, and sets the learning rate itself."""
    model = start()
    options = {"precision": precision}
    if precision == "16-mixed":
        options = {"plugins": MixedPrecision(precision, "cpu", scaler())}
    if sharded:
        strategy = ModelParallelStrategy(lambda model, mesh: shard(model, mesh["data_parallel"]), world(), 1)
    fabric = lightning.Fabric(accelerator="cpu", devices=world(), strategy=strategy, **options)
    fabric.launch()
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(adam(model))
    guard = callbacks and Guard(fabric, model, optimizer, callbacks=callbacks, max_grad_norm=CLIP)
    state = {"model": model, "optimizer": optimizer}
    if resume:
        fabric.load(resume, state, **SAFELY)
    logged = []
    for number, batch in list(enumerate(batches(), 1))[ACCUMULATION * guard.step if resume else 0 :]:
        sync = number % ACCUMULATION == 0
        weight = (1 + 1 / number) / ACCUMULATION
        with fabric.no_backward_sync(model, enabled=not sync):
            if guard:
                loss = guard.backward(lambda tokens: model(tokens)["loss"] * weight, batch, sync=sync)  # noqa: B023
            else:
                fabric.backward(loss := model(batch)["loss"] * weight)
        if sync:
            if not guard:
                fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
            optimizer.param_groups[0]["lr"] = 0.03 / (8 + number)
            optimizer.step()
            optimizer.zero_grad()
            logged.append(loss.item())
        if number == ACCUMULATION * (save_at or 0):
            fabric.save(f"step={save_at}.ckpt", state)
    if guard:
        guard.close()
    return Result(model, [optimizer.optimizer], logged)


def arguments(**options):
    return {
        "output_dir": "out",
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": 3e-3,
        "max_grad_norm": CLIP,
        "logging_steps": 4,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
        "remove_unused_columns": False,
    } | options


def result_of(trainer, callbacks, resume=None):
    if callbacks:
        attach(trainer, callbacks=callbacks)
    with contextlib.redirect_stdout(None):
        trainer.train(resume_from_checkpoint=resume)
    timed = ("runtime", "per_second")
    logged = [{key: row[key] for key in row if not key.endswith(timed)} for row in trainer.state.log_history]
    return Result(
        trainer.model, [trainer.optimizer.optimizer], logged, {"scheduler": trainer.lr_scheduler.state_dict()}
    )


def in_transformers(callbacks, *, sharded=False, resume=None, save_at=None, make_model=Net, others=(), **options):
    model = start(make_model)
    if save_at:
        options |= {"save_strategy": "steps", "save_steps": save_at}
    rows = [{"tokens": row} for row in sequences(BATCH * (ACCUMULATION * 5 - 1) * world())]  # a short last window
    settings = transformers.TrainingArguments(**arguments(**options))
    trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:16], callbacks=list(others))
    assert settings.world_size == world()
    if sharded:
        shard(model)
        trainer.accelerator.prepare_model = lambda model, **_: model  # or it would add DDP
        trainer.save_model = lambda folder, **_: save_sharded(model.state_dict(), checkpoint_id=folder)
    return result_of(trainer, callbacks, resume)


FRAMEWORKS = {
    "lightning": in_lightning,
    "pytorch_lightning": functools.partial(in_lightning, package=pytorch_lightning),
    "accelerate": in_accelerate,
    "fabric": in_fabric,
    "transformers": in_transformers,
}
