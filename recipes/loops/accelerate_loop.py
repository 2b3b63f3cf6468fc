"""python recipes/loops/accelerate_loop.py [--model distilbert/distilgpt2] [--steps 40]

A hand-written Accelerate loop under Guard. Start it with torchrun or `accelerate launch` for several ranks. Run it
again, and it goes on from its newest good checkpoint.
"""

import argparse
import sys

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, FaultDetector, Guard, UnrecoverableFault, latest_checkpoint
from lightning_llmft.finetune import CausalLM, TextData

ACCUMULATION = 2


def main(name: str, steps: int, out: str) -> None:
    set_seed(0)
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),  # without it, CPU ranks would not find each other
        gradient_accumulation_steps=ACCUMULATION,
        project_dir=out,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
    )
    model, text = CausalLM(name).model, TextData(tokenizer=name).train_dataloader()
    loader = DataLoader(text.dataset, 2, shuffle=True, collate_fn=text.collate_fn, generator=torch.Generator())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    guard = Guard(accelerator, model, optimizer, callbacks=[FaultDetector(), DualRecovery()], max_grad_norm=1.0)
    if checkpoint := latest_checkpoint(out):
        accelerator.load_state(str(checkpoint))

    steps_an_epoch = -(-len(loader) // ACCUMULATION)
    while guard.step < steps:
        epoch, done = divmod(guard.step, steps_an_epoch)
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done * ACCUMULATION):
            with accelerator.accumulate(model):
                loss = guard.backward(lambda batch: model(**batch).loss, batch)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and (guard.step % 10 == 0 or guard.step == steps):
                accelerator.print(f"step {guard.step} on {accelerator.num_processes} ranks: loss {loss.item():.6f}")
                accelerator.save_state(f"{out}/checkpoint-{guard.step}")
            if guard.step == steps:
                break
    guard.close()
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny-llama")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="runs/accelerate")
    options = parser.parse_args()
    try:
        main(options.model, options.steps, options.out)
    except UnrecoverableFault as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
