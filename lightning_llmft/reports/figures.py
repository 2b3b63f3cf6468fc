"""Figures drawn with Matplotlib: loss curves with the steps at which faults struck, and the roofline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lightning_llmft.abft.roofline import Roofline
from lightning_llmft.abft.survey import LayerProfile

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


def draw_roofline(path: Path, title: str, roofline: Roofline, phases: Mapping[str, Sequence[LayerProfile]]) -> None:
    """With a point for each kind of layer."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, (compute, bandwidth), ridge = figure.subplots(), roofline, roofline.ridge
    span = [ridge, *(one.intensity for layers in phases.values() for one in layers)]
    across = np.array([min(span) / 3, ridge, max(span) * 3])
    axes.loglog(across, np.minimum(compute, across * bandwidth) / 1e9, color="black", label="measured limit")
    axes.axvline(ridge, color="grey", linestyle=":", label=f"ridge, at {ridge:.3g}")
    for (phase, layers), marker in zip(phases.items(), "os^v", strict=False):
        for scheme in dict.fromkeys(one.scheme for one in layers):
            x, y = np.array([(one.intensity, one.flops / 1e9) for one in layers if one.scheme == scheme]).T
            axes.scatter(x, y, color=_COLOURS[scheme], marker=marker, alpha=0.7, label=f"{phase}: {scheme}")
    axes.set(xlabel="Arithmetic intensity (operations a byte)", ylabel="Bare product (GFLOP/s)")
    axes.set_title(title, loc="left", parse_math=False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)
