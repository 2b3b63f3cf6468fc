"""The recent past of each statistic, and how a new value compares with it."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lightning_llmft.measure.stats import Sizes

# Fewer values than this give no usable spread.
MINIMUM_VALUES = 12
# In powers of ten. Without a floor, a statistic that hardly moves turns any ripple into a huge z-score.
_SPREAD_FLOOR = 0.03
MAD_TO_SIGMA = 1.4826
_NO_ROWS = (), np.zeros(0, dtype=int)


class Deviation(NamedTuple):
    """For each tensor, in powers of ten except for ``z``; NaN where there is too little to compare with."""

    z: np.ndarray
    over_median: np.ndarray
    over_record: np.ndarray


def _logarithm(values: np.ndarray) -> np.ndarray:
    """Zero, such as an unused expert's gradient, and non-finite values count as missing."""
    return np.log10(np.where((values > 0) & (values < np.inf), values, np.nan))


def robust_level(table: np.ndarray) -> np.ndarray:
    """Each row's median, spread and record, leaving out NaN. The spread is NaN where there are too few values."""
    ordered, (rows, length) = np.sort(table), table.shape  # NaN sorts last; np.nanmedian is many times slower
    counts, gaps = np.full(rows, length), np.isnan(ordered[:, -1])
    if gaps.any():
        counts[gaps] = np.maximum(length - np.isnan(ordered[gaps]).sum(axis=1), 1)
    values, start = ordered.ravel(), np.arange(0, table.size, length)
    lower, upper = (counts - 1) >> 1, counts >> 1
    record, twice_median = values[start + counts - 1], values[start + lower] + values[start + upper]
    # The `upper + 1` values nearest the median are neighbours. Bisecting for their start is cheaper than another sort.
    choices = (length + 1) // 2
    while half := choices // 2:
        start += half * (values[half - 1 :][start] + values[half:][start + upper] < twice_median)
        choices -= half
    median, end = twice_median / 2, start + upper
    below, above = median - values[start], values[end] - median
    # An even count has a second middle distance: the furthest of those values, once the very furthest is left out.
    inner = np.minimum(
        np.maximum(below, values[start + lower] - median), np.maximum(median - values[end - lower], above)
    )
    spread = np.sqrt((MAD_TO_SIGMA / 2 * (inner + np.maximum(below, above))) ** 2 + _SPREAD_FLOOR**2)
    spread[counts < MINIMUM_VALUES] = np.nan
    return np.array([median, spread, record])


class Window:
    """The last accepted steps, in one table: a row for each statistic of each tensor so far, and a column a step.

    What is missing is NaN. What a subclass fits to the table is kept, since replays compare many passes with one past.
    """

    _dtype: type = np.float64

    def __init__(self, length: int, statistics: Iterable[str]) -> None:
        self._rows: dict[str, dict[str, int]] = {statistic: {} for statistic in statistics}
        self._steps = np.full(length, -1)
        self._table: np.ndarray = np.full((0, length), np.nan, self._dtype)
        self._latest: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
        self._fit: np.ndarray | None = None
        # A subclass's latest input and what it made of that, since the step compared last is the one added next.
        self._seen: tuple[Any, ...] = (None,)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._steps >= 0))

    def _rows_of(self, statistic: str, names: tuple[str, ...]) -> np.ndarray:
        known, rows = self._latest.get(statistic, _NO_ROWS)
        if names is not known:
            if names != known:
                row_of = self._rows[statistic]
                if new := [name for name in dict.fromkeys(names) if name not in row_of]:
                    row_of.update(zip(new, itertools.count(len(self._table))))
                    self._table = np.pad(self._table, ((0, len(new)), (0, 0)), constant_values=np.nan)
                    self._fit = None
                rows = np.array([row_of[name] for name in names], dtype=int)
            self._latest[statistic] = names, rows
        return rows

    def _add(self, step: int, rows: np.ndarray, values: np.ndarray) -> int:
        """Returns the column, which was empty or the oldest."""
        column, whole = int(self._steps.argmin()), np.full(len(self._table), np.nan)
        whole[rows] = values
        self._steps[column], self._table[:, column], self._fit = step, whole, None
        return column

    def forget_since(self, step: int) -> None:
        columns = self._steps >= step
        self._steps[columns], self._table[:, columns], self._fit = -1, np.nan, None

    def state_dict(self) -> dict[str, Any]:
        """For each statistic, a table of steps by tensors."""
        return {
            statistic: {"names": list(rows), "steps": self._steps.tolist(), "table": self._table[[*rows.values()]].T}
            for statistic, rows in self._rows.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keeps the newest steps if the window has become shorter."""
        Window.__init__(self, len(self._steps), self._rows)
        for statistic, part in state.items():
            kept = np.argsort(part["steps"])[-len(self._steps) :]
            rows = self._rows_of(statistic, tuple(part["names"]))
            self._steps[: len(kept)] = np.array(part["steps"])[kept]
            self._table[rows, : len(kept)] = part["table"][kept].T


class History(Window):
    """Compares statistics of many tensors with their last accepted values, all at once and in the order given."""

    _dtype = np.float32  # ample for a logarithm, and quicker to sort

    def prepare(self) -> np.ndarray:
        if self._fit is None:
            self._fit = robust_level(self._table)
        return self._fit

    def compare(self, sizes: Sizes) -> Deviation:
        _, rows, now = self._read(sizes)
        median, spread, record = self.prepare().take(rows, axis=1).astype(float)
        return Deviation((now - median) / spread, now - median, now - record)

    def add(self, step: int, sizes: Sizes) -> None:
        _, rows, values = self._seen if self._seen[0] is sizes else self._read(sizes)
        self._add(step, rows, values)

    def rewrite(self, statistic: str, names: tuple[str, ...], past: np.ndarray) -> None:
        """Replaces the whole past of a statistic with a table of tensors by steps, in any order of steps."""
        rows = self._rows_of(statistic, names)
        self._table[rows], self._fit = _logarithm(past), None

    def _read(self, sizes: Sizes) -> tuple[Sizes, np.ndarray, np.ndarray]:
        rows = np.concatenate([self._rows_of(statistic, sizes[statistic].names) for statistic in self._rows])
        values = np.concatenate([sizes[statistic].values for statistic in self._rows], dtype=float)
        self._seen = sizes, rows, _logarithm(values).astype(self._dtype)
        return self._seen
