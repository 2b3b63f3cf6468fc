"""python -m benchmarks.shares [--ranks 2] [--width 256] [--layers 4] [--paper]

The host memory of snapshots and the time of a rollback, by formula and measured, for a small Llama on CPU ranks over
gloo. The formula gets bandwidths that are measured apart from the run. `--paper` applies it to 8B and 70B models.
"""

import argparse
import logging
import math
import os
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.finetune.tiny import byte_tokenizer
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.measure.scan import checksum
from lightning_llmft.pytorch.shards import local
from lightning_llmft.recovery.shares import CHUNK_BYTES

EVERY, DEPTH = 5, 3


class Machine(NamedTuple):
    """Bytes a second within a device, from host to device, and of an all-gather's result. Seconds for each chunk."""

    device: float
    host: float
    link: float
    latency: float


class State(NamedTuple):
    """Bytes of the whole model's frozen weights and of what changes, and the collectives that the latter takes."""

    frozen: float
    changing: float
    chunks: float


def memory(state: State, ranks: int) -> float:
    return (state.frozen + 2 * state.changing) / ranks


def restore_seconds(state: State, ranks: int, on: Machine, *, is_sharded: bool) -> float:
    frozen, changing, chunks = state
    from_host = 2 * changing / ranks / on.host
    if is_sharded:
        return from_host + (frozen + 2 * changing) / ranks / on.device
    return from_host + (frozen + 3 * changing) / on.device + changing / on.link + chunks * on.latency


def on_paper() -> None:
    """Llama 3's sizes, AdamW, adapters of rank 16 in fp32, and 4,096 tokens a rank at 400 TFLOP/s."""
    small, large, small_adapters, large_adapters = 8.03e9, 70.55e9, 41.9e6, 207e6
    rows = [
        ("8B, full, bf16", "DDP", 8, small, 0, 6 * small, 3 * 291),
        ("8B, full, bf16", "DDP", 64, small, 0, 6 * small, 3 * 291),
        ("8B, full, fp32", "FSDP2", 8, small, 0, 12 * small, 0),
        ("8B, LoRA", "DDP", 8, small, 2 * small, 12 * small_adapters, 3 * 448),
        ("8B, LoRA", "FSDP2", 8, small, 2 * small, 12 * small_adapters, 0),
        ("70B, full, fp32", "FSDP2", 32, large, 0, 12 * large, 0),
        ("70B, LoRA", "FSDP2", 8, large, 2 * large, 12 * large_adapters, 0),
        ("70B, 4-bit LoRA", "DDP", 8, large, 68.45e9 / 2 + 2 * 2.1e9, 12 * large_adapters, 3 * 1120),
    ]
    print(
        "| Model | Strategy | Ranks | F | C | Each rank | A host of 8 | Restore | 25 steps again |\n" + "|---" * 9 + "|"
    )
    for name, layout, ranks, weights, frozen, changing, tensors in rows:
        state = State(frozen, changing, tensors + changing / CHUNK_BYTES)
        machine = Machine(2e12, 20e9, 200e9 if ranks <= 8 else 40e9, 0.5e-3)
        size = memory(state, ranks) + (68.45e9 / 64 if "4-bit" in name else 0)  # the scales are kept whole
        sizes = " | ".join(f"{one / 1e9:,.1f} GB" if one else "0" for one in (frozen, changing, size, 8 * size))
        restore = restore_seconds(state, ranks, machine, is_sharded=layout != "DDP")
        steps = 25 * 2 * (4 if frozen else 6) * weights * 4096 / 400e12
        print(f"| {name} | {layout} | {ranks} | {sizes} | {restore:.2f} s | {steps:.0f} s |")


def seconds_of(action: Callable[[], object]) -> float:
    """While all ranks do the same, as they do in a rollback."""
    times = []
    for _ in range(9):
        dist.barrier()
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def this_machine(ranks: int) -> Machine:
    large, other = torch.ones(2, 4 * CHUNK_BYTES, dtype=torch.uint8)

    def gather(size: int) -> None:
        dist.all_gather(list(other[: size * ranks].view(ranks, size)), large[:size])
        dist.all_reduce(torch.zeros(1))

    actions = (
        lambda: checksum(large),
        lambda: other.copy_(large),
        lambda: gather(CHUNK_BYTES // ranks),
        lambda: gather(8),
    )
    scan, copy, link, latency = map(seconds_of, actions)
    return Machine(len(large) / scan, len(large) / copy, CHUNK_BYTES / (link - latency), latency)


class Observe(Callback):
    def __init__(self, recovery: DualRecovery) -> None:
        self._recovery = recovery
        self.steps: list[float] = []
        self.restores: list[float] = []

    def on_train_batch_start(self, trainer, *_) -> None:
        self._started, self._snapshots = time.perf_counter(), self._recovery._loop._engine.policy.snapshots
        if trainer.global_step == 2:  # after the self-test
            wrap(self._snapshots, "restore", self._timed)

    def _timed(self, restore, snapshot):
        dist.barrier()
        started = time.perf_counter()
        result = restore(snapshot)
        self.restores.append(time.perf_counter() - started)
        return result

    def on_train_batch_end(self, *_) -> None:
        self.steps.append(time.perf_counter() - self._started)
        self.held, self.newest = self._snapshots._store._held, self._snapshots.kept[-1].step


def measure(layout: str, lora_rank: int, ranks: int, machine: Machine) -> str:
    seed_everything(0, verbose=False)
    module, recovery = CausalLM("model", lora_rank=lora_rank), DualRecovery(snapshot_every=EVERY, probation=0)
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    fault = Fault(step=2 * EVERY + DEPTH, site="weight", bits=22, parameter=trained[-1], rank=ranks - 1)
    # Steps that run again after a fault are checked, so all are, to give the time of one.
    detector, observe = FaultDetector(verbose=False, budget=math.inf), Observe(recovery)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if layout == "FSDP2" else "ddp",
        callbacks=[observe, FaultInjector([fault]), detector, recovery],
        max_steps=fault.step + 1,
        logger=False,
        limit_val_batches=0,
        **quiet,
    )
    trainer.fit(module, TextData(tokenizer="model", batch_size=1, max_length=32))

    moments = [tensor for entry in trainer.optimizers[0].state.values() for tensor in entry.values()]
    frozen = [weight for weight in module.parameters() if not weight.requires_grad]
    changing = [weight for weight in module.parameters() if weight.requires_grad] + moments

    def size_of(tensor: torch.Tensor) -> int:
        return tensor.numel() * tensor.itemsize

    def kept_of(tensor: torch.Tensor) -> int:
        each, rest = divmod(tensor.numel(), ranks)
        return (each + rest) * tensor.itemsize if layout == "DDP" and each >= 64 else size_of(local(tensor))

    chunks = sum(math.ceil(size_of(one) / CHUNK_BYTES) for one in changing if kept_of(one) < size_of(one))
    state = State(sum(map(size_of, frozen)), sum(map(size_of, changing)), chunks)
    exact = sum(map(kept_of, frozen)) + 2 * sum(map(kept_of, changing)) + sum(map(size_of, module.buffers()))
    restore = restore_seconds(state, ranks, machine, is_sharded=layout != "DDP")
    whole = restore + (fault.step - observe.newest + 1) * statistics.median(observe.steps[2:-1])
    (incident,) = (one for one in recovery.incidents if one.verdict == "corrupt_state")
    sizes = f"{memory(state, ranks):,.0f} | {exact:,} | {observe.held:,}"
    times = f"{restore:.2f} s | {observe.restores[-1]:.2f} s | {whole:.2f} s | {incident.seconds:.2f} s"
    return f"| {'LoRA' if lora_rank else 'full'} | {layout} | {sizes} | {times} |"


def on_rank(rank: int, ranks: int, port: int, folder: str) -> None:
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in job.items()}, TORCHELASTIC_RUN_ID="benchmark")
    os.chdir(folder)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    show = (lambda line: print(line, flush=True)) if rank == 0 else str
    machine = this_machine(ranks)
    speeds = ", ".join(
        f"{name} {speed / 1e9:.1f} GB/s" for name, speed in zip(Machine._fields[:3], machine, strict=False)
    )
    show(f"{ranks} ranks: {speeds}, latency {machine.latency * 1e3:.1f} ms\n")
    show(
        "| Trains | Strategy | Bytes: formula | by tensor | held | Restore: formula | took | Rollback: formula | took |"
    )
    show("|---" * 9 + "|")
    for layout in ("DDP", "FSDP2"):
        for lora_rank in (0, 16):
            show(measure(layout, lora_rank, ranks, machine))
    dist.destroy_process_group()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--paper", action="store_true")
    options = parser.parse_args(argv)
    if options.paper:
        return on_paper()
    sizes = {"hidden_size": options.width, "intermediate_size": 3 * options.width, "num_hidden_layers": options.layers}
    with socket.socket() as probe, tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(vocab_size=258, num_attention_heads=4, **sizes)).save_pretrained(f"{folder}/model")
        byte_tokenizer().save_pretrained(f"{folder}/model")
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        return torch.multiprocessing.spawn(on_rank, (options.ranks, port, folder), nprocs=options.ranks)


if __name__ == "__main__":
    main()
