"""fabric run --devices 2 recipes/loops/fabric_loop.py [--model distilbert/distilgpt2] [--steps 40]

A hand-written Fabric loop under Guard, which counts its own accumulation. `fabric run` has replaced `lightning run`;
python and torchrun start it too. Run it again, and it goes on from its newest good checkpoint.
"""

import argparse
import itertools
import os
import sys

import torch
from lightning import Fabric
from torch.utils.data import DataLoader, DistributedSampler

from lightning_llmft import DualRecovery, FaultDetector, Guard, UnrecoverableFault, latest_checkpoint
from lightning_llmft.finetune import CausalLM, TextData

ACCUMULATION = 2


def main(name: str, steps: int, out: str) -> None:
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    fabric = Fabric(devices=devices, num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // devices)
    if "LT_CLI_USED" not in os.environ:  # `fabric run` has launched it
        fabric.launch()
    fabric.seed_everything(0)
    model, text = CausalLM(name).model, TextData(tokenizer=name).train_dataloader()
    sampler = DistributedSampler(text.dataset, fabric.world_size, fabric.global_rank)
    loader = DataLoader(text.dataset, 2, sampler=sampler, collate_fn=text.collate_fn)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-4))

    guard = Guard(fabric, model, optimizer, [FaultDetector(), DualRecovery()], max_grad_norm=1.0, dirpath=out)
    state = {"model": model, "optimizer": optimizer}
    if checkpoint := latest_checkpoint(out):
        fabric.load(checkpoint, state, weights_only=True)

    def epochs():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    def compute_loss(batch):
        return model(**batch).loss / ACCUMULATION

    for number, batch in enumerate(itertools.islice(epochs(), guard.step * ACCUMULATION, steps * ACCUMULATION), 1):
        sync = number % ACCUMULATION == 0
        with fabric.no_backward_sync(model, enabled=not sync):
            loss = guard.backward(compute_loss, fabric.to_device(batch), sync=sync)
        if sync:
            optimizer.step()
            optimizer.zero_grad()
            if guard.step % 10 == 0 or guard.step == steps:
                fabric.print(f"step {guard.step} on {fabric.world_size} ranks: loss {ACCUMULATION * loss.item():.6f}")
                fabric.save(f"{out}/step={guard.step}.ckpt", state)
    guard.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny-llama")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="runs/fabric")
    options = parser.parse_args()
    try:
        main(options.model, options.steps, options.out)
    except UnrecoverableFault as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
