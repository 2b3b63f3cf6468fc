"""How often a job has failed, by its event logs."""

import json
import re
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError, LLMFTWarning
from lightning_llmft.io.lines import lines_of
from lightning_llmft.text import counted

_EVENT_LOG_VERSION = 1


@dataclass
class _Stretch:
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
    stretches = sorted((stretch for log in logs for stretch in _stretches(log)), key=lambda stretch: stretch.start)
    seconds, crashes = 0.0, 0
    for stretch, following in zip(stretches, [*stretches[1:], None], strict=False):
        was_killed = following is not None and not stretch.has_ended and following.start >= stretch.last
        seconds += (following.start if following and was_killed else stretch.last) - stretch.start
        crashes += was_killed or stretch.was_stopped
    if seconds <= 0:
        raise ConfigurationError("The event logs cover no time, so they give no rate of failures.")
    return Failures(seconds, sum(one.rollbacks for one in stretches), crashes, sum(one.injected for one in stretches))


def _stretches(path: Path) -> list[_Stretch]:
    stretches: list[_Stretch] = []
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
            stretches.append(_Stretch(moment, moment))
        elif stretches:
            stretch = stretches[-1]
            stretch.last = max(stretch.last, moment)
            stretch.rollbacks += event == "incident" and record.get("action") == "rollback"
            stretch.injected += event == "flip"
            stretch.has_ended |= event == "end"
            stretch.was_stopped |= event == "stop"
    if not stretches:
        raise ConfigurationError(f"{path} is no event log of a run with a FaultDetector: it has no `start`.")
    if unreadable:
        warnings.warn(
            f"{path}: passed over {counted(unreadable, 'line')} without an event.", LLMFTWarning, stacklevel=2
        )
    return stretches
