"""The roofline, with a point for each kind of layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"global": "#0072b2", "fused": "#d55e00"}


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
