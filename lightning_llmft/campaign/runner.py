"""A campaign from its plan to its last row: survey, clean runs, references, trials."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.campaign.folder import RESULTS_VERSION, Folder, clean_unit, reference_units
from lightning_llmft.campaign.plan import Plan
from lightning_llmft.campaign.plan_checks import checked_plan, refusal, unused_keys
from lightning_llmft.campaign.pool import Pool, Setup
from lightning_llmft.campaign.schedule import (
    default_timeout,
    full_job,
    print_estimate,
    rows_of,
    trial_jobs,
    trial_seconds,
)
from lightning_llmft.campaign.slurm import Slurm
from lightning_llmft.campaign.summary import plain_console, report
from lightning_llmft.detection.features import FEATURE_NAMES, FEATURE_VERSION
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.yaml_files import naming_lines, read_yaml
from lightning_llmft.recovery.stores import available_host_memory
from lightning_llmft.text import listed, say


def run(
    plan: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    workers: int | None = None,
    dry_run: bool = False,
) -> None:
    """Runs a campaign, or what is left of it, and reports it. The rows go to ``out/trials.jsonl``.

    Args:
        plan: A YAML file, or the same keys as a mapping.
        out: The campaign's folder. A dry run needs none.
        workers: Processes, in each task under SLURM. By default one for each GPU, or as many as the cores and
            the memory allow. Results do not depend on it.
        dry_run: Only list the targets and estimate time and disk.
    """
    with Problems("campaign") as problems:
        problems.integer("workers", workers, 1, optional=True)
        problems.path("out", out)
        problems.require(out is not None or dry_run, "`out` is missing")
        problems.require(isinstance(plan, str | os.PathLike | Mapping), "`plan` must be a path or a mapping")
    file = None if isinstance(plan, Mapping) else user_path(plan)
    import_from = _own_folders(file)
    written = read_yaml(file, "plan") if file else plan
    with _importing_from(import_from), naming_lines([file] if file else []):
        checked = checked_plan(written)
    for note in unused_keys(checked):
        plain_console().print(note, style="yellow")
    if dry_run:
        _dry_run(checked, import_from, workers)
        return
    folder = Folder(user_path(out or "").absolute())
    with folder.claimed():
        if folder.manifest_file.exists() and (keys := checked.differences(folder.plan)):
            if folder.has_rows():
                raise ConfigurationError(
                    f"{folder.path} holds a campaign with another plan; they differ in {listed(keys, 10)}. "
                    "Give a new folder."
                )
            folder.start_over()
        setup = Setup(checked, folder.path, str(Path.cwd()), import_from)
        with closing(_start_pool(setup, workers)) as pool:
            _run(setup, folder, pool, fit_into_memory=workers is None)
        folder.sort_rows()
    report(folder.path)


def rerun(out: str | Path, trial_id: str) -> dict[str, Any]:
    """Runs one trial again on this machine, and returns its row. The stored row stays as it is."""
    folder = Folder(user_path(out).absolute())
    trials, plan = folder.trials(), folder.plan
    if trial_id not in trials:
        ranges = [f"{kind}-000000 to {kind}-{count - 1:06}" for kind, count in trials.counts.items() if count]
        raise ConfigurationError(f"There is no trial {trial_id!r}. The ids run from {' and '.join(ranges)}.")
    directory = folder.manifest["directory"] if Path(folder.manifest["directory"]).is_dir() else str(Path.cwd())
    setup = Setup(plan, folder.path, directory, [*folder.manifest["import_from"], str(Path.cwd())])
    is_full, group = trial_id.startswith("full-"), trials.group_of(trial_id)
    with folder.claimed(), closing(Pool(setup, 1)) as pool:
        if _has_changed(folder, _survey(pool)):
            say("the recipe's first steps no longer give the same bits, so this row may differ from the stored one.")
        _prepare(folder, pool, [group], [group] if is_full else [])
        job = full_job(plan, trial_id) if is_full else [trial_id]
        results = pool.run([job], plan.timeout or default_timeout(plan, folder.manifest))
        [row] = rows_of(plan, trials, results)
    return {"version": RESULTS_VERSION} | row


def _own_folders(plan_file: Path | None) -> list[str]:
    """A SLURM task or a later rerun does not have this script's ``sys.path``."""
    entries = [Path(entry).absolute() for entry in sys.path if Path(entry).is_dir()]
    own = [entry for entry in entries if not any(map(entry.is_relative_to, (sys.prefix, sys.base_prefix)))]
    return list(dict.fromkeys(map(str, [Path.cwd(), *([plan_file.absolute().parent] if plan_file else []), *own])))


@contextmanager
def _importing_from(folders: list[str]) -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = folders
    try:
        yield
    finally:
        sys.path[:] = before


def _pool_size(plan: Plan, workers: int | None) -> int:
    if workers or plan.slurm or plan.devices != ["cpu"]:
        return workers or len(plan.devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // plan.threads)


def _start_pool(setup: Setup, workers: int | None) -> Pool | Slurm:
    size = _pool_size(setup.plan, workers)
    if setup.plan.slurm:
        return Slurm(setup, size)
    pool = Pool(setup, size)
    pool.warm_up()
    return pool


def _survey(pool: Pool | Slurm) -> dict[str, Any]:
    say("building the recipe and running its first steps.")
    try:
        return dict(pool.run([["survey"]]))["survey"]
    except ConfigurationError as error:
        raise error if str(error).startswith(str(refusal([]))) else refusal([str(error)]) from None


def _dry_run(plan: Plan, import_from: list[str], workers: int | None) -> None:
    size = _pool_size(plan, workers) * (plan.slurm["tasks"] if plan.slurm else 1)
    if plan.slurm and plan.devices != ["cpu"]:
        say("a dry run submits nothing, so its times are those of this machine's CPU.")
        plan = plan.model_copy(update={"devices": ["cpu"]})
    # Removed only on success, since an error may point to the log in it.
    folder = Folder(Path(tempfile.mkdtemp(prefix="llmft-dry-run-")) / "campaign")
    with folder.claimed(), closing(Pool(Setup(plan, folder.path, str(Path.cwd()), import_from), 1)) as pool:
        survey = _survey(pool)
    shutil.rmtree(folder.path.parent, ignore_errors=True)
    print_estimate(plain_console(), plan, survey, size)


def _has_changed(folder: Folder, survey: dict[str, Any]) -> bool:
    return survey["digest"] != folder.manifest["digest"] and folder.plan.trainer.get("deterministic", True)


def _run(setup: Setup, folder: Folder, pool: Pool | Slurm, *, fit_into_memory: bool) -> None:
    plan, free = setup.plan, available_host_memory()
    survey = _survey(pool)
    if folder.manifest_file.exists() and not folder.has_rows() and _has_changed(folder, survey):
        folder.start_over()
    if not folder.manifest_file.exists():
        features = {"feature_version": FEATURE_VERSION, "feature_names": FEATURE_NAMES}
        places = {"directory": setup.directory, "import_from": setup.import_from}
        folder.write_manifest({"plan": plan.to_json()} | places | features | survey)
    elif folder.manifest["feature_version"] != FEATURE_VERSION:
        raise ConfigurationError(f"{folder.path} was begun with other features. Finish it with that release.")
    elif _has_changed(folder, survey):
        raise ConfigurationError(
            f"The recipe's first steps no longer give the bits that they gave when {folder.path} was begun. Its "
            "code, data, checkpoint, libraries or hardware have changed, or it draws from an unseeded generator. "
            "Undo that, or give a new folder."
        )
    if fit_into_memory and not plan.slurm:
        pool.size = max(1, min(pool.size, int(0.9 * free / survey["worker_bytes"])))
    trials = folder.trials()
    done, total = {row["id"] for row in folder.rows()}, sum(trials.counts.values())
    if len(done) == total:
        say(f"all {total:,} trials have run already.")
        _prepare(folder, pool, [], trials.groups("full"))
        return
    _prepare(folder, pool, trials.groups("step") + trials.groups("full"), trials.groups("full"))

    def seconds(trial_id: str) -> float:
        return trial_seconds(plan, survey, trial_id.partition("-")[0], trials.group_of(trial_id)[0])

    left = sum(seconds(one) for kind in trials.counts for one in trials.ids(kind) if one not in done)
    finished = len(done)
    results = pool.run(trial_jobs(plan, trials, done, pool.size), plan.timeout or default_timeout(plan, survey))
    # The bar counts expected seconds, since a full trial takes a hundred times as long as a step trial.
    with folder.appending() as append, _bar(f"trial {finished:,} of {total:,}", left) as bar:
        for row in rows_of(plan, trials, results):
            append(row)
            finished += 1
            bar.set_description_str(f"trial {finished:,} of {total:,}", refresh=False)
            bar.update(min(seconds(row["id"]), left - bar.n))


def _prepare(folder: Folder, pool: Pool | Slurm, forked: list[tuple[str, int]], judged: list[tuple[str, int]]) -> None:
    references = [unit for group in judged for unit in reference_units(folder.plan, *group)]
    if not all(map(folder.is_prepared, references)):
        forked = forked + judged
    cleans = list(dict.fromkeys(clean_unit(precision) for precision, _ in forked))
    for label, units in (("clean runs to fork from", cleans), ("clean runs to compare with", references)):
        if missing := [unit for unit in units if not folder.is_prepared(unit)]:
            with _bar(label, len(missing)) as bar:
                for unit, result in pool.run([unit] for unit in missing):
                    folder.save_prepared(unit, result)
                    bar.update()
    if not all(folder.prepared(unit)["loadable"] for unit in cleans):
        say("the recipe's checkpoints do not load with weights_only=True, so every trial trains from step 0.")


def _bar(label: str, total: float) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
    return tqdm(desc=label, total=total, bar_format=layout, smoothing=0, mininterval=0.2 if sys.stderr.isatty() else 30)
