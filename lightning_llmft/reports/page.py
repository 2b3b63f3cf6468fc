"""Self-contained HTML pages of tables, shares, heat maps and curves. They have no script, and all text is escaped."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import resources
from typing import NamedTuple

import jinja2

# Beyond this many heights of the band, a loss is marked at the top. The band would otherwise shrink to a line.
_HEADROOM = 4.0
_Z_95 = 1.959964


class Example:
    """A loss curve against the band of ``width`` around ``clean``, in the coordinates of an inline SVG.

    ``None`` is a loss that was not finite. ``off_scale`` marks those, and the ones that are too large to draw.
    """

    left, right, top, bottom = 44.0, 352.0, 10.0, 170.0

    def __init__(
        self, title: str, caption: str, first_step: int, losses: list[float | None], clean: list[float], width: float
    ) -> None:
        self.title, self.caption = title, caption
        self._steps = len(clean)
        self._low, high = min(clean) - width, max(clean) + width
        ceiling = high + _HEADROOM * (high - self._low)
        self._high = max([high, *(loss for loss in losses if loss is not None and loss <= ceiling)])
        self.clean = self._points(enumerate(clean))
        upper, lower = ([(step, loss + side * width) for step, loss in enumerate(clean)] for side in (1, -1))
        self.band = self._points(upper + lower[::-1])
        self.curve = self._points((step, ceiling if loss is None else loss) for step, loss in enumerate(losses))
        self.off_scale = [round(self._x(step), 1) for step, loss in enumerate(losses) if loss is None or loss > ceiling]
        self.x_ticks = [(self._x(step), first_step + step) for step in (0, self._steps // 2, self._steps - 1)]
        levels = (self._low, (self._low + self._high) / 2, self._high)
        self.y_ticks = [(self._y(level), f"{level:.3g}") for level in levels]

    def _x(self, step: int) -> float:
        return self.left + (self.right - self.left) * step / (self._steps - 1)

    def _y(self, loss: float) -> float:
        share = (loss - self._low) / ((self._high - self._low) or 1.0)
        return self.bottom - (self.bottom - self.top) * min(max(share, 0.0), 1.0)

    def _points(self, points: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{self._x(step):.1f},{self._y(loss):.1f}" for step, loss in points)


class Share(NamedTuple):
    count: int  # type: ignore[assignment]
    total: int

    @property
    def value(self) -> float:
        return self.count / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, which stays sound for few trials and for shares near 0 or 1."""
        square = _Z_95**2
        middle = (self.count + square / 2) / (self.total + square)
        half = _Z_95 * math.sqrt(self.count * (1 - self.value) + square / 4) / (self.total + square)
        return max(0.0, middle - half), min(1.0, middle + half)

    @property
    def percent(self) -> str:
        return f"{self.value:.1%}"

    @property
    def range(self) -> str:
        low, high = self.interval
        return f"{100 * low:.1f}–{high:.1%}"


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """``cells`` are by row and column. A ``narrow`` map has many columns with short names.

    A large share is red, except in the ``good_rows``.
    """

    title: str
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], Share]
    narrow: bool = False
    good_rows: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Section:
    """``shares`` has a row for each outcome, with one share for each of ``columns``."""

    title: str
    columns: list[str]
    shares: dict[str, list[Share]]
    findings: list[str]
    meanings: dict[str, str]
    examples: list[Example] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)


class Table(NamedTuple):
    """The first row names the columns."""

    title: str
    rows: list[list[str]]
    hint: str = ""


@dataclass(frozen=True, kw_only=True)
class Page:
    """``tones`` makes each cell of ``tables`` with a certain text ``good``, ``bad`` or ``faint``."""

    title: str
    facts: dict[str, str]
    notes: list[str]
    sections: list[Section] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    tones: dict[str, str] = field(default_factory=dict)

    def html(self) -> str:
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        template = resources.files("lightning_llmft.reports").joinpath("page.html").read_text("utf-8")
        return environment.from_string(template).render(page=self)
