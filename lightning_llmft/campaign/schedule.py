"""From what is still to do to jobs, and from their results back to rows."""

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

from lightning_llmft.campaign.plan import Plan
from lightning_llmft.campaign.pool import Job, Result
from lightning_llmft.campaign.trials import PROTECTED, Trials

# Enough step trials to pay for their job's fork.
_LARGEST_JOB = 500


def full_job(plan: Plan, trial_id: str) -> Job:
    return [trial_id, trial_id + PROTECTED] if plan.paired else [trial_id]


def trial_jobs(plan: Plan, trials: Trials, done: Container[str], workers: int) -> Iterator[Job]:
    """Step trials come first, since they give the first picture soonest."""
    size = min(_LARGEST_JOB, math.ceil(plan.step_trials / workers))
    filling: dict[tuple[str, int], Job] = {}
    for trial_id in trials.ids("step"):
        if trial_id not in done:
            group = trials.group_of(trial_id)
            filling.setdefault(group, []).append(trial_id)
            if len(filling[group]) == size:
                yield filling.pop(group)
    yield from filling.values()
    yield from (full_job(plan, trial_id) for trial_id in trials.ids("full") if trial_id not in done)


def rows_of(plan: Plan, trials: Trials, results: Iterable[Result]) -> Iterator[dict[str, Any]]:
    """A pair is one row, which comes when both halves are in."""
    halves: Result | None
    waiting: dict[str, Result] = {}
    for unit, columns in results:
        trial_id = unit.removesuffix(PROTECTED)
        if plan.paired and unit.startswith("full-"):
            if (halves := waiting.pop(trial_id, None)) is None:
                waiting[trial_id] = unit, columns
                continue
            pair = dict([halves, (unit, columns)])
            columns = pair[trial_id] | {f"protected_{key}": value for key, value in pair[trial_id + PROTECTED].items()}
        yield trials[trial_id].columns() | columns
