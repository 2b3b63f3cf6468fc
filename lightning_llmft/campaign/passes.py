"""A campaign's clean steps and step trials, as material for training and evaluating a detector."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import user_path
from lightning_llmft.campaign.folder import Folder
from lightning_llmft.detection.features import FEATURE_NAMES, FEATURE_VERSION, FEWEST_FEATURES
from lightning_llmft.errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One forward and backward pass. ``site`` is ``None`` for a clean one; what was not finite is infinite."""

    step: int
    site: str | None
    harm: float
    finite: bool
    overflow: bool
    loss: float
    grad_norm: float
    features: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Run:
    """A clean run of one precision, and the faults that were tried on its steps.

    Attributes:
        fingerprint: The same for the same recipe, seed and precision.
        left_out: Step trials that have not run, crashed, timed out or had no clean gradient.
    """

    name: str
    fingerprint: str
    clean: list[Pass]
    faulty: list[Pass]
    left_out: int

    def in_order(self) -> Iterator[Pass]:
        """Each step's faults come before its clean pass, since they met the same history."""
        return iter(sorted([*self.faulty, *self.clean], key=lambda one: one.step))


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    folders = [user_path(path).resolve() for path in paths]
    if twice := next((folder for folder in folders if folders.count(folder) > 1), None):
        raise ConfigurationError(f"{twice} is given twice.")
    return [run for folder in folders for run in _runs_in(Folder(folder))]


def _runs_in(folder: Folder) -> Iterator[Run]:
    if folder.manifest.get("feature_version") != FEATURE_VERSION:
        raise ConfigurationError(
            f"{folder.path} has features of version {folder.manifest.get('feature_version')!r}, and this release "
            f"measures version {FEATURE_VERSION}. Run its plan again, into a new folder."
        )
    rows = {row["id"]: row for row in folder.rows() if row["trial"] == "step"}.values()
    if not rows:
        raise ConfigurationError(f"{folder.path} has no step trials. Run a plan with `step_trials`.")
    trials = folder.trials()
    planned = Counter(trials.group_of(one)[0] for one in trials.ids("step"))
    for precision in planned:
        try:
            own = [row for row in rows if row["precision"] == precision]
            faulty = [_pass(row) for row in own if row["outcome"] in ("harmless", "harmful")]
            clean = [_pass(row) for row in folder.clean_steps(precision)]
        except ConfigurationError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigurationError(f"{folder.path} is damaged: a row is incomplete ({error!r}).") from None
        yield Run(
            name=folder.path.name + (f" ({precision})" if len(planned) > 1 else ""),
            fingerprint=f"{folder.manifest.get('digest')}/{precision}",
            clean=clean,
            faulty=faulty,
            left_out=planned[precision] - len(faulty),
        )


def _pass(row: dict[str, Any]) -> Pass:
    def number(key: str) -> float:
        return math.inf if row.get(key, 0.0) is None else float(row.get(key, 0.0))

    features = list(map(float, row["features"]))
    if len(features) == FEWEST_FEATURES:  # the others count as usual
        features += [0.0] * (len(FEATURE_NAMES) - FEWEST_FEATURES)
    return Pass(
        step=int(row["step"]),
        site=row.get("site"),
        harm=number("harm"),
        finite=row["finite"],
        overflow=row["overflow"],
        loss=number("loss"),
        grad_norm=number("grad_norm"),
        features=dict(zip(FEATURE_NAMES, features, strict=True)),
    )
