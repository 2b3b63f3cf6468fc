"""A plot of loss curves, with the steps at which faults struck."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Curve:
    label: str
    losses: Sequence[float]
    color: str
    # A wide curve stays visible under a narrow one with the same values.
    width: float = 1.6


def save_curves(path: Path, title: str, curves: Sequence[Curve], marks: Mapping[int, str]) -> None:
    """Draws each curve over the earlier ones. No text is read as mathematics."""
    figure = Figure(figsize=(9, 5), layout="constrained")  # not pyplot, which would pick a GUI backend
    axes = figure.subplots()
    for curve in curves:
        axes.plot(curve.losses, label=curve.label, color=curve.color, linewidth=curve.width)
    for step, text in marks.items():
        axes.axvline(step, color="0.4", linestyle=":", linewidth=1)
        axes.annotate(text, (step, 1.01), xycoords=("data", "axes fraction"), ha="center", fontsize=9, parse_math=False)
    axes.set_title(title, pad=22, parse_math=False)
    axes.set(xlabel="step", ylabel="training loss")
    axes.spines[["top", "right"]].set_visible(False)
    for label in figure.legend(loc="outside lower center", ncols=len(curves), frameon=False, fontsize=9).get_texts():
        label.set_parse_math(False)
    figure.savefig(path, dpi=120)
