"""python -m benchmarks.io.job small FOLDER --workers 2

A fit whose traffic is known: it reads each of the samples in FOLDER once in each epoch, and nothing else.
"""

import argparse
import logging
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_llmft import IOProfiler

KINDS = {"small": "many small files", "large": "one large file", "mapped": "a memory-mapped file"}
SAMPLES, SAMPLE_BYTES, BATCH, EPOCHS = 1024, 16_384, 32, 2
TRUE_BYTES = SAMPLES * SAMPLE_BYTES * EPOCHS


class Samples(Dataset):
    def __init__(self, kind: str, folder: Path) -> None:
        self._kind, self._folder = kind, folder
        self._source = None

    def write(self) -> "Samples":
        self._folder.mkdir(parents=True, exist_ok=True)
        samples = np.random.default_rng(0).integers(256, size=(SAMPLES, SAMPLE_BYTES), dtype=np.uint8)
        for name, part in enumerate(samples) if self._kind == "small" else [("all", samples)]:
            (self._folder / f"{name}.bin").write_bytes(part.tobytes())
        return self

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        start, whole = index * SAMPLE_BYTES, self._folder / "all.bin"
        if self._kind == "small":
            data = (self._folder / f"{index}.bin").read_bytes()
        elif self._kind == "large":
            with whole.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), SAMPLE_BYTES, start)
        else:
            self._source = np.memmap(whole, mode="r") if self._source is None else self._source
            data = self._source[start : start + SAMPLE_BYTES].tobytes()
        return torch.tensor(np.frombuffer(data, np.uint8)).float()


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(SAMPLE_BYTES, 16)

    def training_step(self, batch: torch.Tensor, _: int) -> torch.Tensor:
        return self.layer(batch / 255).square().mean()

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-5)


def trainer_with(*callbacks, **options) -> Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet | {"max_epochs": EPOCHS} | options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    loader = DataLoader(Samples(options.kind, options.folder), BATCH, num_workers=options.workers)
    trainer_with(IOProfiler(options.folder / "profile", verbose=False)).fit(Model(), loader)


if __name__ == "__main__":
    main()
