"""The loss and the map as shapes for inline SVG. Their size does not grow with the run."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_llmft.engine.progress import NOT_FINITE
from lightning_llmft.reports.run.history import History
from lightning_llmft.reports.run.launches import Happening
from lightning_llmft.reports.run.logged_losses import logged_losses
from lightning_llmft.text import counted

# Shapes lie on a square of this side, which the page stretches. Text and marks are placed in percent.
SIDE = 1000
_LOSS_BINS, _MARK_BINS, _MAP_COLUMNS, _MAP_ROWS = 500, 100, 120, 48
# Beyond this many heights of the usual range, a loss is marked at the top. The curve would otherwise shrink to a line.
_HEADROOM = 2.0
# In tenths of a power of ten, the least that each shade stands for.
SHADES = {0: "usual", 3: "2×", 6: "4×", 10: "10×", 20: "100×", 40: "10,000×, or not finite"}
# From the gravest.
MARKS = {
    "unrepaired": "not repaired",
    "repaired": "fault, repaired",
    "open": "no verdict",
    "cleared": "not the hardware",
}
_NAMED = re.compile(r"(?:\bof|region|gave|disagree on) ([\w.]+)|([\w.]+)(?=\[|,| and \d| changed outside| turned)")
_LONGEST_LABEL = 13


class Tick(NamedTuple):
    percent: float
    label: str


class Mark(NamedTuple):
    percent: float
    kind: str
    title: str
    row: int = 0


@dataclass(frozen=True)
class Steps:
    """The axis that both charts share. Step ``s`` covers the stretch from ``s`` to ``s + 1``."""

    first: int
    end: int

    @classmethod
    def of(cls, history: History) -> "Steps":
        launches = [part.launch for part in history.lineage]
        last_marks = (one.step + 1 for launch in launches for one in (*launch.incidents, *launch.alarms))
        end = max(history.first_step + 1, *(launch.last_step for launch in launches), max(last_marks, default=0))
        return cls(history.first_step, end)

    def percent(self, step: float) -> float:
        return round(min(max((step + 0.5 - self.first) / (self.end - self.first), 0), 1) * 100, 2)

    def bins(self, most: int) -> int:
        return min(most, self.end - self.first)

    def bin_of(self, step: int, bins: int) -> int:
        return min(max((step - self.first) * bins // (self.end - self.first), 0), bins - 1)

    @property
    def ticks(self) -> list[Tick]:
        steps = map(int, _round_values(self.first, self.end - 1, 5, least=1))
        return [Tick(self.percent(step), _short(step)) for step in steps]


def _round_values(low: float, high: float, most: int, least: float = 0) -> list[float]:
    rough = max((high - low) / most, least, 1e-30)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _short(step: int) -> str:
    for unit, size in (("M", 10**6), ("k", 10**3)):
        if step >= max(size, 10_000) and step % (size // 10) == 0:
            return f"{step / size:g}{unit}"
    return f"{step:,}"


def mark_of(happening: Happening) -> str:
    if happening.is_fault:
        return "repaired" if happening.is_repaired else "unrepaired"
    return "cleared" if happening.verdict else "open"


def _happenings(history: History) -> Iterator[Happening]:
    for part in history.lineage:
        yield from (*part.launch.incidents, *part.launch.alarms)


def _mark(steps: Steps, group: list[Happening], row: int = 0) -> Mark:
    worst = min(group, key=lambda one: list(MARKS).index(mark_of(one)))
    first, last = min(one.step for one in group), max(one.step for one in group)
    title = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    title += f": {MARKS[mark_of(worst)]}" if len(group) == 1 else f": {counted(len(group), 'incident')}"
    return Mark(steps.percent(worst.step), mark_of(worst), title, row)


class LossChart:
    """Attributes:
    line, band: The median and the range of the losses that made the model.
    undone: Losses of steps that were rolled back, or lost at a restart.
    off_scale: Where a loss was not finite, or too large to draw.
    sources: The files that stood in for logs without a loss.
    """

    def __init__(self, history: History, steps: Steps) -> None:
        self._steps, self.sources = steps, list[str]()
        at, losses, is_kept = self._read(history)
        self.is_binned = steps.end - steps.first > _LOSS_BINS
        is_drawn = np.abs(losses) < 1e30
        kept, undone = (self._binned(at[which], losses[which]) for which in (is_drawn & is_kept, is_drawn & ~is_kept))
        self.has_losses = len(at) > 0
        self._low, self._high = _range(np.concatenate([kept, undone]))
        self.line, self.undone = self._line(kept, undone), self._line(undone, kept)
        outline = np.concatenate([kept[:, [1, 2]], kept[::-1, [1, 4]]])
        self.band = " ".join(self._point(*point) for point in outline) if self.is_binned else ""
        beyond = at[~is_drawn | (losses > self._high)]
        self.off_scale = sorted({round(steps.percent(step)) for step in beyond[:: len(beyond) // 10_000 + 1].tolist()})
        levels = _round_values(self._low, self._high, 5)
        self.ticks = [Tick(round(self._y(level) / SIDE * 100, 2), f"{level:.6g}") for level in levels]
        self.restarts = sorted({steps.percent(part.launch.first_step - 0.5) for part in history.lineage[1:]})[:200]
        groups: dict[int, list[Happening]] = {}
        for happening in _happenings(history):
            groups.setdefault(steps.bin_of(happening.step, _MARK_BINS), []).append(happening)
        self.marks = sorted((_mark(steps, group) for group in groups.values()), key=lambda one: one.kind != "cleared")

    def _read(self, history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts, beside = [], {}
        for launch, until in history.lineage:
            at, losses = np.array(launch.loss_steps, np.int64), np.array(launch.losses)
            is_kept = (at < until) & ~np.array(launch.undone, bool)
            if not launch.steps:
                if (folder := launch.log.parent) not in beside:
                    beside[folder] = logged_losses(folder)
                if found := beside[folder]:
                    at, losses = np.array(list(found[1]), np.int64), np.array(list(found[1].values()))
                    is_own = (at >= launch.first_step) & (at < until)
                    at, losses, is_kept = at[is_own], losses[is_own], is_own[is_own]
                    self.sources = list(dict.fromkeys([*self.sources, history.relative(found[0])]))
            parts.append((at, losses, is_kept))
        at, losses, is_kept = map(np.concatenate, zip(*parts, strict=True))
        is_shown = (at >= self._steps.first) & (at < self._steps.end)
        return at[is_shown], losses[is_shown], is_kept[is_shown]

    def _binned(self, at: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """A row for each bin with a loss: its number, its middle step, and its least, median and largest loss."""
        steps = self._steps
        bins = (at - steps.first) * steps.bins(_LOSS_BINS) // (steps.end - steps.first)
        order = np.lexsort((losses, bins))
        numbers, starts, counts = np.unique(bins[order], return_index=True, return_counts=True)
        middles = np.bincount(bins, at)[numbers] / counts
        picks = (losses[order[starts + offset]] for offset in (0, counts // 2, counts - 1))
        return np.column_stack([numbers, middles, *picks])

    def _line(self, rows: np.ndarray, others: np.ndarray) -> str:
        """It breaks where only ``others`` have losses, but not where a trainer logs every so many steps."""
        sections = np.searchsorted(np.setdiff1d(others[:, 0], rows[:, 0]), rows[:, 0])
        are_apart = np.diff(sections, prepend=-1) != 0
        points = (self._point(middle, median) for _, middle, _, median, _ in rows)
        return "".join(
            f"M{point}h0" if is_apart else f"L{point}" for point, is_apart in zip(points, are_apart, strict=True)
        )

    def _point(self, step: float, loss: float) -> str:
        return f"{self._steps.percent(step) * SIDE / 100:.1f},{self._y(loss):.0f}"

    def _y(self, loss: float) -> float:
        return SIDE * (1 - min(max((loss - self._low) / (self._high - self._low), 0.0), 1.0))


def _range(rows: np.ndarray) -> tuple[float, float]:
    if not len(rows):
        return 0.0, 1.0
    low, usual = float(rows[:, 2].min()), float(np.quantile(rows[:, 3], 0.9, method="lower"))
    # A loss that falls fast from its start is no spike.
    usual = max(usual, float(rows[0, 3]))
    tops = rows[:, 4][rows[:, 4] <= usual + _HEADROOM * (usual - low)]
    high = float(tops.max(initial=usual))
    margin = 0.05 * max(high - low, 0.01 * abs(high)) or 0.5
    return low - margin, high + margin


class Row(NamedTuple):
    label: str
    title: str


class LayerMap:
    """Attributes:
    cells: For each shade, a path on a grid of ``columns`` by ``rows``.
    marks: The incidents whose messages name a block.
    """

    def __init__(self, history: History, steps: Steps) -> None:
        launches = [part.launch for part in history.lineage]
        columns = [column for launch in launches for column in launch.columns]
        layouts = dict.fromkeys(column.blocks for column in columns)
        blocks = list(dict.fromkeys(block for layout in layouts for block in layout))
        merged = math.ceil(len(blocks) / _MAP_ROWS) or 1
        self._row_of = {block: at // merged for at, block in enumerate(blocks)}
        self.rows = [_row(blocks[at : at + merged]) for at in range(0, len(blocks), merged)]
        self.columns = steps.bins(_MAP_COLUMNS)
        self.steps_a_column = round((steps.end - steps.first) / self.columns)
        grid = np.full((len(self.rows), self.columns), -1)
        rows = {layout: np.array([self._row_of[block] for block in layout], dtype=np.intp) for layout in layouts}
        for first, last, layout, tenths in columns:
            peaks = np.full(len(self.rows), -1)
            np.maximum.at(peaks, rows[layout][: len(tenths)], np.array(tenths, dtype=np.int64))
            cells = grid[:, steps.bin_of(first, self.columns) : steps.bin_of(last, self.columns) + 1]
            np.maximum(cells, peaks[:, None], out=cells)
        for step, reason, size in (spike for launch in launches for spike in launch.spikes):
            if (row := self._row_named_in(reason)) is not None:
                at = row, steps.bin_of(step, self.columns)
                grid[at] = max(grid[at], min(size, NOT_FINITE))
        shades = np.searchsorted(list(SHADES), grid, side="right") - 1
        self.cells = [_path(shades >= 0), *(_path(shades == shade) for shade in range(1, len(SHADES)))]
        groups: dict[tuple[int, int], list[Happening]] = {}
        for happening in _happenings(history) if blocks else ():
            if mark_of(happening) != "cleared" and (row := self._row_named_in(happening.text)) is not None:
                groups.setdefault((row, steps.bin_of(happening.step, _MARK_BINS // 2)), []).append(happening)
        self.marks = [_mark(steps, group, row) for (row, _), group in groups.items()]

    def _row_named_in(self, text: str) -> int | None:
        for found in _NAMED.finditer(text):
            parts = (found[1] or found[2]).rstrip(".").split(".")
            for length in range(len(parts), 0, -1):
                if (row := self._row_of.get(".".join(parts[:length]))) is not None:
                    return row
        return None


def _row(blocks: list[str]) -> Row:
    """The label is the end of the name, and the title all of it."""
    first, last = blocks[0].split("."), blocks[-1].split(".")
    label = ".".join(first[-2:] if first[-1].isdecimal() else first[-1:])
    if blocks[1:]:
        label += f"–{last[-1]}" if last[-1].isdecimal() and last[:-1] == first[:-1] else f" +{len(blocks) - 1}"
    label = label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
    return Row(label, blocks[0] + (f" to {blocks[-1]}" if blocks[1:] else ""))


def _path(is_filled: np.ndarray) -> str:
    """One rectangle for each run of cells in a row."""
    edges = np.diff(is_filled.astype(int), prepend=0, append=0)
    (rows, starts), (_, ends) = np.nonzero(edges > 0), np.nonzero(edges < 0)
    return "".join(f"M{x} {y}h{end - x}v.9H{x}z" for y, x, end in zip(rows, starts, ends, strict=True))
