"""python -m benchmarks.detection --setting NAME DIR [DIR ...] [--setting ...] [--plot FILE]

The detector and its peers on the same campaigns, and a plot of recall against false alarms.
"""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks import peers
from lightning_llmft.campaign.evaluation import Evaluation, evaluate, pooled
from lightning_llmft.campaign.passes import Run, read_runs
from lightning_llmft.detection.model import Model, load_model, shipped_model
from lightning_llmft.detection.scoring import DEFAULT_RATE

# By then every peer has warmed up too.
WARM = 100
RATES = (0.001, 0.002, DEFAULT_RATE, 0.01, 0.02, 0.05)


def compare(name: str, runs: list[Run], model: Model, axes: Axes) -> None:
    ours = {rate: pooled(evaluate(runs, model, rate).values()) for rate in RATES}
    others = {
        peer: pooled(Evaluation(list(peers.decisions(run, rule))) for run in runs) for peer, rule in peers.PEERS.items()
    }
    print(f"{name}\n{'':26}{'F1':>8}{'recall':>9}{'false alarms':>14}   and from step {WARM} on")
    rows = {f"ours, at a rate of {rate:g}": evaluation for rate, evaluation in ours.items()} | others
    for label, one in rows.items():
        parts = [part for part in (one, one.since(WARM)) if part.recall.total]
        print(f"{label:26}", *(f"{p.f1:7.2%}{p.recall.value:9.2%}{p.false_alarms.value:14.2%}  " for p in parts))

    def point(one: Evaluation) -> tuple[float, float]:
        return one.false_alarms.value, one.recall.value

    axes.plot(*zip(*map(point, ours.values()), strict=True), ".-", color="black", label="FaultDetector, by stated rate")
    axes.plot(*point(ours[DEFAULT_RATE]), "*", color="black", markersize=13, label="its default")
    for (peer, one), marker in zip(others.items(), "osD^v", strict=True):
        axes.plot(*point(one), marker, label=peer, clip_on=False)
    axes.set_xscale("symlog", linthresh=0.001, linscale=0.3)
    axes.set_title(name, parse_math=False)
    axes.set(xlabel="false alarms per clean step", xlim=(0, 0.3), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setting", nargs="+", action="append", required=True, metavar=("NAME", "DIR"))
    parser.add_argument("--model", type=Path, help="(default: the shipped one)")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args(argv)
    if any(len(setting) < 2 for setting in arguments.setting):
        parser.error("--setting takes a name and at least one campaign's folder")

    model = load_model(arguments.model) if arguments.model else shipped_model()
    figure = Figure(figsize=(5 * len(arguments.setting), 4.6), layout="constrained")
    panels = figure.subplots(ncols=len(arguments.setting), sharey=True, squeeze=False)[0]
    for (name, *folders), axes in zip(arguments.setting, panels, strict=True):
        compare(name, read_runs(folders), model, axes)
    if arguments.plot:
        panels[0].set_ylabel("recall on harmful faults")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
