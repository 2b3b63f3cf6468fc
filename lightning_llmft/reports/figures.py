"""Figures drawn with Matplotlib: loss curves with the steps at which faults struck, and the roofline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"global": "#0072b2", "fused": "#d55e00"}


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


class Point(NamedTuple):
    phase: str
    scheme: str
    intensity: float
    operations_a_second: float


def draw_roofline(path: Path, title: str, compute: float, bandwidth: float, points: Sequence[Point]) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, ridge = figure.subplots(), compute / bandwidth
    span = [ridge, *(point.intensity for point in points)]
    across = np.array([min(span) / 3, ridge, max(span) * 3])
    axes.loglog(across, np.minimum(compute, across * bandwidth) / 1e9, color="black", label="measured limit")
    axes.axvline(ridge, color="grey", linestyle=":", label=f"ridge, at {ridge:.3g}")
    markers = dict(zip(dict.fromkeys(point.phase for point in points), "os^v", strict=False))
    for phase, scheme in dict.fromkeys(point[:2] for point in points):
        x, y = np.array([point[2:] for point in points if point[:2] == (phase, scheme)]).T
        axes.scatter(x, y / 1e9, color=_COLOURS[scheme], marker=markers[phase], alpha=0.7, label=f"{phase}: {scheme}")
    axes.set(xlabel="Arithmetic intensity (operations a byte)", ylabel="Bare product (GFLOP/s)")
    axes.set_title(title, loc="left", parse_math=False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)
