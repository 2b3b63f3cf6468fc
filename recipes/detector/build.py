"""python -m recipes.detector.build --texts DIR

Runs the campaigns behind the shipped detector, trains it and evaluates it. Killed, it goes on where it was.
docs/model-card.md says which public texts DIR must hold.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from lightning_llmft import campaign
from lightning_llmft.campaign.evaluation import Decisions, Evaluation, decisions, tables
from lightning_llmft.campaign.passes import read_runs
from lightning_llmft.campaign.summary import plain_console
from lightning_llmft.campaign.training import train
from lightning_llmft.cli.main import main as llmft
from lightning_llmft.detection.scoring import DEFAULT_RATE

TEXTS = {
    "wiki": "wikitext2_valid.txt",
    "instructions": "self_instruct_seed_tasks.jsonl",
    "plays": "tinyshakespeare.txt",
    "maths": "gsm8k_test.jsonl",
    "answers": "gsm8k_test.jsonl",
}
DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
BF16 = "bf16-mixed"


class Run(NamedTuple):
    model: dict[str, Any]
    text: str
    batch: tuple[int, int]
    trials: int
    phases: list[int]
    precision: str = "32-true"
    device: str = "cpu"

    @property
    def family(self) -> str:
        return {DISTILGPT2: "gpt2", SMOLLM2: "llama"}.get(self.model["model"], self.model["model"])


def small(family: str, layers: int, width: int, optimizer: str = "adamw", rate: float = 2e-3) -> dict[str, Any]:
    return {"model": family, "layers": layers, "width": width, "optimizer": optimizer, "learning_rate": rate}


def tuned(name: str, rate: float = 5e-5, lora_rank: int = 0) -> dict[str, Any]:
    return {"model": name, "optimizer": "fused_adamw", "learning_rate": rate, "lora_rank": lora_rank}


def usual(family: str, text: str) -> Run:
    return Run(small(family, 3, 64), text, (4, 32), 2000, [12, 60, 250, 600])


# No family and no text of a test run occurs in training.
RUNS = {
    "train": {
        "gpt2-2": Run(small("gpt2", 2, 64, "fused_adamw"), "python", (4, 32), 1500, [12, 25, 100, 400, 800]),
        "gpt2-4-sgd": Run(small("gpt2", 4, 64, "sgd", 0.1), "wiki", (8, 64), 800, [12, 60, 300]),
        "gpt2-2-bf16": Run(small("gpt2", 2, 64), "instructions", (2, 128), 800, [14, 80, 300], BF16),
        "neox-3": Run(small("gpt_neox", 3, 96), "instructions", (2, 128), 1000, [12, 40, 150, 400]),
        "neox-2-bf16": Run(small("gpt_neox", 2, 64), "wiki", (4, 32), 1000, [20, 100, 500], BF16),
        "opt-3-adafactor": Run(small("opt", 3, 64, "adafactor", 1e-2), "python", (1, 64), 1500, [12, 50, 200, 700]),
        "opt-3": usual("opt", "instructions"),
        "phi-3": usual("phi", "plays"),
        "gptj-3": usual("gptj", "python"),
        "falcon-3": usual("falcon", "plays"),
        "cohere-3": usual("cohere", "wiki"),
        "qwen3-3": usual("qwen3", "instructions"),
        "gemma2-3": usual("gemma2", "plays"),
        "olmo2-3": usual("olmo2", "python"),
        "mixtral-3": usual("mixtral", "wiki"),
        "distilgpt2": Run(tuned(DISTILGPT2), "wiki", (1, 128), 360, [12, 70, 190]),
        "distilgpt2-padded": Run(tuned(DISTILGPT2), "instructions", (2, 64), 240, [25, 120]),
        "distilgpt2-lora": Run(tuned(DISTILGPT2, 3e-4, 8), "python", (1, 128), 240, [20, 140]),
    },
    "test-small": {
        "llama-2": Run(small("llama", 2, 64), "answers", (4, 32), 3000, [12, 60, 250, 990]),
        "llama-4-bf16": Run(small("llama", 4, 64), "maths", (1, 384), 1500, [12, 100, 490], BF16),
    },
    "test-pretrained": {
        "smollm2": Run(tuned(SMOLLM2), "maths", (1, 128), 1100, [30, 400, 1005]),
    },
}
GPU_RUNS = {
    "gpu": {
        "gpt2-12-gpu": Run(small("gpt2", 12, 768, rate=3e-4), "plays", (8, 512), 1000, [30, 490], BF16, "cuda"),
        "llama-12-gpu": Run(small("llama", 12, 768, rate=3e-4), "answers", (8, 512), 1000, [30, 490], BF16, "cuda"),
    },
}


def plan(run: Run, texts: Path) -> dict[str, Any]:
    source = str(texts / TEXTS[run.text]) if run.text in TEXTS else "pydoc_data"
    tokenizer = "tiny" if run.model.get("layers") else run.model["model"]
    data = {"source": source, "tokenizer": tokenizer, "batch_size": run.batch[0], "max_length": run.batch[1]}
    if run.text == "answers":  # packed as plain text
        data["fields"] = ["answer"]
    return {
        "model": {"class_path": "recipes.detector.workloads.Workload", "init_args": run.model},
        "data": {"class_path": "lightning_llmft.finetune.TextData", "init_args": data | {"held_out": 0}},
        "trainer": {"gradient_clip_val": 1.0},
        "devices": run.device,
        "step_trials": run.trials,
        "faults": {
            "sites": ["activation", "activation_grad", "weight_grad"],
            "bits": {"sign": 1, "exponent": 8},
            "counts": {1: 2, 10: 1, 100: 1},
            "phases": run.phases,
            "precisions": run.precision,
        },
    }


def print_held_out(out: Path) -> None:
    """Each training run is scored by a model that has seen neither its family nor its text."""
    runs = RUNS["train"]
    passes = dict(zip(runs, read_runs([out / name for name in runs]), strict=True))
    decided: dict[str, Decisions] = defaultdict(list)
    for name, run in runs.items():
        others = [passes[key] for key, other in runs.items() if other.family != run.family and other.text != run.text]
        setting = run.family if run.model.get("layers") else f"{run.family}, pretrained"
        decided[setting] += decisions(passes[name], train(others), DEFAULT_RATE)
    print("\nEach family held out in turn:")
    for table in tables({family: Evaluation(one) for family, one in decided.items()}):
        plain_console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/detector"), metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=[*RUNS, *GPU_RUNS], default=list(RUNS), help="parts to run")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    if missing := sorted({name for name in TEXTS.values() if not (arguments.texts / name).is_file()}):
        parser.error(f"{arguments.texts} lacks {', '.join(missing)}")

    model = arguments.out / "model.txt"
    for part, runs in (RUNS | GPU_RUNS).items():
        if part not in arguments.only:
            continue
        folders = [str(arguments.out / name) for name in runs]
        for run, folder in zip(runs.values(), folders, strict=True):
            campaign.run(plan(run, arguments.texts), folder, workers=arguments.workers)
        if part == "train":
            model.unlink(missing_ok=True)
            command = ["train", *folders, "--out", str(model)]
        else:
            command = ["evaluate", *folders, *(["--model", str(model)] if model.exists() else [])]
        print(f"\n{part}: llmft detector {' '.join(command)}")
        if status := llmft(["detector", *command]):
            raise SystemExit(status)
        if part == "train":
            print_held_out(arguments.out)


if __name__ == "__main__":
    main()
