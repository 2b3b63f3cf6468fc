"""Whole campaigns, on real worker processes."""

import html
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml

from benchmarks import study
from lightning_llmft import ConfigurationError, campaign
from lightning_llmft.campaign.folder import Folder
from lightning_llmft.cli.main import main
from tests.campaign.recipes import HERE, MARKUP, accuracy, plain_plan, plan, rows

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PLAN = plain_plan(step_trials=60, full_trials=16, metric=f"{HERE}.{accuracy.__name__}", higher_is_better=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign") / "out"
    campaign.run(PLAN, folder, workers=1)
    return folder


@pytest.fixture
def out(finished):
    return Path(shutil.copytree(finished, "out"))


def test_pandas_reads_one_row_a_trial(finished):
    table = pd.read_json(finished / "trials.jsonl", lines=True)
    assert table.groupby("trial").id.nunique().to_dict() == {"full": 16, "step": 60}
    assert len(table) == 76
    assert table.harm.dtype == table.held_out.dtype == "float64"
    full = table[table.trial == "full"]
    assert full.forked_exactly.all()
    assert {"masked", "divergence"} <= set(full.outcome)
    assert set(full.protected_outcome) == {"masked"}
    assert 0.5 < full.clean_held_out.iloc[0] <= 1  # the accuracy, not the loss


def test_the_tables_of_the_study(finished, capsys):
    study.main([str(finished), "--plot", "outcomes.png"])
    assert Path("outcomes.png").read_bytes().startswith(b"\x89PNG")
    damaged = sum(row["outcome"] != "masked" for row in rows(finished) if row["trial"] == "full")
    assert f"Not masked: {damaged} of 16" in (printed := capsys.readouterr().out) and " of 60: " in printed


def test_only_faults_that_did_damage_run_again_if_the_plan_says_so(finished, capsys):
    campaign.run(PLAN | {"step_trials": 0, "paired": "damaged"}, "out", workers=1)
    expected = [row for row in rows(finished) if row["trial"] == "full"]
    for row in (row for row in expected if row["outcome"] == "masked"):
        for key in [key for key in row if key.startswith("protected_")]:
            del row[key]
    assert 0 < sum("protected_outcome" in row for row in expected) < len(expected)
    assert rows(Path("out")) == expected
    assert "protected, of those" in capsys.readouterr().out


def test_a_killed_campaign_resumes_to_the_same_rows_on_other_workers(finished):
    Path("plan.yaml").write_text(yaml.safe_dump(PLAN))
    command = [sys.executable, "-m", "lightning_llmft", "campaign", "run", "plan.yaml", "--out", "out", "--workers=2"]
    process, results = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}), Path("out/trials.jsonl")
    while not (results.exists() and results.read_text().count("\n") > 20):
        assert process.poll() is None
        time.sleep(0.01)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert len(workers) == 2
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.05)
    assert results.read_text().count("\n") < 76
    with results.open("a") as file:
        file.write('{"version":1,"id":"full-0000')
    next(Path("out/clean").glob("*.ckpt")).unlink()
    assert main(command[3:-1]) == 0
    assert results.read_bytes() == (finished / "trials.jsonl").read_bytes()


def test_a_trial_runs_again_alone(out, capsys):
    row = next(row for row in rows(out) if row["outcome"] == "divergence")
    assert main(["campaign", "rerun", "out", row["id"]]) == 0
    assert json.loads(capsys.readouterr().out) == row
    with pytest.raises(ConfigurationError, match="step-000000 to step-000059"):
        campaign.rerun(out, "step-000060")


def test_a_finished_campaign_only_reports(out, capsys):
    before = (out / "trials.jsonl").read_bytes()
    campaign.run(PLAN | {"timeout": 5}, out, workers=1)
    assert "all 76 trials have run already" in capsys.readouterr().err
    assert (out / "trials.jsonl").read_bytes() == before


def test_the_folder_is_guarded(out):
    with pytest.raises(ConfigurationError, match="differ in seed, horizon"):
        campaign.run(PLAN | {"seed": 1, "horizon": 11}, out)
    with Folder(out).claimed(), pytest.raises(ConfigurationError, match="Another campaign"):
        campaign.run(PLAN, out)
    with pytest.raises(ConfigurationError, match="holds other files"):
        campaign.run(PLAN, ".")
    assert len(rows(out)) == 76


def test_a_recipe_that_changed_is_refused(out):
    manifest = json.loads((out / "campaign.json").read_text())
    (out / "campaign.json").write_text(json.dumps(manifest | {"digest": "of other code"}))
    with pytest.raises(ConfigurationError, match="no longer give the bits"):
        campaign.run(PLAN, out, workers=1)


def test_a_folder_without_results_takes_a_corrected_plan(out):
    (out / "trials.jsonl").write_text("")
    campaign.run(PLAN | {"step_trials": 2, "full_trials": 0, "paired": False}, out, workers=1)
    assert len(rows(out)) == 2


def test_a_crash_counts_against_protection(out):
    table = rows(out)
    damaging = sum(row["trial"] == "full" and row["outcome"] != "masked" for row in table)
    next(row for row in table if row["outcome"] == "masked").update(outcome="crashed", protected_outcome="crashed")
    (out / "trials.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
    assert f"removed {damaging} of the {damaging + 1} faults" in campaign.report(out).read_text()


def test_names_stay_text_in_the_report(out, capsys):
    page = campaign.report(out).read_text()
    assert MARKUP in html.unescape(page)
    assert not any(part in page for part in ("<img", "<script", "http://", "https://"))
    divergent = sum(row["outcome"] == "divergence" for row in rows(out))
    assert f"{divergent / 16:.1%}" in next(
        line for line in capsys.readouterr().out.splitlines() if "divergence" in line
    )
    assert page.count("<figure>") == len({row["outcome"] for row in rows(out) if row["trial"] == "full"})


@pytest.mark.parametrize("kept", [0, 3])
def test_an_unfinished_campaign_says_so(out, kept):
    lines = (out / "trials.jsonl").read_text().splitlines(keepends=True)
    (out / "trials.jsonl").write_text("".join(lines[:kept]) + lines[kept][:50])
    assert f"Only {kept} of 76 trials" in campaign.report(out).read_text()


@pytest.mark.parametrize(("line", "message"), [("{broken\n", "line 77 is damaged"), ('{"version": 2}\n', "Upgrade")])
def test_rows_that_cannot_be_read_are_named(out, line, message):
    with (out / "trials.jsonl").open("a") as file:
        file.write(line)
    with pytest.raises(ConfigurationError, match=message):
        campaign.report(out)


def test_trials_that_crash_or_hang_are_recorded_and_the_rest_go_on():
    failures = {"raises": "crashed", "dies": "crashed", "hangs": "timed_out"}
    corruptions = {f"{HERE}.{name}": 1 for name in failures} | {"zero": 2}
    faults = {"sites": "activation", "modules": "head", "corruptions": corruptions}
    fragile = plan(
        model=f"{HERE}.Fragile", step_trials=4, full_trials=2, paired=False, timeout=8, seed=110, faults=faults
    )
    campaign.run(fragile, "out", workers=1)
    by_cause = {row["corruption"].rpartition(".")[2]: row for row in rows("out")}
    assert len(rows("out")) == 6
    assert {name: by_cause[name]["outcome"] for name in failures} == failures
    assert by_cause["raises"]["error"] == "ValueError: logit out of range"
    assert "killed" in by_cause["dies"]["error"]
    assert all("error" not in row for row in rows("out") if row["corruption"] == "zero")


def test_a_dry_run_lists_targets_and_writes_nothing(capsys):
    campaign.run(PLAN, dry_run=True)
    printed = capsys.readouterr().out
    assert "[red]" in "".join(printed.replace("│", "").split())
    assert all(part in printed for part in ("67.92%", "Time: about", "Disk: about"))
    assert not list(Path().iterdir())


SBATCH = """#!/bin/bash
# Runs the script's array tasks in the background, one after the other.
count=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
cat "$1" >> "$(dirname "$0")/scripts"
for task in $(seq 0 "${count:-0}"); do
  [ -n "$count" ] && export SLURM_ARRAY_JOB_ID=$$ SLURM_ARRAY_TASK_ID=$task
  SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 bash "$1"
done >> "$(dirname "$0")/log" 2>&1 &
echo "Submitted batch job $$"
"""
SRUN = '#!/bin/bash\nwhile [ "$1" != "$PYTHON" ]; do shift; done\nexec "$@"\n'


def test_slurm_arrays_give_the_same_rows(out, finished, monkeypatch):
    tools = Path("bin").absolute()
    tools.mkdir()
    for name, text in {"sbatch": SBATCH, "srun": SRUN, "sacct": "#!/bin/sh\n", "scancel": "#!/bin/sh\n"}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHON", sys.executable)
    lines = (out / "trials.jsonl").read_text().splitlines(keepends=True)
    (out / "trials.jsonl").write_text("".join(lines[2:-5]))
    campaign.run(PLAN | {"slurm": {"tasks": 2, "sbatch": {"partition": "short", "time": "0:30:00"}}}, out)
    assert (out / "trials.jsonl").read_bytes() == (finished / "trials.jsonl").read_bytes()
    scripts = (tools / "scripts").read_text()
    assert all(option in scripts for option in ("--array=0-1", "--partition=short", "--time=0:30:00"))
