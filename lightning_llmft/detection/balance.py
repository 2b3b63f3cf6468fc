"""Conservation laws of the gradient, learned from the run's own history.

A network has symmetries: scaling a norm's weight up and the next layer's down changes nothing. Each symmetry ties the
slopes ⟨gradient, weight⟩ of a few tensors in a linear equation, which a healthy pass meets to round-off, however hard
its batch. A corrupted activation or gradient between those tensors breaks it. No architecture is assumed: the
equations are the directions in which recent steps did not vary.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from lightning_llmft.detection.history import MINIMUM_VALUES, History, Window
from lightning_llmft.measure.stats import Series

WHOLE_MODEL = "the whole model"
# An equation counts as met within this share of the slopes, or exact ones would be infinitely strict.
_ROUND_OFF = 1e-5
# Equations among n slopes show only after more than n steps.
_SPARE_STEPS = 4
_MOST_ROLES = 40
# Squares of sums of these are still finite.
_LARGEST = 1e100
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

    def directions(self, slopes: np.ndarray) -> np.ndarray:
        """From one step's slopes to groups by roles. Each row has length 1, since hard batches scale all."""
        shape = len(self.names), int(self.roles.max())
        sums = np.bincount(self.cells, slopes[self.tensors], shape[0] * shape[1]).reshape(shape)
        return sums / np.maximum(np.sqrt((sums * sums).sum(axis=1, keepdims=True)), 1e-300)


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


class Balance(Window):
    """How far a step's slopes lie from those of the last ``window`` accepted steps, by Mahalanobis distance.

    Args:
        history: Is given the past of the statistic ``imbalance``, which changes whenever the laws do.
    """

    def __init__(self, window: int, history: History) -> None:
        super().__init__(window, ["slopes"])
        self._history = history
        self._regroup()

    def _regroup(self) -> None:
        self._groups = _groups(tuple(self._rows["slopes"]))
        self._directions = np.stack([self._groups.directions(step) for step in np.nan_to_num(self._table.T)], axis=1)

    def prepare(self) -> np.ndarray:
        if self._fit is None:
            steps, (groups, length, width) = len(self), self._directions.shape
            self._fit, distances = np.zeros((groups, width, width)), np.zeros((groups, length))
            if steps >= MINIMUM_VALUES:
                # Oldest first, so that the sums do not depend on where a resumed run put its steps.
                past = self._directions.take(self._steps.argsort()[length - steps :], axis=1)
                self._fit = np.linalg.inv(past.transpose(0, 2, 1) @ past + steps * _ROUND_OFF**2 * np.eye(width))
                # Each past step as it would have looked had it been left out: the fair yardstick for a new one.
                leverage = _squared_distances(past, self._fit)
                distances[:, :steps] = np.sqrt(leverage / np.maximum(1 - leverage, _ROUND_OFF**2))
                distances[self._groups.roles + _SPARE_STEPS > steps] = np.nan
            self._history.rewrite("imbalance", self._groups.names, distances)
        return self._fit

    def imbalance(self, slopes: Series) -> Series:
        *_, directions = self._read(slopes)
        return Series(self._groups.names, np.sqrt(_squared_distances(directions[:, None], self.prepare())[:, 0]))

    def add(self, step: int, slopes: Series) -> None:
        _, rows, values, directions = self._seen if self._seen[0] is slopes else self._read(slopes)
        self._directions[:, self._add(step, rows, values)] = directions

    def _read(self, slopes: Series) -> tuple[Series, np.ndarray, np.ndarray, np.ndarray]:
        known, rows = len(self._table), self._rows_of("slopes", slopes.names)
        if len(self._table) > known:
            self._regroup()
        values = np.minimum(np.maximum(slopes.values, -_LARGEST, dtype=float), _LARGEST)
        values[np.isnan(values)] = 0
        self._seen = slopes, rows, values, self._groups.directions(np.bincount(rows, values, len(self._table)))
        return self._seen

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._regroup()


def _squared_distances(directions: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    return np.maximum(np.einsum("gsr,gsr->gs", directions @ inverse, directions), 0)
