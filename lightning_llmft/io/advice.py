"""How often to take snapshots and checkpoints, by the model of Young and Daly.

Failures arrive at random, also during a save or a recovery. A fault costs the steps since the last snapshot, and a
crash those since the last checkpoint.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_LONGEST_INTERVAL = 10**9


@dataclass(frozen=True)
class Level:
    """One kind of failure and the save that answers it. All in seconds."""

    between_failures: float
    save: float
    recovery: float

    def seconds_a_step(self, step: float, interval: int) -> float:
        """Daly's expected time, with saves, lost work and recoveries."""
        mean, stretch = self.between_failures, interval * step + self.save
        if math.isinf(mean):
            return stretch / interval
        if (self.recovery + stretch) / mean > 600:
            return math.inf
        return mean * math.exp(self.recovery / mean) * math.expm1(stretch / mean) / interval

    def best_interval(self, step: float) -> int:
        """In steps. Young's estimate is √(2 × save × mean), and Daly's terms correct it where saves are slow."""
        mean = self.between_failures
        if math.isinf(mean) or math.isinf(step):
            return 1 if math.isinf(step) else _LONGEST_INTERVAL
        ratio = self.save / (2 * mean)
        young = math.sqrt(2 * self.save * mean)
        seconds = young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - self.save if ratio < 1 else mean
        below = min(max(1, int(seconds / step)), _LONGEST_INTERVAL)
        return min((below, below + 1), key=lambda interval: self.seconds_a_step(step, interval))


class Plan(NamedTuple):
    """Intervals in steps, or ``None`` for a level that is not part of it."""

    snapshot_every: int | None
    checkpoint_every: int | None
    useful_share: float


def plan(
    step: float,
    faults: Level | None,
    crashes: Level | None,
    snapshot_every: int | None = None,
    checkpoint_every: int | None = None,
) -> Plan:
    """An interval that is not given is chosen. Faults and snapshots slow the steps that checkpoints protect."""
    seconds = step
    if faults:
        snapshot_every = snapshot_every or faults.best_interval(seconds)
        seconds = faults.seconds_a_step(seconds, snapshot_every)
    if crashes:
        checkpoint_every = checkpoint_every or crashes.best_interval(seconds)
        seconds = crashes.seconds_a_step(seconds, checkpoint_every)
    return Plan(snapshot_every if faults else None, checkpoint_every if crashes else None, step / seconds)
