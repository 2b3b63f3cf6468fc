"""``llmft detector train | evaluate``."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_llmft.arguments import Problems, file_errors, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.documents import replace_file
from lightning_llmft.text import counted, listed, printable

if TYPE_CHECKING:  # the campaign package imports PyTorch, which --help should not wait for
    from lightning_llmft.campaign.passes import Run


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llmft detector", description="Fits or checks a detector model on the step trials of campaigns."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    train = actions.add_parser("train", help="fit a model, for FaultDetector(model=PATH)")
    train.add_argument("campaigns", metavar="DIR", nargs="+", help="folders of `llmft campaign run`")
    train.add_argument("--out", metavar="PATH", required=True, type=Path, help="the model's file, which must be new")
    evaluate = actions.add_parser("evaluate", help="print F1, recall and false alarms")
    evaluate.add_argument("campaigns", metavar="DIR", nargs="+", help="folders of `llmft campaign run`")
    evaluate.add_argument("--model", metavar="PATH", type=Path, help="(default: the shipped one)")
    evaluate.add_argument("--false-alarm-rate", metavar="RATE", type=float, help="(default: 0.005)")
    arguments = parser.parse_args(argv)
    if arguments.action == "train":
        _train(arguments.campaigns, user_path(arguments.out))
    else:
        _evaluate(arguments.campaigns, arguments.model, arguments.false_alarm_rate)
    return 0


def _train(campaigns: list[str], out: Path) -> None:
    from lightning_llmft.campaign.passes import read_runs
    from lightning_llmft.campaign.training import train

    if out.exists():
        raise ConfigurationError(f"{out} exists already. Give a new path, or delete it.")
    runs = read_runs(campaigns)
    _say_what_is_left_out(runs)
    model = train(runs)
    with file_errors(f"Cannot write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, model.text().encode())
    clean, harmful = (sum(run[key] for run in model.card["runs"]) for key in ("clean_steps", "harmful_faults"))
    print(f"Wrote {out}, from {counted(clean, 'clean step')} and {counted(harmful, 'finite harmful fault')}.")
    print("Check it with `llmft detector evaluate --model`, on campaigns that it has not seen.")


def _evaluate(campaigns: list[str], path: Path | None, rate: float | None) -> None:
    from lightning_llmft.campaign.evaluation import evaluate, tables
    from lightning_llmft.campaign.passes import read_runs
    from lightning_llmft.campaign.summary import plain_console
    from lightning_llmft.detection.model import load_model, shipped_model
    from lightning_llmft.detection.scoring import DEFAULT_RATE, HIGHEST_RATE

    with Problems("llmft detector evaluate") as problems:
        problems.positive("--false-alarm-rate", rate, HIGHEST_RATE, optional=True)
    model = load_model(user_path(path)) if path else shipped_model()
    runs, console = read_runs(campaigns), plain_console()
    for table in tables(evaluate(runs, model, rate or DEFAULT_RATE)):
        console.print(table)
    _say_what_is_left_out(runs)
    trained_on = {run["fingerprint"] for run in model.card["runs"]}
    if seen := [run.name for run in runs if run.fingerprint in trained_on]:
        console.print(f"The model was trained on {printable(listed(seen))}, so these figures flatter it.")


def _say_what_is_left_out(runs: list["Run"]) -> None:
    if stored := sum(one.site == "weight" for run in runs for one in run.faulty):
        print(f"Left out: {counted(stored, 'fault')} in stored weights, which are for checksums to find.")
    if missing := sum(run.left_out for run in runs):
        print(f"Left out: {counted(missing, 'trial')} that did not run, crashed, timed out or could measure no harm.")
