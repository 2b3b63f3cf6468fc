"""The recent past of each statistic, and how a new value compares with it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_llmft.detection.probes import Series

# Fewer values than this give no usable spread.
MINIMUM_VALUES = 12
# In powers of ten. Without a floor, a statistic that hardly moves turns any ripple into a huge z-score.
_SPREAD_FLOOR = 0.03
_MAD_TO_SIGMA = 1.4826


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


class History:
    """The last ``window`` accepted values of one statistic, for a set of tensors that may grow."""

    def __init__(self, window: int) -> None:
        self._columns: dict[str, int] = {}
        self._table = np.full((window, 0), np.nan)
        self._steps = np.full(window, -1)
        # Replays and step trials compare many passes with the same past.
        self._usual: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def compare(self, series: Series) -> Deviation:
        if series.names not in self._usual:
            self._usual = {series.names: self._summarise(series.names)}
        median, spread, record = self._usual[series.names]
        now = _logarithm(series.values)
        return Deviation((now - median) / spread, now - median, now - record)

    def _summarise(self, names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns = self._columns_of(names)
        past = self._table[:, columns]
        counts = np.count_nonzero(~np.isnan(past), axis=0)
        median = _medians(past, counts)
        spread = np.hypot(_MAD_TO_SIGMA * _medians(np.abs(past - median), counts), _SPREAD_FLOOR)
        return median, np.where(counts >= MINIMUM_VALUES, spread, np.nan), np.fmax.reduce(past, axis=0)

    def add(self, step: int, series: Series) -> None:
        columns, row = self._columns_of(series.names), self._steps.argmin()
        self._steps[row], self._usual = step, {}
        self._table[row] = np.nan
        self._table[row, columns] = _logarithm(series.values)

    def forget_since(self, step: int) -> None:
        rows, self._usual = self._steps >= step, {}
        self._steps[rows], self._table[rows] = -1, np.nan

    def _columns_of(self, names: tuple[str, ...]) -> list[int]:
        columns = [self._columns.setdefault(name, len(self._columns)) for name in names]
        if missing := len(self._columns) - self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, missing)), constant_values=np.nan)
        return columns

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": list(self._columns),
            "steps": self._steps.tolist(),
            "table": torch.tensor(self._table),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keeps the newest rows if the window has become shorter."""
        window, steps = len(self._steps), np.array(state["steps"])
        rows, self._usual = np.argsort(steps)[-window:], {}
        self._columns = {name: column for column, name in enumerate(state["names"])}
        self._table = np.full((window, len(self._columns)), np.nan)
        self._steps = np.full(window, -1)
        self._table[: len(rows)], self._steps[: len(rows)] = state["table"].cpu().numpy()[rows], steps[rows]
