"""What the processes under `llmft run` and `llmft check` tell it: a small file for each kind of news, in a folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

FOLDER_VARIABLE, _PLAN_VARIABLE = "LLMFT_RUN_NOTES", "LLMFT_CHECK"
Kind = Literal[
    "started", "protected", "unprotected", "other_loop", "bad_device", "training", "done", "written", "saved", "spared"
]
# Within the folder, for what a trainer under `llmft check` would have written.
SCRATCH = "outputs"
# The first steps warm up kernels, and run the self-test.
WARM_UP_STEPS, LEAST_STEPS = 4, 12

# The loops that this process is protecting now.
loops = 0


class Drill(NamedTuple):
    """Steps are counted as the trainer does."""

    step: int
    weight: str
    snapshot_after: int


class CheckPlan(NamedTuple):
    """One of the two runs of `llmft check`. The bare one has no ``drill``."""

    steps: int
    drill: Drill | None = None

    @property
    def snapshot_step(self) -> int:
        return self.steps - 5

    @property
    def checked_step(self) -> int:
        return self.steps - 4

    @property
    def drill_step(self) -> int:
        return self.steps - 2

    def as_environment(self) -> dict[str, str]:
        return {_PLAN_VARIABLE: json.dumps(self)}


def check_plan() -> CheckPlan | None:
    steps, drill = json.loads(os.environ.get(_PLAN_VARIABLE, "[0, null]"))
    return CheckPlan(steps, drill and Drill(*drill)) if steps else None


def scratch() -> Path:
    return Path(os.environ[FOLDER_VARIABLE], SCRATCH)


def leave_measured(rank: int, found: object) -> None:
    with suppress(OSError):
        Path(os.environ[FOLDER_VARIABLE], f"measured.{rank}").write_text(json.dumps(found))


def read_measured(folder: Path) -> Any:
    """Of the lowest rank that has left any."""
    path = min(folder.glob("measured.*"), key=lambda path: int(path.suffix[1:]), default=None)
    return path and json.loads(path.read_text())


def leave(kind: Kind, text: str, mode: str = "w") -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        # This host may not share the folder, which `llmft run` will say.
        with suppress(OSError), Path(folder, kind).open(mode, encoding="utf-8", errors="replace") as file:
            file.write(text)


@contextmanager
def protecting(rank: int) -> Iterator[None]:
    """Rank 0 leaves a line for each training run."""
    global loops
    leave("protected", "" if rank else "\n", "a")
    loops += 1
    try:
        yield
    finally:
        loops -= 1


def read(folder: Path, kind: Kind) -> str | None:
    try:
        return (folder / kind).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
