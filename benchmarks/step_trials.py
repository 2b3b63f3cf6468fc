"""python -m benchmarks.step_trials recipes/campaigns/gpt2.yaml

The cost of a step trial over that of a bare forward and backward pass, and a worker's memory as trials go by.
Trials and bare passes take turns in one process. Run it on an idle machine.
"""

import argparse
import logging
import platform
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_llmft.campaign.clean_run import clean_run
from lightning_llmft.campaign.folder import encode
from lightning_llmft.campaign.plan_checks import checked_plan
from lightning_llmft.campaign.schedule import trial_jobs
from lightning_llmft.campaign.step_trials import step_trials
from lightning_llmft.campaign.survey import survey
from lightning_llmft.campaign.trial_runner import Fork, TrialRunner
from lightning_llmft.campaign.trials import Target, Trials
from lightning_llmft.files.yaml_files import read_yaml


def measure(runner: TrialRunner, folder: Path, device: str) -> None:
    plan = runner.plan
    trials = Trials(plan, [Target(**target) for target in survey(runner)["targets"]])
    [(precision, phase)] = trials.groups("step")
    saved = clean_run(runner, precision, [phase], folder)["forks"][phase]
    module = runner.module().to(device)
    batch = move_data_to_device(runner.batches.training[0].fresh_copy(), torch.device(device))
    trial_seconds, bare_seconds, memory = [], [], []

    def now() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def timed(_: str) -> Iterator[dict[str, Any]]:
        started, columns = now(), {}
        yield columns
        encode(columns)
        between = now()
        module.zero_grad()
        module(batch).backward()
        trial_seconds.append(between - started)
        bare_seconds.append(now() - between)

    started = now()
    for job in trial_jobs(plan, trials, done=(), workers=1):
        step_trials(runner, [trials[unit] for unit in job], Fork(folder / saved["file"], saved["position"]), timed)
        memory.append(f"{psutil.Process().memory_info().rss / 1e6:,.0f} MB after {len(trial_seconds):,}")
    whole = now() - started - sum(bare_seconds)

    ratios = [trial / bare for trial, bare in zip(trial_seconds, bare_seconds, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    print(f"bare pass: {statistics.median(bare_seconds) * 1000:.1f} ms")
    print(f"step trial: median ratio {median:.3f} (quartiles {low:.3f}–{high:.3f})")
    print(f"all trials together, with their forks and clean steps: {whole / sum(bare_seconds):.3f}")
    print(f"resident memory: {'; '.join(memory)} trials")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path, help="a plan for CausalLM; its first phase is used, in fp32")
    parser.add_argument("--trials", type=int, default=1500)
    parser.add_argument("--max-length", type=int, help="in place of the plan's")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)

    plan = checked_plan(read_yaml(arguments.plan, "plan"))
    faults = plan.faults.model_copy(update={"phases": plan.faults.phases[:1], "precisions": [("32-true", 1)]})
    plan = plan.model_copy(
        update={"step_trials": arguments.trials, "full_trials": 0, "paired": False, "faults": faults}
    )
    data = plan.data["init_args"]
    data["max_length"] = arguments.max_length or data["max_length"]
    torch.set_num_threads(plan.threads)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    hardware = f"{platform.machine()} CPU" if arguments.device == "cpu" else torch.cuda.get_device_name()
    print(f"{arguments.plan}, {data['batch_size']}×{data['max_length']} tokens a step")
    print(f"{hardware}, {plan.threads} thread(s), torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        measure(TrialRunner(plan, arguments.device, Path(folder)), Path(folder), arguments.device)


if __name__ == "__main__":
    main()
