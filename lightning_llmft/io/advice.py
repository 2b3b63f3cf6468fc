"""How often to take snapshots and checkpoints, by the model of Young and Daly.

Failures arrive at random, also during a save or a recovery. A fault costs the steps since the last snapshot, and a
crash those since the last checkpoint.
"""

import json
import math
import re
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError, LLMFTWarning
from lightning_llmft.files.decoding import lines_of
from lightning_llmft.text import counted

_LONGEST_INTERVAL = 10**9
_EVENT_LOG_VERSION = 1


@dataclass(frozen=True)
class Level:
    """One kind of failure and the save that answers it. All in seconds."""

    between_failures: float
    save: float
    recovery: float

    def on(self, times_the_nodes: float) -> "Level":
        return Level(self.between_failures / times_the_nodes, self.save, self.recovery)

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


@dataclass
class _Segment:
    """From one start of training to its last record."""

    start: float
    last: float
    rollbacks: int = 0
    injected: int = 0
    has_ended: bool = False
    was_stopped: bool = False


@dataclass(frozen=True)
class Failures:
    seconds: float
    rollbacks: int
    crashes: int
    injected: int


def read_failures(paths: list[Path]) -> Failures:
    """A run without an end counts as a crash if another follows, and as having lasted until then."""
    logs: dict[Path, None] = {}
    for path in map(user_path, paths):
        found = sorted(path.rglob("llmft-events.jsonl")) if path.is_dir() else [path]
        if not found:
            raise ConfigurationError(f"{path} holds no llmft-events.jsonl.")
        logs |= dict.fromkeys(log.resolve() for log in found if not re.search(r"-rank\d+$", log.stem))
    segments = sorted((segment for log in logs for segment in _segments(log)), key=lambda segment: segment.start)
    seconds, crashes = 0.0, 0
    for segment, following in zip(segments, [*segments[1:], None], strict=False):
        was_killed = following is not None and not segment.has_ended and following.start >= segment.last
        seconds += (following.start if following and was_killed else segment.last) - segment.start
        crashes += was_killed or segment.was_stopped
    if seconds <= 0:
        raise ConfigurationError("The event logs cover no time, so they give no rate of failures.")
    return Failures(seconds, sum(one.rollbacks for one in segments), crashes, sum(one.injected for one in segments))


def _segments(path: Path) -> list[_Segment]:
    segments: list[_Segment] = []
    unreadable = 0
    for line in lines_of(path):
        try:
            record = json.loads(line)
            event, moment, is_later = record["event"], record["time"], record["version"] > _EVENT_LOG_VERSION
            parsed = datetime.fromisoformat(moment)
            moment = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        except (ValueError, KeyError, TypeError, RecursionError):
            unreadable += 1
            continue
        if is_later:
            raise ConfigurationError(f"{path} has version {record['version']}. Upgrade lightning-llmft.")
        if event == "start":
            segments.append(_Segment(moment, moment))
        elif segments:
            segment = segments[-1]
            segment.last = max(segment.last, moment)
            segment.rollbacks += event == "incident" and record.get("action") == "rollback"
            segment.injected += event == "flip"
            segment.has_ended |= event == "end"
            segment.was_stopped |= event == "stop"
    if not segments:
        raise ConfigurationError(f"{path} is no event log of a run with a FaultDetector: it has no `start`.")
    if unreadable:
        message = f"{path}: passed over {counted(unreadable, 'line')} without an event."
        warnings.warn(message, LLMFTWarning, stacklevel=2)
    return segments
