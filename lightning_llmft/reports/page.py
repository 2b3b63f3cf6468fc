"""Self-contained HTML pages of tables, shares, heat maps and curves. They have no script, and all text is escaped."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jinja2

_LEFT, _RIGHT, _TOP, _BOTTOM = 44.0, 352.0, 10.0, 170.0
# Beyond this many heights of the band, a loss is marked at the top. The band would otherwise shrink to a line.
_HEADROOM = 4.0
_Z_95 = 1.959964


class Plot:
    """Attributes:
    off_scale: Where losses that are too large to draw, or not finite, are marked.
    """

    left, right, top, bottom = _LEFT, _RIGHT, _TOP, _BOTTOM

    def __init__(self, first_step: int, losses: Sequence[float | None], clean: Sequence[float], width: float) -> None:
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
        return _LEFT + (_RIGHT - _LEFT) * step / (self._steps - 1)

    def _y(self, loss: float) -> float:
        share = (loss - self._low) / ((self._high - self._low) or 1.0)
        return _BOTTOM - (_BOTTOM - _TOP) * min(max(share, 0.0), 1.0)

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
class ShareTable:
    columns: list[str]
    rows: dict[str, list[Share]]


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """``cells`` are by row and column. A ``narrow`` map has many columns with short names."""

    title: str
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], Share]
    narrow: bool = False


@dataclass(frozen=True, kw_only=True)
class Example:
    """A curve against the band of ``width`` around ``clean``. ``None`` is a loss that was not finite."""

    title: str
    caption: str
    first_step: int
    losses: Sequence[float | None]
    clean: Sequence[float]
    width: float

    @property
    def plot(self) -> Plot:
        return Plot(self.first_step, self.losses, self.clean, self.width)


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    shares: ShareTable
    findings: list[str]
    examples: list[Example] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    facts: dict[str, str]
    notes: list[str]
    sections: list[Section]


class Table(NamedTuple):
    """The first row names the columns."""

    title: str
    rows: list[list[str]]
    hint: str = ""


@dataclass(frozen=True, kw_only=True)
class TablePage:
    """``tones`` makes each cell with a certain text ``good``, ``bad`` or ``faint``."""

    title: str
    facts: dict[str, str]
    notes: list[str]
    tables: list[Table]
    tones: dict[str, str]


def render(page: Page | TablePage) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_llmft", "reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html" if isinstance(page, Page) else "tables.html").render(page=page)
