"""The course of a run for its event log: each step's loss, and how far each block stood from its usual size."""

import functools
import math
import re
import time
from collections.abc import Callable

import numpy as np

from lightning_llmft.detection.features import Features
from lightning_llmft.engine.events import Progress

HEARTBEAT_SECONDS = 60.0
# In one record, so that its line stays short.
_MOST_STEPS, _MOST_CELLS = 1000, 50_000
# A column of the map spans this share of the steps so far, so the map of a million steps has about 2,400.
_COLUMN_SHARE = 1 / 256
# Tenths of a power of ten. No finite float32 is this many times another.
NOT_FINITE = 999
_UP_TO_NUMBER = re.compile(r"(?:[^.]*\.)*?\d+(?![^.])")


class ProgressLog:
    """A step costs one maximum over an array that the detector has made anyway.

    Attributes:
        seconds: Spent on checks and repairs since this launch began.
    """

    def __init__(self, write: Callable[[Progress], None]) -> None:
        self._write, self._written_at = write, time.monotonic()
        self.seconds = 0.0
        self._first_step = self._steps = self._checked = 0
        self._losses: list[float | None] = []
        self._layout: _Layout | None = None
        self._peaks: np.ndarray | None = None
        self._carried = np.zeros(0)
        self._span = 0, 0
        self._columns: list[tuple[int, int, np.ndarray]] = []
        self._blocks: dict[str, int] = {}

    def note_sizes(self, step: int, features: Features, *, is_finite: bool) -> None:
        """Of a step's first attempt, so that a fault shows though it is repaired."""
        ratios = features.deviations.over_median
        if not is_finite:
            values = np.concatenate([series.values for series in features.sizes.values()])
            ratios = np.where(np.isfinite(values), ratios, math.inf)
        if not (self._layout and self._layout.fits(features)):
            self._change_layout(features)
        first, last = self._span
        if self._peaks is not None and last <= step <= first * (1 + _COLUMN_SHARE):
            self._span = first, step
            np.fmax(self._peaks, ratios, out=self._peaks)
        else:
            self._close_column()
            self._span, self._peaks = (step, step), ratios.copy()

    def _change_layout(self, features: Features) -> None:
        """The open column goes on: with experts that go unused, the tensors differ from step to step."""
        old, new = self._layout, _Layout(features, self._blocks)
        if old and self._peaks is not None:
            self._carried = old.by_block(self._peaks, self._carried, len(self._blocks))
            self._peaks = np.full(len(new.rows), math.nan)
        self._layout = new

    def _close_column(self) -> None:
        if self._layout and self._peaks is not None:
            self._columns.append((*self._span, self._layout.by_block(self._peaks, self._carried, len(self._blocks))))
        self._peaks, self._carried = None, np.zeros(0)

    def end_step(self, step: int, loss: float | None, *, is_checked: bool) -> None:
        if self._losses and not 0 <= step - self._first_step - len(self._losses) < _MOST_STEPS:
            self._flush()
        if not self._losses:
            self._first_step = step
        # With several optimizers, a step advances the counter by more than 1.
        self._losses += [*[None] * (step - self._first_step - len(self._losses)), loss]
        self._steps += 1
        self._checked += is_checked
        is_full = len(self._losses) >= _MOST_STEPS or len(self._columns) * len(self._blocks) >= _MOST_CELLS
        if is_full or time.monotonic() - self._written_at >= HEARTBEAT_SECONDS:
            self._flush()

    def undo_since(self, step: int) -> None:
        """The losses from ``step`` up to now came from a state that was wrong."""
        self._flush(undone_since=step)

    def finish(self) -> None:
        self._close_column()
        if self._losses or self._columns:
            self._flush()

    def _flush(self, undone_since: int | None = None) -> None:
        losses = [loss if loss is None else _short(loss) for loss in self._losses]
        columns = [(first, last, _tenths(peaks)) for first, last, peaks in self._columns]
        blocks = list(self._blocks) if columns else []
        counts = self._steps, self._checked, round(self.seconds, 3)
        self._losses, self._columns, self._steps, self._checked = [], [], 0, 0
        self._written_at = time.monotonic()
        self._write(Progress(self._first_step, losses, *counts, blocks, columns, undone_since))


class _Layout:
    """For each of a step's statistics, the block that it belongs to; -1 unless it is a gradient's norm or an output."""

    def __init__(self, features: Features, blocks: dict[str, int]) -> None:
        self._key = _key(features)
        gradients, outputs, _ = self._key
        owners = {"grad_norm": [_block(name, 1) for name in gradients]}
        owners["output_max"] = [_block(name, 0) for name in outputs]
        # In the order of the forward pass. A module that merely holds blocks is none itself.
        names, trained = dict.fromkeys(owners["output_max"] + owners["grad_norm"]), set(owners["grad_norm"])
        holders = {name[:at] for name in names for at, character in enumerate(name) if character == "."} - trained
        for name in names:
            if name not in holders:
                blocks.setdefault(name, len(blocks))
        rows = (
            [blocks.get(name, -1) for name in owners[statistic]] if statistic in owners else [-1] * len(series.names)
            for statistic, series in features.sizes.items()
        )
        self.rows = np.array([row for part in rows for row in part], dtype=np.intp)

    def fits(self, features: Features) -> bool:
        return _key(features) == self._key

    def by_block(self, peaks: np.ndarray, earlier: np.ndarray, blocks: int) -> np.ndarray:
        """Sizes below the usual count as usual."""
        largest = np.zeros(blocks + 1)
        largest[: len(earlier)] = earlier
        np.maximum.at(largest, self.rows, np.fmax(peaks, 0))
        return largest[:-1]


def _key(features: Features) -> tuple[tuple[str, ...], tuple[str, ...], int]:
    return features.sizes["grad_norm"].names, features.sizes["output_max"].names, len(features.deviations.z)


@functools.lru_cache(maxsize=1 << 16)
def _block(name: str, own_parts: int) -> str:
    """A name up to its first number, or else its module's, which leaves out a tensor's one part."""
    numbered = _UP_TO_NUMBER.match(name)
    return numbered[0] if numbered else name.rsplit(".", own_parts)[0]


def _short(loss: float) -> float | str:
    return float(f"{loss:.5g}") if math.isfinite(loss) else str(loss)


def _tenths(powers: np.ndarray) -> list[int]:
    return np.where(np.isinf(powers), NOT_FINITE, np.minimum(10 * powers, NOT_FINITE - 1)).round().astype(int).tolist()
