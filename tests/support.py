"""A two-layer language model, and the means to compare runs bit for bit."""

import json
import random
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from lightning_llmft.integrations.lightning.private import fit_without_unpickling
from lightning_llmft.pytorch.writes import untraced

VOCABULARY, WIDTH = 48, 32
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH), nn.Dropout(0.1))

    def forward(self, hidden):
        return hidden + self.mlp(self.norm(hidden))


class TinyLM(L.LightningModule):
    """Dropout is on, the learning rate changes at every step, and the loss is logged by step and by epoch."""

    def __init__(self, lr=3e-3):
        super().__init__()
        self.lr = lr
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def optimizer(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=self.lr)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def sequences(count, length=17, seed=0):
    """Counting in random strides: learnable, and never the same twice."""
    generator = torch.Generator().manual_seed(seed)
    strides = torch.randint(1, 3, (count, length), generator=generator)
    return (torch.randint(VOCABULARY, (count, 1), generator=generator) + strides.cumsum(1)) % VOCABULARY


def loader(batches=10, shuffle=True):
    return DataLoader(sequences(8 * batches), batch_size=8, shuffle=shuffle)


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass


@dataclass
class Run:
    model: L.LightningModule
    trainer: L.Trainer
    generators: list

    def callback(self, kind):
        return next(callback for callback in self.trainer.callbacks if isinstance(callback, kind))

    @property
    def incidents(self):
        return [(item.step, item.verdict, item.action) for item in self.callback(DualRecovery).incidents]

    @property
    def faults(self):
        """The incidents that blame the hardware."""
        return [incident for incident in self.incidents if incident[1] != "reproducible"]

    @property
    def alarms(self):
        return self.callback(FaultDetector).alarms

    @property
    def flips(self):
        return self.callback(FaultInjector).flips

    @property
    def logged(self):
        return [row for row in self.trainer.logger.rows if not any(key.startswith("llmft/") for key in row[1])]

    def count(self, name):
        return next(row[f"llmft/{name}"] for _, row in reversed(self.trainer.logger.rows) if "llmft/steps" in row)

    def state(self):
        trainer = self.trainer
        for module in self.model.modules():
            if hasattr(module, "reshard"):  # validation leaves FSDP2's weights gathered
                module.reshard()
        return {
            # Not state_dict(), for which FSDP would gather.
            "model": dict([*self.model.named_parameters(), *self.model.named_buffers()]),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "scaler": trainer.precision_plugin.state_dict(),
            "counters": trainer.fit_loop.state_dict(),
            "generators": self.generators,
        }


def make_trainer(callbacks=(), steps=25, **options):
    if options.get("precision") == "16-mixed" and "accelerator" not in options:
        # Lightning itself would fall back to bf16 on a CPU.
        scaler = torch.amp.GradScaler("cpu", init_scale=options.pop("init_scale", 2.0**12), growth_interval=5)
        options["plugins"] = [MixedPrecision(options.pop("precision"), "cpu", scaler)]
    if callable(options.get("strategy")):  # a strategy serves one Trainer
        options["strategy"] = options["strategy"]()
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_steps": steps,
        "logger": MemoryLogger(),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(callbacks=(), make_model=TinyLM, data=loader, validation=None, ckpt_path=None, **options):
    L.seed_everything(0, verbose=False)
    model, trainer = make_model(), make_trainer(callbacks, **options)
    fit_without_unpickling(trainer, model, data(), validation, ckpt_path=ckpt_path)
    generators = [torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()]
    return Run(
        model, trainer, generators + torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else generators
    )


def bits(value):
    """``value`` with every tensor and float as its bits, so that NaN equals NaN and 0.0 differs from -0.0."""
    if isinstance(value, torch.Tensor):
        dense = getattr(value, "_local_tensor", value).detach().cpu().to_dense().flatten()
        return value.dtype, value.shape, dense.clone().view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [bits(inner) for inner in value]
    return value.hex() if isinstance(value, float) else value


def from_all_ranks(value):
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def on_any_rank(holds):
    return any(from_all_ranks(holds))


def same_weights(one, other):
    return bits(one.model.state_dict()) == bits(other.model.state_dict())


def assert_same(run, bare, logs=True):
    mine, theirs = bits(run.state()), bits(bare.state())
    differing = [part for part in theirs if mine[part] != theirs[part]]
    assert not differing, differing
    if logs:
        assert bits(run.logged) == bits(bare.logged), (run.logged, bare.logged)


def recover(hardware, recovery=None, others=lambda: [], logs=True, detector=None, **options):
    """Shows that a fault damages an unprotected run, and that a protected one ends like a clean one.

    ``hardware`` is a list of faults, or makes a callback that corrupts. ``others`` makes the recipe's callbacks.
    """

    def broken():
        return hardware() if callable(hardware) else FaultInjector(hardware)

    clean = fit(others(), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*never struck")  # faults that wait for a replay
        unprotected = fit([broken(), *others()], **options).state()
    assert on_any_rank(any(bits(unprotected[part]) != bits(clean.state()[part]) for part in ("model", "optimizers")))
    run = fit([broken(), detector or FaultDetector(), recovery or DualRecovery(), *others()], **options)
    assert_same(run, clean, logs)
    return run


def gradient_fault(step, bits=30, **fields):
    """Sets the top exponent bit of a small number: large, yet finite."""
    return Fault(step=step, site="weight_grad", bits=bits, **{"parameter": "blocks.0.mlp.0.weight"} | fields)


def weight_fault(step, bits=22, **fields):
    """Changes one weight by less than half, which only a checksum can see."""
    return Fault(step=step, site="weight", bits=bits, **{"parameter": "blocks.1.mlp.2.weight"} | fields)


def flip(tensor, bit, element=0, unseen=False):
    """Through ``.data``, or ``unseen`` by any Python code, as hardware does it."""
    (untraced(tensor) if unseen else tensor.data).view(-1).view(torch.int32)[element] ^= 1 << bit


def once():
    """True the first time that it is called with a true condition. Hardware keeps no state that is rewound."""
    done = []

    def first(condition=True):
        if condition and not done:
            done.append(True)
            return True
        return False

    return first


def events(path="llmft-events.jsonl"):
    """Without the ``progress`` records, whose places depend on the clock."""
    records = map(json.loads, Path(path).read_text().splitlines())
    return [record for record in records if record.get("event") != "progress"]
