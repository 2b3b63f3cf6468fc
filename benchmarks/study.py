"""python -m benchmarks.study FOLDER [FOLDER ...] [--plot FILE]

The tables and the plot of docs/study.md, over several finished campaigns.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightning_llmft.campaign.folder import Folder
from lightning_llmft.campaign.outcomes import NOT_MASKED, OUTCOMES
from lightning_llmft.reports.page import Share
from lightning_llmft.text import counted

_FIELDS = {31: "sign", 30: "top exponent bit", **dict.fromkeys(range(23, 30), "other exponent bits")}


def trials_of(folders: list[Path]) -> pd.DataFrame:
    bulky = ("features", "losses", "protected_losses")
    table = pd.DataFrame(
        {key: value for key, value in row.items() if key not in bulky} | {"model": folder.name}
        for folder in folders
        for row in Folder(folder).rows()
    )
    rates = table.get("rate", pd.Series(index=table.index, dtype=float))
    table["kind"] = table.kind.mask(rates.notna(), rates.map("bad device, {:.0%} of passes".format))
    return table


def share(hits: pd.Series) -> str:
    found = Share(int(hits.sum()), len(hits))
    return f"{found.count:,} of {found.total:,}: {found.percent} ({found.range})" if found.total else "none"


def print_shares(title: str, trials: pd.DataFrame, hits: pd.Series, axes: list[str]) -> None:
    print(f"\n{title}: {share(hits)}")
    for axis in axes:
        for value, part in hits.groupby(trials[axis]):
            print(f"  {axis} {value}: {share(part)}")


def print_full_trials(full: pd.DataFrame) -> None:
    for axis in ("model", "kind", "phase"):
        print(f"\n{pd.crosstab(full.outcome, full[axis], margins=True).to_string()}")
    damaged, masked = full.outcome.isin(NOT_MASKED), full[full.outcome == "masked"]
    print_shares("Not masked", full, damaged, ["model", "precision", "phase", "kind", "site", "corruption"])
    print_shares("Masked, with the clean run's bits", masked, masked.identical.eq(True), [])
    print_shares("Masked, and changed no value", masked, masked.changed.eq(0), [])
    if "protected_outcome" in full:
        again = full[damaged]
        fate = again.protected_outcome.mask(again.protected_identical.eq(True), "the clean run's bits")
        print(f"\nWith protection\n{pd.crosstab(again.kind, fate, margins=True).to_string()}")
        missed = again[again.protected_outcome.isin(NOT_MASKED)]
        print(missed[["model", "id", "kind", "site", "corruption", "outcome", "protected_outcome"]].to_string())


def print_step_trials(steps: pd.DataFrame) -> None:
    harmful = steps.outcome == "harmful"
    print(f"\n{steps.outcome.value_counts().to_string()}")
    print_shares("Harmful", steps, harmful, ["model", "precision", "phase", "site", "corruption"])
    print_shares("Of those, not finite", steps[harmful], steps.finite[harmful].eq(False), [])
    in_a_pass = steps[harmful & (steps.site != "weight")]
    print_shares(
        "Harmful in a pass, with an alarm", in_a_pass, in_a_pass.alarm.eq(True), ["model", "precision", "phase"]
    )
    flips = steps.query("corruption == 'flip' and bit_count == 1 and region == 'element' and dtype == 'float32'")
    flips = flips.assign(field=flips.bit.map(_FIELDS).fillna("mantissa"))
    print_shares("Harmful, of one fp32 bit in single elements", flips, flips.outcome == "harmful", ["field"])


def plot_outcomes(folders: list[Path], path: Path) -> None:
    """For each outcome, the first trial that has it. A masked one must have changed the run."""
    examples = {}
    for folder in map(Folder, folders):
        full = sorted((row for row in folder.rows() if row["trial"] == "full"), key=lambda row: row["id"])
        for row in (row for row in full if row["outcome"] in OUTCOMES and not row["identical"]):
            examples.setdefault(row["outcome"], (folder, row))
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    for axes, outcome in zip(figure.subplots(2, 3).flat, OUTCOMES, strict=True):
        if outcome not in examples:
            axes.set_axis_off()
            continue
        folder, row = examples[outcome]
        band = folder.band(row["precision"], row["phase"])
        clean, faulty = np.array(band.twin.losses), np.array(row["losses"], dtype=float)
        steps = row["phase"] + np.arange(len(clean))
        axes.plot(steps, clean, color="grey", linewidth=1, label="clean")
        axes.plot(steps[: len(faulty)], faulty, ".-", color="tab:red", linewidth=1, markersize=2, label="faulty")
        held_out = "not finite" if row["held_out"] is None else f"{row['held_out']:.2f}"
        fault = "bad device" if row.get("rate") else f"{row['kind']}, {row['site']}"
        title = f"{outcome}: {fault}\nheld-out loss {held_out}, clean {band.twin.held_out:.2f}"
        title += f"; {counted(len(row['stalled']), 'tensor')} stalled" if row["stalled"] else ""
        axes.set_title(title, fontsize=9)
    figure.axes[0].legend()
    figure.supxlabel("step")
    figure.supylabel("training loss")
    figure.savefig(path, dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    trials = trials_of(arguments.folders)
    print(pd.crosstab(trials.trial, [trials.precision, trials.phase], margins=True).to_string())
    print_full_trials(trials[trials.trial == "full"])
    print_step_trials(trials[trials.trial == "step"])
    if arguments.plot:
        plot_outcomes(arguments.folders, arguments.plot)


if __name__ == "__main__":
    main()
