"""Runs every Python example in the README and docs/, and follows their links."""

import functools
import itertools
import json
import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from accelerate import Accelerator

import lightning_llmft
from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.finetune.tiny import byte_tokenizer, tiny_model
from tests.distributed.zero import Setup
from tests.ranks import rank, run_on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
}


def surroundings(code):
    """What an example takes for granted, at a size that a test can afford."""
    names = {name: getattr(lightning_llmft, name) for name in lightning_llmft.__all__}
    options = {"accelerator": "cpu", "max_steps": 2, "limit_val_batches": 0}
    names |= {"Trainer": functools.partial(lightning.Trainer, **options), "sys": sys}
    data = TextData(tokenizer="tiny", max_length=16)
    names |= {"model": CausalLM("tiny"), "data": data, "trainer": names["Trainer"]()}
    if re.search(r"generate|Guard\(|SFTTrainer", code):
        model = tiny_model("tiny")
        optimizer = torch.optim.AdamW(model.parameters())
        names |= {"model": model, "prompt": torch.tensor([[1, 2, 3]]), "optimizer": optimizer}
        names |= {"loader": list(itertools.islice(data.train_dataloader(), 8))}
    if "accelerator.prepare" in code:
        names |= {"accelerator": Accelerator(cpu=True), "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    if "Guard(fabric" in code:
        fabric = names["fabric"] = lightning.Fabric(accelerator="cpu", devices=1)
        names["model"], names["optimizer"] = fabric.setup(model, optimizer)
    if "SFTTrainer" in code:
        from datasets import Dataset
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        names["SFTTrainer"] = functools.partial(SFTTrainer, processing_class=byte_tokenizer())
        names["args"] = SFTConfig("out", max_steps=2, use_cpu=True, bf16=False, report_to="none")
        names["data"] = Dataset.from_list([{"text": "Some text."}] * 16)
        names["lora"] = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    if "zero3.json" in code:
        import transformers

        (setup := Setup(3, clip=1.0, more={"train_micro_batch_size_per_gpu": "auto"})).start()
        if rank() == 0:
            Path("zero3.json").write_text(json.dumps(setup.config()))
        torch.distributed.barrier()
        sizes = {"max_steps": 2, "use_cpu": True, "gradient_accumulation_steps": 2, "report_to": "none"}
        names["TrainingArguments"] = functools.partial(transformers.TrainingArguments, **sizes)
        names |= {"transformers": transformers, "model": tiny_model("tiny-llama")}
        names["data"] = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32
    if "plan.yaml" in code:
        plan = yaml.safe_load((ROOT / "recipes/campaigns/smoke.yaml").read_text())
        Path("plan.yaml").write_text(yaml.safe_dump(plan | {"step_trials": 4, "full_trials": 0, "paired": False}))
    shutil.copy(files("lightning_llmft") / "detection/model.txt", "my-detector.txt")
    return names


def run_example(name):
    exec(compile(EXAMPLES[name], name, "exec"), surroundings(EXAMPLES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name):
    # In a process of its own, since Accelerate keeps global state. A campaign starts its own.
    ranks = 2 if "deepspeed" in EXAMPLES[name] else 1
    run_example(name) if "campaign.run" in EXAMPLES[name] else run_on_ranks(ranks, run_example, name=name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (
                target,
                anchor,
            )
