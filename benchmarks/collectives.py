"""python -m benchmarks.collectives [--ranks 1 2 4] [--model tiny-llama]

The collectives of a step and the bytes that one rank puts into them, bare and protected, on CPU ranks over gloo. They
are counted by PyTorch's profiler, below every framework.
"""

import argparse
import logging
import math
import os
import socket
import statistics
import tempfile
import warnings

import torch
import torch.multiprocessing
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.profiler import profile

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from lightning_llmft.finetune import CausalLM, TextData

FIRST, LAST, SNAPSHOT_EVERY = 4, 11, 4
_BYTES = {"double": 8, "long int": 8, "float": 4, "int": 4, "unsigned char": 1}


class Traffic(Callback):
    def __init__(self) -> None:
        self.steps: dict[int, tuple[int, int]] = {}

    def on_train_batch_start(self, trainer, *_) -> None:
        self._step, self._profile = trainer.global_step, profile(record_shapes=True)
        self._profile.start()

    def on_train_batch_end(self, *_) -> None:
        self._profile.stop()
        recorded = self._profile.profiler.kineto_results.events()
        events = [event for event in recorded if event.name().startswith("gloo:")]
        inputs = [pair for event in events for pair in zip(event.shapes(), event.dtypes(), strict=True)]
        self.steps[self._step] = len(events), sum(math.prod(shape) * _BYTES[kind] for shape, kind in inputs)


def measure(model: str, layout: str, ranks: int, callbacks: list[Callback]) -> dict[int, tuple[int, int]]:
    seed_everything(0, verbose=False)
    traffic = Traffic()
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if layout == "FSDP2" else "ddp",
        callbacks=[traffic, *callbacks],
        max_steps=LAST + 2,
        logger=False,
        limit_val_batches=0,
        **quiet,
    )
    trainer.fit(CausalLM(model), TextData(tokenizer=model, batch_size=2, max_length=32))
    return traffic.steps


def on_rank(rank: int, ranks: int, port: int, model: str, folder: str) -> None:
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in job.items()}, TORCHELASTIC_RUN_ID="benchmark")
    os.chdir(folder)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    fault = Fault(step=LAST + 1, site="weight_grad", bits=30, parameter="*.norm.weight", rank=ranks - 1)
    for layout in ("DDP", "FSDP2"):
        bare = measure(model, layout, ranks, [])
        protection = [FaultDetector(verbose=False), DualRecovery(snapshot_every=SNAPSHOT_EVERY), FaultInjector([fault])]
        protected = measure(model, layout, ranks, protection)
        added = {step: [now - was for now, was in zip(protected[step], bare[step], strict=True)] for step in bare}
        clean = range(FIRST, LAST + 1)
        cells = [
            [statistics.median_low(bare[step][part] for step in clean) for part in (0, 1)],
            [max(added[step][part] for step in clean) for part in (0, 1)],
            added[LAST + 1],
        ]
        if rank == 0:
            print(
                f"| {layout} | {ranks} | " + " | ".join(f"{count}; {size:,} B" for count, size in cells) + " |",
                flush=True,
            )
    torch.distributed.destroy_process_group()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--model", default="tiny-llama")
    options = parser.parse_args(argv)
    print("| Strategy | Ranks | Bare step | Added to a clean step, at most | Added by a repaired fault |")
    print("|---|---|---|---|---|", flush=True)
    for ranks in options.ranks:
        with socket.socket() as probe, tempfile.TemporaryDirectory() as folder:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
            probe.close()
            torch.multiprocessing.spawn(on_rank, (ranks, port, options.model, folder), nprocs=ranks)


if __name__ == "__main__":
    main()
