"""A line of the table, and the file from which an interrupted run goes on."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bad_device.training import Recipe


class Line(NamedTuple):
    """``is_met`` is ``None`` without a target, and where the run was too short to tell."""

    label: str
    result: str
    target: str = ""
    is_met: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """See the command's help."""

    scale: float
    trials: int
    budget: float
    patience: int
    steps: int
    ranks: int

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))


class Results:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._known: dict[str, Any] = dict(json.loads(line) for line in lines)

    def of(self, measure: Callable[..., Any], recipe: Recipe, *arguments: Any) -> Any:
        """What ``measure`` returns, as JSON has it. It runs unless the file has its result for these arguments."""
        key = json.dumps([measure.__name__, asdict(recipe), *arguments])
        if key not in self._known:
            line = json.dumps([key, measure(recipe, *arguments)])
            self._known[key] = json.loads(line)[1]
            if self._path:
                with self._path.open("a") as file:
                    file.write(line + "\n")
        return self._known[key]


def share_line(label: str, count: int, total: int, done: str, target: float, stop: str | None) -> Line:
    result = f"{count} of {total} {done}" + (f"; stopped: {stop}" if stop else "")
    return Line(label, result, f"{target:.0%}", count >= target * total - 1e-9 and not stop if total else None)
