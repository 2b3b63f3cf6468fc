"""What the tests' plans name. Workers import this module."""

import json
import os
import signal
import time
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import TinyLM, sequences

HERE = __name__
MARKUP = '<img src=x onerror="alert(1)">[red]*'


def loaders(batches=10):
    return DataLoader(sequences(8 * batches), batch_size=8, shuffle=True), DataLoader(
        sequences(32, seed=1), batch_size=8
    )


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.training, self.held_out = loaders(7)

    def train_dataloader(self):
        return self.training

    def val_dataloader(self):
        return self.held_out


class Stateful(TinyLM):
    """Running statistics, a counter that the loss reads, and a schedule by epoch."""

    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(16)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, tokens):
        self.passes += self.training
        return self.head(self.statistics(self.blocks(self.embed(tokens)))) * (1 + self.passes / 1000)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Everyday(TinyLM):
    """Makes its head in `setup`, has a schedule over all epochs, and validates on two loaders."""

    def setup(self, stage):
        self.head = nn.Linear(self.head.in_features, self.head.out_features)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss(batch))

    def train_dataloader(self):
        return loaders()[0]

    def val_dataloader(self):
        return [loaders()[1], DataLoader(sequences(8, seed=2), batch_size=8)]

    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class Forgetful(TinyLM):
    """Its warm-up is in no checkpoint."""

    passes = 0

    def loss(self, batch):
        self.passes += 1
        return super().loss(batch) * self.passes


class Unrepeatable(TinyLM):
    generator = torch.Generator()

    def loss(self, batch):
        return super().loss(batch) * torch.rand((), generator=self.generator)


class Fragile(TinyLM):
    """Fails in the way that a fault's value asks for."""

    def forward(self, tokens):
        logits = super().forward(tokens)
        if (logits == 1001).any():
            raise ValueError("logit out of range")
        if (logits == 1002).any():
            os.kill(os.getpid(), signal.SIGKILL)
        if (logits == 1003).any():
            time.sleep(600)
        return logits


def raises(values, generator):
    return torch.full_like(values, 1001)


def dies(values, generator):
    return torch.full_like(values, 1002)


def hangs(values, generator):
    return torch.full_like(values, 1003)


def doubles(values, generator):
    return 2 * values


def classifier(width=16):
    model = nn.Sequential()
    model.add_module(MARKUP, nn.Linear(8, width))
    model.add_module("bend", nn.Tanh())
    model.add_module("out", nn.Linear(width, 4))
    return model


def points():
    inputs = torch.randn(352, 8, generator=torch.Generator().manual_seed(0))
    pairs = list(zip(inputs, inputs[:, :4].argmax(1), strict=True))
    return DataLoader(pairs[:288], batch_size=16, shuffle=True), DataLoader(pairs[288:], batch_size=16)


def accuracy(model, batch):
    return (model(batch[0]).argmax(1) == batch[1]).float().mean()


def plan(**changes):
    base = {
        "model": "tests.support.TinyLM",
        "data": f"{HERE}.loaders",
        "step_trials": 24,
        "full_trials": 6,
        "horizon": 10,
        "clean_runs": 2,
        "paired": True,
        "faults": {"phases": [16], "bits": ["top_exponent", "mantissa"], "counts": [1, 20]},
    }
    return base | changes | {"faults": base["faults"] | changes.get("faults", {})}


def plain_plan(**changes):
    plain = {
        "model": f"{HERE}.classifier",
        "data": f"{HERE}.points",
        "optimizer": {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.01}},
        "loss": "torch.nn.CrossEntropyLoss",
    }
    return plan(**plain | changes)


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "trials.jsonl").read_text().splitlines()]
