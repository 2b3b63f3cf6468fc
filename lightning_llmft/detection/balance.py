"""Conservation laws of the gradient, learned from the run's own history.

A network has symmetries: scaling a norm's weight up and the next layer's down changes nothing. Each symmetry ties the
slopes ⟨gradient, weight⟩ of a few tensors in a linear equation, which a healthy pass meets to round-off, however hard
its batch. A corrupted activation or gradient between those tensors breaks it. No architecture is assumed: the
equations are the directions in which recent steps did not vary.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from lightning_llmft.detection.history import MINIMUM_VALUES, Deviation, Fitted, robust_level
from lightning_llmft.measure.stats import Series

WHOLE_MODEL = "the whole model"
# An equation counts as met within this share of the slopes, or exact ones would be infinitely strict.
_ROUND_OFF = 1e-5
# Equations among n slopes show only after more than n steps.
_SPARE_STEPS = 4
_MOST_ROLES = 40
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class _Groups(NamedTuple):
    """Each numbered block is a group, and so is the whole model, in which like tensors of all blocks are summed.

    Attributes:
        roles: How many slopes each group has.
        tensors: With ``cells``: which tensor goes into which cell of a flat table of groups by roles.
    """

    names: tuple[str, ...]
    roles: np.ndarray
    tensors: np.ndarray
    cells: np.ndarray

    def rows(self, slopes: np.ndarray) -> np.ndarray:
        """From steps by tensors to groups by steps by roles. Each row has length 1, since hard batches scale all."""
        shape = len(self.names), int(self.roles.max())
        sums = [np.bincount(self.cells, step[self.tensors], shape[0] * shape[1]).reshape(shape) for step in slopes]
        rows = np.stack(sums, axis=1)
        return rows / np.maximum(np.linalg.norm(rows, axis=2, keepdims=True), 1e-300)


@functools.lru_cache(maxsize=4)
def _groups(names: tuple[str, ...]) -> _Groups:
    members: dict[str, list[int]] = {WHOLE_MODEL: list(range(len(names)))}
    for index, name in enumerate(names):
        if number := _NUMBER.search(name):
            members.setdefault(name[: number.end()], []).append(index)
    roles = {group: _roles([names[index] for index in indices]) for group, indices in members.items()}
    widths = np.array([max(numbers, default=0) + 1 for numbers in roles.values()])
    cells = [place * widths.max() + role for place, numbers in enumerate(roles.values()) for role in numbers]
    tensors = [index for indices in members.values() for index in indices]
    return _Groups(tuple(members), widths, np.array(tensors, dtype=int), np.array(cells, dtype=int))


def _roles(names: list[str]) -> list[int]:
    """Tensors that differ only in their block share a role; if that leaves too many, so do a block's experts."""
    for count in (1, 0):
        numbers: dict[str, int] = {}
        roles = [numbers.setdefault(_NUMBER.sub("*", name, count=count), len(numbers)) for name in names]
        if len(numbers) <= _MOST_ROLES:
            return roles
    # Sums of neighbours still obey the laws that lie within them or span them all.
    return [role * _MOST_ROLES // len(numbers) for role in roles]


class _Laws(NamedTuple):
    groups: _Groups
    inverse: np.ndarray
    median: np.ndarray
    spread: np.ndarray
    record: np.ndarray


class Balance(Fitted[_Laws]):
    """How far a step's slopes lie from those of the last ``window`` accepted steps, by Mahalanobis distance."""

    def compare(self, slopes: Series) -> tuple[Series, Deviation]:
        columns = self._window.columns_of(slopes.names)
        if self._fit is None or self._fit.groups is not _groups(self._window.names):
            self._fit = self._find_laws()
        laws, now = self._fit, np.zeros((1, len(self._window.names)))
        now[0, columns] = _usable(slopes.values)
        squares = _squared_distances(laws.groups.rows(now), laws.inverse)[:, 0]
        level = _logarithm(squares)
        over_median = level - laws.median
        deviation = Deviation(over_median / laws.spread, over_median, level - laws.record)
        return Series(laws.groups.names, np.sqrt(squares)), deviation

    def _find_laws(self) -> _Laws:
        groups, past = _groups(self._window.names), np.nan_to_num(self._window.filled())
        if len(past) < MINIMUM_VALUES:
            unknown, width = np.full(len(groups.names), np.nan), groups.roles.max()
            return _Laws(groups, np.zeros((len(unknown), width, width)), unknown, unknown, unknown)
        rows = groups.rows(past)
        inverse = np.linalg.inv(rows.transpose(0, 2, 1) @ rows + len(past) * _ROUND_OFF**2 * np.eye(rows.shape[2]))
        # Each past step as it would have looked had it been left out: the fair yardstick for a new one.
        leverage = _squared_distances(rows, inverse)
        levels = _logarithm(leverage / np.maximum(1 - leverage, _ROUND_OFF**2)).T
        levels[:, groups.roles + _SPARE_STEPS > len(past)] = np.nan
        return _Laws(groups, inverse, *robust_level(levels))

    def add(self, step: int, slopes: Series) -> None:
        self._add(step, slopes.names, _usable(slopes.values))


def _usable(slopes: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(slopes), -1e100, 1e100)


def _squared_distances(rows: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    return np.maximum(((rows @ inverse) * rows).sum(axis=2), 0)


def _logarithm(squares: np.ndarray) -> np.ndarray:
    """Of the distance. A group without any gradient counts as missing."""
    return np.log10(squares, out=np.full(squares.shape, np.nan), where=squares > 0) / 2
