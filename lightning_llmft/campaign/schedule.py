"""The jobs that are still to do, what they will cost, and the rows that their results make."""

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from lightning_llmft.campaign.plan import WHOLE_MODEL_SITES, Plan, values_of
from lightning_llmft.campaign.pool import Job, Result
from lightning_llmft.campaign.trials import PROTECTED, Target, Trials
from lightning_llmft.text import byte_size, counted, duration, printable

# Enough step trials to pay for their job's fork.
_LARGEST_JOB = 500
_STEP_ROW_BYTES, _FULL_ROW_BYTES, _BYTES_A_LOSS = 900, 700, 8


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
    halves: dict[str, dict[str, Any]] = {}
    for unit, columns in results:
        trial_id = unit.removesuffix(PROTECTED)
        if plan.paired and unit.startswith("full-"):
            halves[unit] = columns
            if not halves.keys() >= set(full_job(plan, trial_id)):
                continue
            bare, protected = map(halves.pop, full_job(plan, trial_id))
            columns = bare | {f"protected_{key}": value for key, value in protected.items()}
        yield trials[trial_id].columns() | columns


def trial_seconds(plan: Plan, survey: dict[str, Any], kind: str, precision: str) -> float:
    """For one that does not end early. Few faults do damage, so their second runs are left out."""
    cost = survey["seconds"][precision]
    return cost["step"] if kind == "step" else (1 + (plan.paired is True)) * _run_seconds(plan, cost)


def _run_seconds(plan: Plan, cost: dict[str, float]) -> float:
    return cost["run"] + (plan.horizon + 3) * cost["step"]


def default_timeout(plan: Plan, survey: dict[str, Any]) -> float:
    """Far beyond what a busy machine or a series of rollbacks needs."""
    return 120 + 20 * max(cost["run"] + plan.last_step * cost["step"] for cost in survey["seconds"].values())


def print_estimate(console: Console, plan: Plan, survey: dict[str, Any], workers: int) -> None:
    targets = [Target(**target) for target in survey["targets"]]
    trials, sites = Trials(plan, targets), list(dict.fromkeys(values_of(plan.faults.sites)))
    numbers = (Column(name, justify="right") for name in ("parameters", "share"))
    table = Table(Column("target", overflow="fold"), *numbers, "sites")
    for target in targets:
        offered = [site for site in sites if site not in WHOLE_MODEL_SITES and target.offers(site)]
        share = f"{target.size / max(survey['parameters'], 1):.2%}"
        described = "all" if len(offered) == len(set(sites) - {*WHOLE_MODEL_SITES}) else ", ".join(offered) or "none"
        table.add_row(printable(target.name), f"{target.size:,}", share, described)
    console.print(table)
    covered = sum(target.size for target in targets) / max(survey["parameters"], 1)
    console.print(f"{counted(len(targets), 'target')}, with {covered:.1%} of the {survey['parameters']:,} parameters.")

    costs, groups = survey["seconds"], set(trials.groups("step") + trials.groups("full"))
    last_phases = dict(sorted(groups))
    clean = [costs[precision]["step"] * phase for precision, phase in last_phases.items()]
    work = sum((plan.clean_runs + 1) * _run_seconds(plan, costs[precision]) for precision, _ in trials.groups("full"))
    for kind in trials.counts:
        work += sum(trial_seconds(plan, survey, kind, trials.group_of(one)[0]) for one in trials.ids(kind))
    seconds = max(*clean, sum(clean) / workers) + work / workers
    full_row = (1 + (plan.paired is True)) * (_FULL_ROW_BYTES + _BYTES_A_LOSS * plan.horizon)
    rows, forks = plan.step_trials * _STEP_ROW_BYTES + plan.full_trials * full_row, len(groups) * survey["state_bytes"]
    full = counted(plan.full_trials, "paired full trial" if plan.paired is True else "full trial")
    console.print(f"{counted(plan.step_trials, 'step trial')} and {full}.")
    console.print(f"Time: about {duration(seconds)} on {counted(workers, 'worker')}, less where trials end early.")
    console.print(f"Disk: about {byte_size(rows + forks)}, of which {byte_size(forks)} for forks of the clean run.")
    console.print(f"Memory: about {byte_size(survey['worker_bytes'])} for each worker.")
