"""One recipe, made of habits, under Lightning, `Guard` and `attach`."""

import contextlib
import warnings
from dataclasses import dataclass

import lightning
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, FaultInjector, Guard, attach
from tests.frameworks.loops import arguments, start
from tests.support import VOCABULARY, bits, make_trainer, sequences

STEPS, WIDTH = 10, 16


class Recipe(nn.Module):
    """A habit is a subclass. Several are mixed by inheritance, so each calls `super`."""

    # What a refusal must name, for a habit that cannot be protected.
    refused_for = None

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def collate(self, tokens):
        return tokens[:, :-1].clone(), tokens[:, 1:].clone()

    def hidden(self, inputs, step):
        return self.body(self.embed(torch.as_tensor(inputs)))

    def loss(self, inputs, targets, step):
        logits = self.head(self.hidden(inputs, step))
        return nn.functional.cross_entropy(logits.flatten(0, 1), torch.as_tensor(targets).flatten())

    def no_loss(self):
        """What drops a batch."""
        return None if isinstance(self, lightning.LightningModule) else torch.zeros((), requires_grad=True)

    def forward(self, inputs, targets, step):
        return {"loss": self.loss(inputs, targets, step)}

    def make_optimizer(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 1e-2)

    def the_optimizer(self):
        if not hasattr(self, "optimizer"):
            self.optimizer = self.make_optimizer()
        return self.optimizer

    def between_steps(self, step):
        pass

    def batches(self, accumulation):
        for number, tokens in enumerate(sequences(4 * STEPS * accumulation, 9).split(4)):
            yield {"tokens": tokens, "step": number // accumulation}

    def batch_from(self, row):
        inputs, targets = self.collate(row["tokens"].clone())
        return {"inputs": inputs, "targets": targets, "step": row["step"]}


def mixed(*habits):
    return type("Mixed", (*habits, Recipe), {})


def _acts_between_steps(kind):
    return kind.between_steps is not Recipe.between_steps


def in_lightning(kind, callbacks, accumulation=1, **options):
    class Module(kind, lightning.LightningModule):
        def training_step(self, batch, _):
            return self.loss(**batch)

        def configure_optimizers(self):
            return self.the_optimizer()

    class Between(lightning.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, number):
            if (number + 1) % accumulation == 0:
                model.between_steps(batch["step"])

    model, others = start(Module), [Between()] * _acts_between_steps(kind)
    trainer = make_trainer([*callbacks, *others], STEPS, accumulate_grad_batches=accumulation, **options)
    trainer.fit(model, DataLoader(list(model.batches(accumulation)), None, collate_fn=model.batch_from))
    return model


def in_guard(kind, callbacks, accumulation=1):
    model, accelerator = start(kind), Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    optimizer = accelerator.prepare(model.the_optimizer())
    with Guard(accelerator, model, optimizer, callbacks) if callbacks else contextlib.nullcontext() as guard:
        for batch in map(model.batch_from, model.batches(accumulation)):
            with accelerator.accumulate(model):
                guard.backward(model.loss, **batch) if guard else accelerator.backward(model.loss(**batch))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                model.between_steps(batch["step"])
    return model


def in_attach(kind, callbacks, accumulation=1, trainer_class=transformers.Trainer):
    class Between(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            model.between_steps(state.global_step - 1)

    class Steady(torch.optim.lr_scheduler.LRScheduler):
        """PyTorch's own cannot follow a new parameter group."""

        def get_lr(self):
            return [group["lr"] for group in self.optimizer.param_groups]

        def step(self):
            self._last_lr = self.get_lr()

    model = start(kind)
    options = {"max_steps": STEPS, "per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
    trainer = trainer_class(
        model,
        transformers.TrainingArguments(**arguments(train_sampling_strategy="sequential", **options)),
        data_collator=lambda rows: model.batch_from(rows[0]),
        train_dataset=list(model.batches(accumulation)),
        optimizers=(model.the_optimizer(), Steady(model.the_optimizer())),
        callbacks=[Between()] * _acts_between_steps(kind),
    )
    if callbacks:
        attach(trainer, callbacks)
    with contextlib.redirect_stdout(None):
        trainer.train()
    return model


LOOPS = {"lightning": in_lightning, "guard": in_guard, "attach": in_attach}


def final_bits(model):
    state = {"model": model.state_dict(), "optimizer": model.optimizer.state_dict(), "rng": torch.get_rng_state()}
    return bits(state)


@dataclass
class Outcome:
    """Of a protected run, beside a bare one on healthy hardware."""

    differences: list
    recovery: DualRecovery
    has_struck: bool

    @property
    def blamed_steps(self):
        return [incident.step for incident in self.recovery.incidents if incident.verdict != "reproducible"]


def differences(loop, kind, callbacks, accumulation=1, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(never struck|returned `None`|lr_scheduler.step)")
        clean = final_bits(LOOPS[loop](kind, [], accumulation, **options))
        other = final_bits(LOOPS[loop](kind, callbacks, accumulation, **options))
    return [part for part in clean if clean[part] != other[part]]


def protect(loop, kind, faults=(), accumulation=1, **options):
    recovery, injector = DualRecovery(**{"snapshot_every": 4} | options), FaultInjector(list(faults))
    found = differences(loop, kind, [recovery, *[injector] * bool(faults)], accumulation)
    return Outcome(found, recovery, bool(injector.flips))


def damages(loop, kind, faults, accumulation=1):
    """Whether the faults change or end an unprotected run."""
    try:
        return bool(differences(loop, kind, [FaultInjector(list(faults))], accumulation))
    except (AssertionError, FloatingPointError):
        return True
