"""What the page says about real runs."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from benchmarks.report import write_run
from lightning_llmft import DualRecovery, FaultDetector, FaultInjector
from lightning_llmft.cli.main import main
from lightning_llmft.integrations.reporter import EVENT_LOG_VERSION
from lightning_llmft.recovery import strikes
from lightning_llmft.reports.run.records import NEWEST_VERSION
from tests.reports.runs import LOG, Page, as_real, records, save, train
from tests.support import weight_fault

RELEASED = Path(__file__).parents[1] / "released" / "0.2.0"
STOPPED = "Only the checkpoint from before step 5"


def place_in(folder):
    strike = records(folder / "llmft-strikes.jsonl")[0]
    return strike["host"], f"host {strike['host']}, device {strike['device']}"


@pytest.mark.parametrize(
    ("name", "headline", "words"),
    [
        ("clean", "Yes", "This run has 10, too few to rule one out"),
        ("repaired", "Yes", "2 faults found in a drill, and all repaired"),
        ("detected", "No", "1 fault went unrepaired, at step 7, because the run had no DualRecovery"),
        ("unseen", "Yes, with reservations", "The drill also struck in step 4, where nothing was found"),
        ("stuck", STOPPED, "llmft-last-good-step=5.ckpt"),
        ("given up", "No", "because recovery had given up"),
        ("bad device", "Yes", "Every step had its operators checked"),
    ],
)
def test_trust_and_that_a_drill_condemns_no_device(runs, name, headline, words):
    page = Page(runs / name)
    assert page.answers == (headline, "None")
    assert words in page["trust"]
    assert "There is nothing to send" in page["provider"] and all(text.startswith("DRILL") for text in page.letters)


def test_the_command_prints_the_answers_and_writes_beside_the_run(runs, capsys):
    shutil.copytree(runs / "bad device", "run")
    assert main(["report", "run"]) == 0
    trust, hardware, drill, path = capsys.readouterr().out.splitlines()
    assert trust.startswith("Can this model be trusted? Yes.") and hardware.startswith("Which device should go? None.")
    assert drill == f"The drill would have sent away {place_in(Path('run'))[1]} (rank 0), after 3 proven faults."
    assert path == "Report: run/llmft-report.html" and drill in Path("run/llmft-report.html").read_text("utf-8")


def test_the_report_imports_no_framework(runs):
    code = "import sys; from lightning_llmft.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "report", runs / "repaired", "--out", "."]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "jinja2" in modules and not {"torch", "lightning", "matplotlib"} & set(modules)


def test_the_versions_are_the_writers():
    assert NEWEST_VERSION == EVENT_LOG_VERSION == strikes.STRIKE_LOG_VERSION


@pytest.mark.parametrize("has_strike_log", [True, False])
@pytest.mark.parametrize(
    ("name", "trust", "goes", "tally"),
    [
        ("repaired", "Yes", False, "1 proven and 1 suspected faults"),
        ("bad device", "Yes", True, "3 proven faults"),
        ("stuck", f"{STOPPED}, with reservations", True, "1 suspected fault, persistent"),
    ],
)
def test_real_faults_count_once_against_their_device(runs, name, trust, goes, tally, has_strike_log):
    (host, place), folder = place_in(runs / name), as_real(runs / name, "real")
    if not has_strike_log:
        (folder / "llmft-strikes.jsonl").unlink()
    page = Page(folder)
    assert page.answers == (trust, f"{host}, rank 0" if goes else "None yet")
    assert place in page["hardware"] and tally in page["hardware"] and tally in page["devices"]
    [letter] = page.letters
    assert ("take it out of service" in " ".join(letter.split())) == (name == "bad device") and place in letter
    assert ("your own code is not ruled out" in page["hardware"]) == (name == "stuck")
    assert not any(secret in letter for secret in ("blocks.", "mlp", "×", "real/", "DRILL", str(runs)))


def test_a_device_that_erred_often_leaves_doubt_about_unchecked_steps(runs):
    folder = as_real(runs / "bad device", "real")
    save(folder / LOG, [row | {"checked": 3} if "checked" in row else row for row in records(folder / LOG)])
    page = Page(folder)
    assert page.headline("trust") == "Yes, with reservations" and "first fault was found at step 2" in page["trust"]


def test_the_provider_is_told_of_the_operator_and_the_evidence_files(runs):
    page = Page(as_real(runs / "bad device", "real"))
    assert "gave two results on the same inputs, with" in page.letters[0]


def unfinished(runs, age):
    rows = records(runs / "repaired" / LOG)[:-1]
    moment = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(time.time() - age))
    save(LOG, [row | {"time": moment} for row in rows])
    with Path(LOG).open("a") as log:
        log.write('{"version": 1, "event": "prog')
    return Page(LOG)


def test_a_live_run_is_told_from_a_killed_one(runs):
    live, killed = unfinished(runs, 30), unfinished(runs, 7200)
    assert live.headline("trust") == "Yes so far" and "seems to be going on" in live["notes"]
    assert killed.headline("trust") == "Yes up to step 10" and "2 hours before this report" in killed["notes"]
    assert "The last line of llmft-events.jsonl is cut off" in live["notes"]


def test_a_kill_during_a_repair_leaves_doubt(runs):
    rows = records(runs / "repaired" / LOG)
    save(LOG, rows[: [row["event"] for row in rows].index("incident")])
    assert "1 severe alarm got no verdict, at step 4" in Page(LOG)["trust"]


def launch(callbacks, steps, **options):
    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    train("job", [*callbacks, saving], steps, logger=CSVLogger("job"), enable_checkpointing=True, **options)


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that")
def test_a_restart_from_before_an_unrepaired_fault_is_rid_of_it():
    launch([FaultInjector([weight_fault(5)]), FaultDetector()], 6)
    assert Page("job").headline("trust") == "No"
    launch([DualRecovery()], 8, ckpt_path="saved/step=4.ckpt")
    page = Page("job")
    assert page.headline("trust") == "Yes"
    assert "Steps lost 2" in page["time"] and "before 4" in page["time"] and "undone" in page["loss"]
    assert "resumed at step 4, and the steps before" in Page("job/lightning_logs/version_1")["trust"]


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that")
def test_a_restart_from_after_it_keeps_it_and_a_new_beginning_does_not():
    launch([FaultInjector([weight_fault(3)]), FaultDetector()], 4)
    launch([DualRecovery()], 6, ckpt_path="saved/step=4.ckpt")
    assert Page("job").headline("trust") == "No"
    launch([DualRecovery()], 2)
    page = Page("job")
    assert page.headline("trust") == "Yes" and "2 other launches here, of which 1 had a fault" in page["notes"]


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that")
def test_unprotected_steps_after_a_kill_leave_doubt():
    launch([DualRecovery()], 2)
    log = Path("job/lightning_logs/version_0", LOG)
    save(log, [row for row in records(log) if row["event"] not in ("progress", "end")])
    launch([DualRecovery()], 4, ckpt_path="saved/step=2.ckpt")
    assert Page("job").headline("trust") == "Yes"
    shutil.rmtree("job/lightning_logs/version_1")
    launch([], 6, ckpt_path="saved/step=2.ckpt")
    launch([DualRecovery()], 8, ckpt_path="saved/step=6.ckpt")
    page = Page("job")
    assert page.headline("trust") == "Yes, with reservations" and "step 6, from which" in page["trust"]


class Crash(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise RuntimeError("uncorrectable ECC error\nand more")


def test_a_run_that_raised_is_not_taken_for_a_finished_one():
    try:
        train("crashed", [DualRecovery(), Crash()], 6)
    except RuntimeError:
        train("retried", [DualRecovery()], 6)
    page = Page("crashed")
    assert page.headline("trust") == "Yes up to step 3"
    assert page["notes"].endswith("At step 3 it raised RuntimeError: uncorrectable ECC error")
    assert Page("retried").headline("trust") == "Yes"


def test_a_restart_from_a_checkpoint_that_proved_wrong_leaves_doubt():
    rows = records(RELEASED / "disowned" / LOG)
    later = {"time": "2026-12-27T00:00:00+00:00"}
    save(LOG, [*rows, rows[0] | later | {"step": 45}, rows[-1] | later])
    assert "A checkpoint saved there holds the fault of step 44" in Page(LOG)["trust"]


def test_one_restart_finds_the_strike_log_above_it_but_not_other_runs_devices(runs):
    folder = as_real(runs / "repaired", "out/version_3")
    own = records(folder / "llmft-strikes.jsonl")
    (folder / "llmft-strikes.jsonl").unlink()
    earlier = [own[1] | {"step": 900}, own[1] | {"step": 901, "exclude": True}]
    save("out/llmft-strikes.jsonl", [*earlier, own[1] | {"host": "elsewhere", "exclude": True}, *own])
    page = Page(folder)
    assert "3 proven and 1 suspected" in page["hardware"] and "elsewhere" not in page.html
    assert "elsewhere" in Page("out")["hardware"]


def test_a_folder_of_separate_runs_is_refused_with_their_names(runs, capsys):
    assert main(["report", str(runs)]) == 2
    error = capsys.readouterr().err
    assert "holds 7 separate runs" in error and f"\n  {runs / 'stuck'}\n" in error


def test_logs_with_other_names_are_found_among_other_files(runs):
    Path("run/logs").mkdir(parents=True)
    shutil.copy(runs / "unseen" / LOG, "run/logs/mine.jsonl")
    save("run/data.jsonl", [{"text": "a", "version": 7, "event": "party"}] * 50)
    flips = [row for row in records("run/logs/mine.jsonl") if row["event"] == "flip"]
    save("run/logs/mine-rank3.jsonl", [flips[0] | {"step": 8}])
    assert "also struck in steps 4; 8" in Page("run")["trust"]


def test_logs_of_release_0_2_0():
    page = Page(RELEASED / "lightning")
    assert page.answers == ("Only the checkpoint from before step 0", "None")
    assert "sent away host node-1, device cpu (rank 0), after 4 ungraded faults" in page["drill"]
    assert "logged no loss" in page["notes"] and "checked no operators" in page["trust"]
    assert "no sizes of layers" in page["map"] and "holds no loss" in page["loss"] and "checksums" in page["coverage"]
    assert "Do not use this checkpoint: disowned/step=45.ckpt" in Page(RELEASED / "disowned")["trust"]
    assert Page(as_real(RELEASED / "lightning", "real")).headline("hardware") == "node-1, rank 0"


def test_a_log_without_losses_takes_the_trainers(runs):
    shutil.copytree(RELEASED / "transformers", "run")
    assert "holds no loss, and no" in Page("run")["loss"]
    history = [{"loss": 3.0, "step": 10}, {"eval_loss": 9.0, "step": 10}, {"loss": 2.0, "step": 20}]
    save("run/checkpoint-30/trainer_state.json", [{"log_history": history}])
    page = Page("run")
    assert "from checkpoint-30/trainer_state.json" in page["loss"] and curve_of(page).count(",") == 2
    shutil.copy(runs / "repaired/metrics.csv", "run")
    page = Page("run")
    assert "from metrics.csv" in page["loss"] and curve_of(page).count(",") == 10


def curve_of(page):
    return page.source("loss").split('class="curve" d="')[1].split('"')[0]


def test_the_page_does_not_grow_with_the_run():
    write_run(Path("run"), steps=6000, ranks=512, incidents=3000)
    page = Page("run")
    assert page.headline("hardware") == "node0, rank 1" and len(page.html) < 500_000
    assert "4 restarts" in page.html and "more, which the logs have" in page["incidents"]
