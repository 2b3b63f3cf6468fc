"""``llmft demo``: one fine-tune three times, to show what faults do and that protection undoes it."""

import argparse
import csv
import logging
import math
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from rich.console import Console
from rich.table import Table
from transformers.utils import logging as transformers_logging

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from lightning_llmft.arguments import user_path
from lightning_llmft.cli.output import new_run_folder, without_noise
from lightning_llmft.cli.report import write_report
from lightning_llmft.errors import ConfigurationError, LLMFTError
from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.finetune.pretrained import DEFAULT_MODEL
from lightning_llmft.finetune.tiny import TINY_MODELS
from lightning_llmft.measure.scan import Checksums, checksums
from lightning_llmft.records import Action
from lightning_llmft.reports.figures import Curve, save_curves

_STEPS, _GRADIENT_STEP, _WEIGHT_STEP = 26, 14, 20


@dataclass(frozen=True)
class _Result:
    losses: list[float]
    held_out: float
    weights: Checksums


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llmft demo",
        description="Fine-tunes a model three times on the CPU: clean, with faults, and with faults and protection.",
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help='a Hugging Face name, a folder, or "tiny", which needs no download (default: %(default)s)',
    )
    parser.add_argument(
        "--out", default="runs/demo", metavar="DIR", help="each demo gets a new folder in it (default: %(default)s)"
    )
    arguments = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    transformers_logging.disable_progress_bar()
    with without_noise():
        _demonstrate(arguments.model, user_path(arguments.out))
    return 0


def _demonstrate(model: str, out: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"Loading {model}")
    faults = _faults(CausalLM(model))
    data = TextData(tokenizer=model, batch_size=2, max_length=64, max_held_out=16)
    data.setup()
    folder = new_run_folder(out)

    console.print("\n1/3 Healthy hardware", style="bold")
    clean = _fine_tune(model, data, folder / "clean", [])
    console.print("\n2/3 Faulty hardware, no protection", style="bold")
    console.print(f"Step {_GRADIENT_STEP}: one exponent bit flips in the backward pass of {faults[0].module}.")
    console.print(f"Step {_WEIGHT_STEP}: the sign bits of {faults[1].count} elements of {faults[1].parameter} flip.")
    faulty = _fine_tune(model, data, folder / "faulty", [FaultInjector(faults)])
    console.print("\n3/3 The same faults, with FaultDetector() and DualRecovery()", style="bold")
    recovery = DualRecovery(snapshot_every=8)
    protected = _fine_tune(model, data, folder / "protected", [FaultInjector(faults), FaultDetector(), recovery])

    results = {"clean": clean, "faults": faulty, "faults + protection": protected}
    console.print()
    console.print(_comparison(results, clean))
    for incident in recovery.incidents:
        cleared = " (a false alarm, cleared by a replay)" if incident.action == Action.CONTINUE else ""
        console.print(f"Incident at step {incident.step}: {incident.verdict.value} → {incident.action.value}{cleared}")
    _plot(folder / "losses.png", model, results)
    console.print(f"Plot: {folder / 'losses.png'}")
    if protected.weights != clean.weights:
        raise LLMFTError(f"The protected run differs from the clean one. Its event log is in {folder / 'protected'}.")
    console.print("The protected run ended bit-identical to the clean run.", style="bold green")
    _, page = write_report(folder / "protected", folder)
    console.print(f"Open its report in a browser: {page}")


def _faults(module: CausalLM) -> list[Fault]:
    """Both stay finite, so no check for NaN would see them. Every transformer has a last norm to strike."""
    norms = [
        (name, weight) for name, weight in module.named_parameters() if weight.ndim == 1 and name.endswith(".weight")
    ]
    if not norms:
        raise ConfigurationError("The demo strikes a model's last normalisation weights, and this model has none.")
    name, weight = norms[-1]
    return [
        Fault(step=_GRADIENT_STEP, site="activation_grad", module=name.removesuffix(".weight"), element=0, bits=30),
        Fault(step=_WEIGHT_STEP, site="weight", parameter=name, element=0, count=len(weight) // 2, bits="sign"),
    ]


def _fine_tune(model: str, data: TextData, folder: Path, callbacks: list[Callback]) -> _Result:
    seed_everything(0, verbose=False)
    module = CausalLM(model, learning_rate=3e-3 if model in TINY_MODELS else 1e-4, warmup_steps=5)
    trainer = Trainer(
        accelerator="cpu",  # the same bits on every run, which a GPU's attention kernels do not promise
        max_epochs=1,
        limit_train_batches=_STEPS,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        default_root_dir=folder,
        logger=CSVLogger(folder, name="", version=""),
        callbacks=[*callbacks, TQDMProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(module, data)
    except SystemExit as stop:  # Lightning's answer to Ctrl-C and SIGTERM, whose status would read as a result
        raise KeyboardInterrupt from stop
    with (folder / "metrics.csv").open(newline="") as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
    return _Result(losses, float(trainer.callback_metrics["val_loss"]), checksums(module.state_dict()).result())


def _comparison(results: dict[str, _Result], clean: _Result) -> Table:
    table = Table("run", "held-out loss", "every loss finite", "weights")
    for name, result in results.items():
        differing = sum(result.weights[key] != value for key, value in clean.weights.items())
        weights = f"{differing} tensors differ" if differing else "identical"
        finite = "yes" if all(map(math.isfinite, result.losses)) else "no"
        table.add_row(name, f"{result.held_out:.6f}", finite, "" if result is clean else weights)
    return table


def _plot(path: Path, model: str, results: dict[str, _Result]) -> None:
    styles = [("#b8d4ea", 6.0), ("#d55e00", 1.6), ("#00467f", 1.6)]
    curves = [
        Curve(label=f"{name} (held-out loss {result.held_out:.3f})", losses=result.losses, color=color, width=width)
        for (name, result), (color, width) in zip(results.items(), styles, strict=True)
    ]
    marks = {_GRADIENT_STEP: "gradient fault", _WEIGHT_STEP: "weight fault"}
    save_curves(path, f"Fine-tuning {model}", curves, marks)
