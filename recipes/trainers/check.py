"""Runs real trainers under `llmft run`, unedited, and compares their bits: `make trainers`.

Each trains a tiny model four times: bare; protected; with two faults and no recovery; and with those and recovery.
Axolotl, ms-swift and LlamaFactory are each installed at their own pins, in an environment of their own.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from lightning_llmft.finetune.tiny import byte_tokenizer, tiny_model

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LEAST_DEPTH = 10


@dataclass(frozen=True)
class Row:
    """Without ``requirements``, it runs in this environment. ``fault_steps`` are counted as the trainer does."""

    command: str
    packages: str
    requirements: str = ""
    python: str = "3.11"
    fault_steps: tuple[int, int] = (12, 16)


def zero(stage: int) -> Row:
    return Row(f"trl sft --config sft.yaml --deepspeed zero{stage}.json --nproc_per_node 2", "trl deepspeed")


ROWS = {
    "trl-sft": Row("trl sft --config sft.yaml", "trl"),
    "trl-dpo": Row("trl dpo --config dpo.yaml", "trl"),
    "trl-grpo": Row("trl grpo --config grpo.yaml", "trl"),
    "ddp": Row("trl dpo --config dpo.yaml --nproc_per_node 2", "trl"),
    "qlora": Row(
        "accelerate launch --num_processes 1 --module trl.scripts.sft --config sft.yaml --use_peft --load_in_4bit "
        "--optim adamw_8bit",
        "trl accelerate bitsandbytes",
    ),
    **{f"zero-{stage}": zero(stage) for stage in (1, 2, 3)},
    "manual": Row("python manual.py", "lightning", fault_steps=(24, 32)),
    "axolotl": Row("axolotl train axolotl.yaml", "axolotl", "axolotl==0.21.0", python="3.12"),
    "ms-swift": Row("swift sft swift.yaml", "ms-swift", "ms-swift==4.6.0 torch==2.13.0"),
    "llamafactory": Row(
        "llamafactory-cli train llamafactory.yaml",
        "llamafactory",
        "llamafactory==0.9.5 torch==2.9.1 torchvision==0.24.1 torchaudio==2.9.1",
    ),
}


def write_inputs(folder: Path) -> None:
    shutil.copytree(HERE, folder, ignore=shutil.ignore_patterns("check.py", "__pycache__"))
    tiny_model("tiny-llama").save_pretrained(folder / "tiny")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder / "tiny")
    sums = [(f"{a} plus {b}?", f"It is {a + b}.", f"Maybe {a * b}!") for a in range(16) for b in range(12)]
    turns = [[{"role": "user", "content": ask}, {"role": "assistant", "content": good}] for ask, good, _ in sums]
    sets = {
        "chats": [{"messages": messages} for messages in turns],
        "pairs": [{"prompt": ask, "chosen": good, "rejected": bad} for ask, good, bad in sums],
        "prompts": [{"prompt": ask} for ask, _, _ in sums],
    }
    for name, rows in sets.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for stage in (1, 2, 3):
        config = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        )
        config |= {"bf16": {"enabled": "auto"}}
        config |= {"zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}}
        (folder / f"zero{stage}.json").write_text(json.dumps(config))


def programs_for(name: str, row: Row, environments: Path) -> Path:
    if not row.requirements:
        return Path(sys.executable).parent
    uv, home = [sys.executable, "-m", "uv", "-q"], environments / name
    subprocess.run([*uv, "venv", "--allow-existing", "--python", row.python, home], check=True)
    # In one call, so that this project's ranges must fit the trainer's pins.
    wanted = [*row.requirements.split(), "-e", ROOT]
    subprocess.run([*uv, "pip", "install", "--python", home, *wanted], check=True)
    return home / "bin"


def train(command: str, folder: Path, programs: Path) -> dict[str, object]:
    """What the run ended with."""
    shutil.rmtree(folder, ignore_errors=True)
    write_inputs(folder)
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",  # a GPU's kernels need not repeat bit for bit
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "DO_NOT_TRACK": "1",
    }
    with (log := folder / "log.txt").open("w") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output}
        if subprocess.run(shlex.split(command), check=False, **options).returncode:
            raise RuntimeError(f"`{command}` failed; see {log}")
    [saved] = (last := folder / "out/checkpoint-20").glob("*.safetensors")
    weights = sorted((name, weight.double().numpy().tobytes()) for name, weight in load_file(saved).items())
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    return {
        "weights": hashlib.sha256(repr(weights).encode()).hexdigest(),
        "last loss": repr(history[-1]["loss"]),
        "calls of the judge": bill.read_text() if (bill := folder / "bill.txt").exists() else None,
    }


def check(name: str, row: Row, out: Path, environments: Path) -> dict[str, object]:
    programs, (early, late) = programs_for(name, row, environments), row.fault_steps
    faults = (
        f"--fault site=weight,step={early},parameter=*.1.self_attn.v_proj*,bits=sign,count=16 "
        f"--fault site=activation,step={late},module=*.0.mlp,bits=top_exponent,region=row"
    )
    runs = {
        "recovered": f"llmft run {faults} --",
        "bare": "",
        "healthy": "llmft run --",
        "unprotected": f"llmft run --no-recovery {faults} --",
    }
    ends = {kind: train(f"{prefix} {row.command}", out / name / kind, programs) for kind, prefix in runs.items()}
    events = {kind: events_of(out / name / kind) for kind in ("healthy", "recovered")}
    repairs = [one for one in events["recovered"] if one["event"] == "incident" and one["verdict"] != "reproducible"]
    depth = max(map(int, re.findall(r"ran (\d+) steps again", " ".join(one["message"] for one in repairs))), default=0)
    checks = {
        "healthy: same bits": ends["healthy"] == ends["bare"] and events["healthy"][-1]["steps"] >= 20,
        "the faults do damage": ends["unprotected"]["weights"] != ends["bare"]["weights"],
        "one rollback, one replay": [one["action"] for one in repairs] == ["rollback", "replay"]
        and depth >= LEAST_DEPTH,
        "recovered: same bits": ends["recovered"] == ends["bare"],
    }
    return {"versions": versions(row, programs), "depth": depth, "failed": [one for one in checks if not checks[one]]}


def events_of(folder: Path) -> list[dict]:
    return list(map(json.loads, (folder / "out/llmft-events.jsonl").read_text().splitlines()))


def versions(row: Row, programs: Path) -> str:
    code = "import importlib.metadata as m, sys; print(*(f'{one} {m.version(one)}' for one in sys.argv[1:]), sep=', ')"
    names = [*row.packages.split(), "transformers", "torch"]
    return subprocess.check_output([programs / "python", "-c", code, *names], text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/trainers"))
    parser.add_argument("--environments", type=Path, default=Path("runs/environments"), help="they take about 20 GB")
    arguments, failures = parser.parse_args(), 0
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"there is no row {', '.join(unknown)}")
    print("| Row | Versions | Steps rolled back | Result |\n|---|---|---|---|")
    for name in arguments.rows or ROWS:
        try:
            found = check(name, ROWS[name], arguments.out.resolve(), arguments.environments.resolve())
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            found = {"versions": "", "depth": "", "failed": [str(error)]}
        failures += bool(found["failed"])
        result = f"FAILED: {'; '.join(found['failed'])}" if found["failed"] else "same bits"
        print(f"| {name} | {found['versions']} | {found['depth']} | {result} |", flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
