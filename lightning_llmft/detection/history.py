"""The recent past of each statistic, and how a new value compares with it."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from lightning_llmft.measure.stats import Series

# Fewer values than this give no usable spread.
MINIMUM_VALUES = 12
# In powers of ten. Without a floor, a statistic that hardly moves turns any ripple into a huge z-score.
_SPREAD_FLOOR = 0.03
_MAD_TO_SIGMA = 1.4826
T = TypeVar("T")


class Deviation(NamedTuple):
    """For each tensor, in powers of ten except for ``z``; NaN where there is too little to compare with."""

    z: np.ndarray
    over_median: np.ndarray
    over_record: np.ndarray


def _logarithm(values: np.ndarray) -> np.ndarray:
    """Zero, such as an unused expert's gradient, and non-finite values count as missing."""
    usable = np.isfinite(values) & (values > 0)
    return np.log10(values, out=np.full(len(values), np.nan), where=usable)


def _medians(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    ordered = np.sort(table, axis=0)  # NaN sorts last; np.nanmedian is many times slower
    columns = np.arange(table.shape[1])
    return (ordered[np.maximum(counts - 1, 0) // 2, columns] + ordered[counts // 2, columns]) / 2


def robust_level(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's median, spread and record. The spread is NaN where there are too few values."""
    counts = np.count_nonzero(~np.isnan(table), axis=0)
    median = _medians(table, counts)
    spread = np.hypot(_MAD_TO_SIGMA * _medians(np.abs(table - median), counts), _SPREAD_FLOOR)
    return median, np.where(counts >= MINIMUM_VALUES, spread, np.nan), np.fmax.reduce(table, axis=0)


class Window:
    """The last accepted steps by a set of tensors that may grow. What is missing is NaN."""

    def __init__(self, length: int) -> None:
        self._columns: dict[str, int] = {}
        self._latest: tuple[tuple[str, ...], np.ndarray] = (), np.zeros(0, dtype=int)
        self._steps = np.full(length, -1)
        self.names: tuple[str, ...] = ()
        self.table = np.full((length, 0), np.nan)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._steps >= 0))

    def filled(self) -> np.ndarray:
        """Oldest first, so that sums over it do not depend on where a resumed run put its rows."""
        return self.table[np.argsort(self._steps)[len(self._steps) - len(self) :]]

    def columns_of(self, names: tuple[str, ...]) -> np.ndarray:
        if names != self._latest[0]:
            columns = [self._columns.setdefault(name, len(self._columns)) for name in names]
            self._latest = names, np.array(columns, dtype=int)
            if missing := len(self._columns) - self.table.shape[1]:
                self.table = np.pad(self.table, ((0, 0), (0, missing)), constant_values=np.nan)
                self.names = tuple(self._columns)
        return self._latest[1]

    def add(self, step: int, names: tuple[str, ...], values: np.ndarray) -> None:
        columns, row = self.columns_of(names), self._steps.argmin()
        self._steps[row] = step
        self.table[row] = np.nan
        self.table[row, columns] = values

    def forget_since(self, step: int) -> None:
        rows = self._steps >= step
        self._steps[rows], self.table[rows] = -1, np.nan

    def state_dict(self) -> dict[str, Any]:
        return {"names": list(self.names), "steps": self._steps.tolist(), "table": torch.tensor(self.table)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keeps the newest rows if the window has become shorter."""
        length, steps = len(self._steps), np.array(state["steps"])
        rows = np.argsort(steps)[-length:]
        self.names = tuple(state["names"])
        self._columns = {name: column for column, name in enumerate(self.names)}
        self._latest = self.names, np.arange(len(self.names))
        self.table = np.full((length, len(self.names)), np.nan)
        self._steps = np.full(length, -1)
        self.table[: len(rows)], self._steps[: len(rows)] = state["table"].cpu().numpy()[rows], steps[rows]


class Fitted(Generic[T]):
    """A window, and something fitted to it. That is kept, since replays compare many passes with the same past."""

    def __init__(self, window: int) -> None:
        self._window = Window(window)
        self._fit: T | None = None

    def _add(self, step: int, names: tuple[str, ...], values: np.ndarray) -> None:
        self._window.add(step, names, values)
        self._fit = None

    def forget_since(self, step: int) -> None:
        self._window.forget_since(step)
        self._fit = None

    def state_dict(self) -> dict[str, Any]:
        return self._window.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window.load_state_dict(state)
        self._fit = None


class History(Fitted[tuple[np.ndarray, np.ndarray, np.ndarray]]):
    """Compares one statistic of many tensors with its last ``window`` accepted values."""

    def __len__(self) -> int:
        return len(self._window)

    def compare(self, series: Series) -> Deviation:
        columns = self._window.columns_of(series.names)
        if self._fit is None or len(self._fit[0]) != len(self._window.names):
            self._fit = robust_level(self._window.table)
        median, spread, record = (values[columns] for values in self._fit)
        now = _logarithm(series.values)
        return Deviation((now - median) / spread, now - median, now - record)

    def add(self, step: int, series: Series) -> None:
        self._add(step, series.names, _logarithm(series.values))
