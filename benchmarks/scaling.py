"""python -m benchmarks.scaling

How the closed loop's time and memory move with ten times the layers, the tokens and the steps of a small model.
"""

import argparse
import gc
import logging
import pickle
import statistics
import tempfile
import warnings

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.costs import PARTS, Clock
from lightning_llmft import DualRecovery, FaultDetector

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


class Census(Callback):
    """The bytes by which the process's tensors have grown during training."""

    def on_train_start(self, *_: object) -> None:
        self._before = live_storages()

    def on_train_end(self, *_: object) -> None:
        self.bytes = sum(size for address, size in live_storages().items() if self._before.get(address) != size)


def live_storages() -> dict[int, int]:
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter))
    return {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args(argv).steps
    print("| Layers, tokens a step, steps | Bare step | Callbacks | Their tensors | Their state in a checkpoint |")
    print("|---" * 5 + "|")
    for size in ((2, 256, steps), (20, 256, steps), (2, 2560, steps), (2, 256, 10 * steps)):
        clock, census, bare = Clock(), Census(), Census()
        fit([bare], *size[:2], 2)
        with clock.running():
            model = fit([FaultDetector(verbose=False), DualRecovery(observers=[census]), census], *size, profiler=clock)
        last = clock.steps[-100:]
        step = statistics.median(one["bare"] for one in last)
        inside = statistics.median(sum(one[part] for part in PARTS) for one in last)
        state = len(pickle.dumps([callback.state_dict() for callback in model.trainer.callbacks]))
        cells = f"{step * 1e3:.1f} ms | {inside * 1e3:.1f} ms | {(census.bytes - bare.bytes) / 1e6:.1f} MB"
        print(f"| {', '.join(f'{one:,}' for one in size)} | {cells} | {state / 1e3:,.0f} kB |", flush=True)
        del model


if __name__ == "__main__":
    main()
