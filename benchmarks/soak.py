"""python -m benchmarks.soak

A long run of a small model with a random fault in about every tenth step, beside its clean twin: once with every step
audited, and once with the defaults. With --ranks 2 it runs under DDP, and faults strike the reduce too.

With --bad-device, a tiny Llama with the defaults meets faults at all sites, operators included, and each step is judged
on its own (bad_device/ledger.py). It exits with 1 if fewer than 95% of the faults that changed anything were repaired.
"""

import argparse
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.bad_device.ledger import count_repairs
from benchmarks.bad_device.training import FAMILIES, Recipe, protection, quieten
from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, UnrecoverableFault

SITES = ("activation", "activation_grad", "weight_grad", "matmul", "loss", "weight", "optimizer_state", "update")
LAYERS, TOKENS = 2, 128
WIDTH, VOCABULARY, LENGTH = 64, 256, 32


class SmallLM(LightningModule):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))
            for _ in range(layers)
        )
        self.dropout = nn.Dropout(0.1)

    def training_step(self, tokens: torch.Tensor, _: int = 0) -> torch.Tensor:
        hidden = self.embed(tokens[:, :-1])
        for block in self.blocks:
            hidden = hidden + self.dropout(block(hidden))
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def sequences(count: int, seed: int = 0) -> torch.Tensor:
    """Counting in random strides, which can be learnt but not to a loss of 0."""
    generator = torch.Generator().manual_seed(seed)
    strides = torch.randint(1, 4, (count, LENGTH + 1), generator=generator)
    return (torch.randint(VOCABULARY, (count, 1), generator=generator) + strides.cumsum(1)) % VOCABULARY


def fit(callbacks: list[Callback], layers: int, tokens: int, steps: int, **options: object) -> SmallLM:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    seed_everything(0, verbose=False)
    model, rows = SmallLM(layers), tokens // LENGTH
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu", max_steps=steps, callbacks=callbacks, default_root_dir=folder, **quiet | options
        )
        trainer.fit(model, DataLoader(sequences(rows * 500), rows, shuffle=True))
    return model


def random_faults(count: int, steps: int, sites: list[str], seed: int = 0) -> list[Fault]:
    """Any bit, in 1, 10 or 100 elements, or an operator's own errors. Step 0 has no optimizer state to strike."""
    draw = random.Random(seed)
    faults = []
    for step in sorted(draw.sample(range(1, steps), count)):
        site = draw.choice(sites)
        more = {
            "matmul": {"product": draw.choice(("forward", "input_grad", "weight_grad"))},
            "communication": {"stage": draw.choice(("before_reduce", "after_reduce"))},
        }.get(site, {})
        elements = 1 if site == "loss" else draw.choice((1, 1, 10, 100))
        error = {} if site == "operator" else {"bits": "any", "count": elements}
        faults.append(Fault(step=step, site=site, **error, **more))
    return faults


def bits_of(model: SmallLM) -> list[bytes]:
    moments = [tensor for state in model.trainer.optimizers[0].state.values() for tensor in state.values()]
    return [tensor.detach().numpy().tobytes() for tensor in (*model.parameters(), *moments)]


@torch.no_grad()
def held_out_loss(model: SmallLM) -> float:
    return float(model.eval().training_step(sequences(512, seed=1)))


def bad_device(family: str, count: int, steps: int) -> int:
    quieten()
    faults = random_faults(count, steps, [*SITES, "operator"])
    repairs = count_repairs(Recipe(family=family), faults, protection(), steps)
    print(f"{count} faults, {len(repairs.harmful)} changed a gradient or the state, {repairs.repaired} repaired")
    if repairs.stop:
        print(f"stopped. {repairs.stop}")
    for site in sorted({fault.site for fault in faults}):
        struck = {fault.step for fault in faults if fault.site == site}
        harmful = struck & repairs.harmful
        print(f"  {site}: {len(harmful - repairs.left)} of {len(harmful)} repaired, of {len(struck)} injected")
    return int(repairs.repaired < 0.95 * len(repairs.harmful))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--bad-device", action="store_true")
    parser.add_argument("--family", choices=FAMILIES, default="llama", help="for --bad-device")
    options = parser.parse_args(argv)
    if options.bad_device:
        if options.ranks > 1:
            parser.error("--bad-device runs on one rank")
        return bad_device(options.family, options.faults, options.steps)
    torch.set_num_threads(1)
    sites = [*SITES, *["communication"] * (options.ranks > 1)]
    clean = fit([], LAYERS, TOKENS, options.steps, devices=options.ranks)
    say = print if clean.trainer.is_global_zero else lambda *_, **__: None
    say(f"clean: held-out loss {held_out_loss(clean):.5f}", flush=True)
    for label, every in (("audit_every=1", 1), ("defaults", None)):
        # An audit does not repeat the update.
        faults = random_faults(options.faults, options.steps, [one for one in sites if not every or one != "update"])
        injector, recovery = FaultInjector(faults), DualRecovery(audit_every=every)
        callbacks = [injector, FaultDetector(verbose=False), recovery]
        try:
            model = fit(callbacks, LAYERS, TOKENS, options.steps, devices=options.ranks)
        except UnrecoverableFault as stop:
            say(f"{label}: stopped. {stop}")
            continue
        same = "the same bits" if bits_of(model) == bits_of(clean) else "other bits"
        verdicts = Counter(f"{one.verdict} ({one.action})" for one in recovery.incidents)
        say(f"{label}: {same}, held-out loss {held_out_loss(model):.5f}; {dict(verdicts)}")
        repaired = {one.step for one in recovery.incidents if one.action in ("replay", "rollback")}
        for site in sorted({fault.site for fault in faults}):
            steps = [fault.step for fault in faults if fault.site == site]
            say(
                f"  {site}: {sum(step in repaired for step in steps)} of {len(steps)} repaired at their step",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
