"""python recipes/loops/hf_trainer.py [--model distilbert/distilgpt2] [--steps 40]

transformers' Trainer with the callbacks attached. Start it with torchrun or `accelerate launch` for several ranks. Run
it again, and it goes on from its newest good checkpoint.
"""

import argparse
import sys

import torch
from transformers import Trainer, TrainingArguments

from lightning_llmft import DualRecovery, FaultDetector, UnrecoverableFault, attach, latest_checkpoint
from lightning_llmft.finetune import CausalLM, TextData


def main(name: str, steps: int, out: str) -> None:
    arguments = TrainingArguments(
        out,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        logging_steps=10,
        save_steps=10,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    text = TextData(tokenizer=name).train_dataloader()
    trainer = Trainer(CausalLM(name).model, arguments, data_collator=text.collate_fn, train_dataset=text.dataset)

    attach(trainer, callbacks=[FaultDetector(), DualRecovery()])
    trainer.train(resume_from_checkpoint=latest_checkpoint(out))

    loss = [row["loss"] for row in trainer.state.log_history if "loss" in row] or [float("nan")]
    trainer.accelerator.print(f"step {trainer.state.global_step} on {arguments.world_size} ranks: loss {loss[-1]:.6f}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny-llama")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="runs/hf")
    options = parser.parse_args()
    try:
        main(options.model, options.steps, options.out)
    except UnrecoverableFault as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
