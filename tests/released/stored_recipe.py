"""The training run behind the stored files, in each framework. It uses the public API alone, and must not change.

Campaigns and checkpoints hold digests of a run's bits, so those have to be the same on every processor. Here no sum
is ever rounded: the data are small integers, the loss is L1, and Rprop moves weights by powers of two.
"""

import inspect

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_llmft import Fault, Guard, attach

BATCH, EPOCH = 16, 10
SAVED_AT, LAST_STEP = 30, 40
# Lightning has that argument from 2.6 on.
SAFELY = {"weights_only": True} if "weights_only" in inspect.signature(L.Trainer.fit).parameters else {}

PLAN = {
    "model": "stored_recipe.Module",
    "data": "stored_recipe.loaders",
    "step_trials": 160,
    "full_trials": 6,
    "horizon": 10,
    "clean_runs": 2,
    "paired": True,
    "faults": {"phases": [60], "bits": {"sign": 1, "top_exponent": 4}, "counts": [1, 4]},
}
REPLAYED = Fault(step=15, site="weight_grad", parameter="head.weight", element=3, bits=30)
ROLLED_BACK = Fault(step=21, site="weight", parameter="head.bias", element=1, bits=22)
WRONG_PRODUCT = Fault(step=25, site="matmul", module="head", element=0, corruption=lambda values, _: values + 1)


def examples(count, seed=0):
    """Each row is eight inputs and four targets."""
    inputs = torch.randint(-2, 3, (count, 8), generator=torch.Generator().manual_seed(seed)).float()
    return torch.cat([inputs, inputs[:, :4].abs() - inputs[:, 4:]], dim=1)


def loaders():
    return DataLoader(examples(BATCH * EPOCH), BATCH), DataLoader(examples(2 * BATCH, seed=1), BATCH)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.head = nn.Linear(16, 4)
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            weight.data = torch.randint(-32, 33, weight.shape, generator=generator) / 128

    def forward(self, rows):
        return {"loss": nn.functional.l1_loss(self.head(self.body(rows[:, :8])), rows[:, 8:])}

    def configure_optimizers(self):
        return torch.optim.Rprop(self.parameters(), lr=2**-6, etas=(0.5, 2), step_sizes=(2**-7, 2**-5))


class Module(Net, L.LightningModule):
    def training_step(self, batch, _):
        return self(batch)["loss"]

    def validation_step(self, batch, _):
        self.log("val_loss", self(batch)["loss"])


def in_lightning(callbacks, steps, *, resume=None, save=None, folder="."):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    options = {"max_steps": steps, "limit_val_batches": 0, "enable_checkpointing": saves, "default_root_dir": folder}
    trainer = L.Trainer(accelerator="cpu", callbacks=list(callbacks), **options, **quiet)
    trainer.fit(model := Module(), loaders()[0], ckpt_path=resume, **SAFELY)
    if save:
        trainer.save_checkpoint(save)
    return model


def _guarded_steps(guard, model, optimizer, steps):
    batches = list(loaders()[0])
    while guard.step < steps:
        guard.backward(model, batches[guard.step % EPOCH])
        optimizer.step()
        optimizer.zero_grad()


def in_accelerate(callbacks, steps, *, resume=None, save=None):
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), Net()
    model, optimizer = accelerator.prepare(net, net.configure_optimizers())
    with Guard(accelerator, model, optimizer, callbacks=callbacks) as guard:
        if resume:
            accelerator.load_state(str(resume))
        _guarded_steps(guard, model, optimizer, steps)
        if save:
            accelerator.save_state(f"{save}/checkpoint-{steps}")
    return net


def in_fabric(callbacks, steps, *, resume=None, save=None):
    fabric, net = L.Fabric(accelerator="cpu", devices=1), Net()
    model, optimizer = fabric.setup(net, net.configure_optimizers())
    state = {"model": model, "optimizer": optimizer}
    with Guard(fabric, model, optimizer, callbacks=callbacks) as guard:
        if resume:
            fabric.load(resume, state, **SAFELY)
        _guarded_steps(guard, model, optimizer, steps)
        if save:
            fabric.save(f"{save}/step={steps}.ckpt", state)
    return net


def in_transformers(callbacks, steps, *, resume=None, save=None):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        save or "out",
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="steps" if save else "no",
        save_steps=steps,
        disable_tqdm=True,
        report_to="none",
        remove_unused_columns=False,
    )
    net, rows = Net(), [{"rows": row} for row in examples(BATCH * EPOCH)]
    trainer = Trainer(net, arguments, train_dataset=rows, optimizers=(net.configure_optimizers(), None))
    attach(trainer, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return net


OWN_LOOPS = {"accelerate": in_accelerate, "fabric": in_fabric, "transformers": in_transformers}
