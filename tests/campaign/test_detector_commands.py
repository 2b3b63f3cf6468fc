"""Training and evaluating a detector on a real campaign."""

import json
import re
import shutil
from pathlib import Path

import pytest

from benchmarks import detection, peers
from lightning_llmft import DualRecovery, FaultDetector, FaultInjector, campaign
from lightning_llmft.campaign.evaluation import Evaluation, decisions
from lightning_llmft.campaign.folder import Folder
from lightning_llmft.campaign.passes import Pass, Run, read_runs
from lightning_llmft.cli.main import main
from lightning_llmft.detection.model import load_model, shipped_model
from tests.campaign.recipes import plan, rows
from tests.support import fit, gradient_fault

pytestmark = pytest.mark.slow

FAULTS = {"phases": [20, 110], "bits": {"sign": 1, "exponent": 8}, "counts": [10, 100]}
PLAN = plan(step_trials=500, full_trials=0, paired=False, faults=FAULTS)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign") / "out"
    campaign.run(PLAN, folder, workers=1)
    return folder


def test_the_evaluation_raises_the_alarms_of_the_live_callbacks(finished, make_runner):
    [run], runner, trials = read_runs([finished]), make_runner(PLAN), Folder(finished).trials()

    def live(*callbacks, rate):
        runner.fit(
            runner.module(), "32-true", [*callbacks, detector := FaultDetector(false_alarm_rate=rate), DualRecovery()]
        )
        return [alarm.step for alarm in detector.alarms]

    offline = [one.step for one, alarmed in decisions(run, shipped_model(), 0.1) if alarmed and one.site is None]
    assert len(offline) > 3
    assert live(rate=0.1) == offline

    table = [row for row in rows(finished) if row["site"] != "weight"]
    faulty = [alarmed for one, alarmed in decisions(run, shipped_model(), 0.005) if one.site not in (None, "weight")]
    assert faulty == [row["alarm"] for row in sorted(table, key=lambda row: row["step"])]
    for alarmed in (False, True):
        trial = trials[next(row["id"] for row in table if row["alarm"] == alarmed and 0.001 < (row["harm"] or 0) < 1)]
        assert (trial.step in live(FaultInjector([trial.fault()], seed=trial.seed), rate=0.005)) == alarmed


def test_a_trained_model_is_evaluated_and_used(finished, capsys):
    assert main(["detector", "train", str(finished), "--out", "models/mine.txt"]) == 0
    assert main(["detector", "evaluate", str(finished), "--model", "models/mine.txt"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert float(re.search(r"F1 │ ([\d.]+)%", printed)[1]) > 90
    assert "flatter" in printed
    assert f"{sum(row['site'] == 'weight' for row in rows(finished))} faults in stored weights" in printed

    first = fit([FaultInjector([gradient_fault(20)]), FaultDetector(model="models/mine.txt")], steps=21)
    assert first.alarms[-1].step == 20
    first.trainer.save_checkpoint("last.ckpt")
    fit([FaultDetector()], steps=21, ckpt_path="last.ckpt")
    assert "another detector model" in capsys.readouterr().err

    assert main(["detector", "train", str(finished), "--out", "again.txt"]) == 0
    assert load_model(Path("again.txt")).name == load_model(Path("models/mine.txt")).name != shipped_model().name


def keep_rows(count):
    def damage(out):
        (out / "trials.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(out)[:count]))

    return damage


def replace_in(name, old, new):
    return lambda out: (out / name).write_text((out / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (keep_rows(0), "no step trials"),
        (keep_rows(20), "at least 50"),
        (replace_in("campaign.json", '"feature_version": 1', '"feature_version": 0'), "features of version 0"),
        (replace_in("trials.jsonl", '"features":[', '"features":[1,'), "is damaged"),
        (lambda out: (out / "clean/steps-32-true.json").unlink(), "missing or damaged"),
        (lambda out: Path("mine.txt").touch(), "exists already"),
        (shutil.rmtree, "holds no campaign"),
    ],
)
def test_what_cannot_be_trained_on_is_named(finished, capsys, damage, message):
    damage(Path(shutil.copytree(finished, "out")))
    assert main(["detector", "train", "out", "--out", "mine.txt"]) == 2
    assert message in capsys.readouterr().err


def one(step=0, site=None, harm=0.0, finite=True, loss=1.0, norm=1.0, history=64):
    fields = {"finite": finite, "overflow": False, "loss": loss, "grad_norm": norm, "features": {"history": history}}
    return Pass(step=step, site=site, harm=harm, **fields)


def test_the_figures_follow_their_definitions():
    clean = [(one(), False)] * 98 + [(one(), True)] * 2 + [(one(history=11), True)]
    harmful = [(one(site="activation", harm=0.1), caught) for caught in (True, True, False)]
    others = [(one(site="weight", harm=5), False), (one(site="weight_grad", harm=0.05), False)]
    evaluation = Evaluation(
        [*clean, *harmful, *others, (one(site="activation", harm=float("inf"), finite=False), True)]
    )
    assert (evaluation.recall, evaluation.false_alarms) == ((3, 4), (2, 100))
    assert evaluation.f1 == pytest.approx(2 * 0.75 / 1.77)
    counts = {name: text.partition(":")[0] for name, text in evaluation.figures().items()}
    assert counts["recall, harmful and finite"] == counts["recall, harm 0.1 to 1"] == "2 of 3"
    assert (counts["recall, harm 1 or more"], counts["recall, all faults"]) == ("1 of 1", "3 of 5")


@pytest.mark.parametrize(
    ("peer", "quiet", "loud"),
    [
        ("Lightning SpikeDetection", {"loss": 2.9, "norm": 1e6}, {"loss": 3.2}),
        ("OLMo-core", {"norm": 1.3}, {"norm": 1.4}),
        ("Megatron-LM", {"norm": 10.9}, {"norm": 11.1}),
        ("ByteRobust", {"loss": 4.9}, {"norm": 5.6}),
        ("ZClip", {"norm": 1.15, "loss": 1e6}, {"norm": 1.2}),
    ],
)
def test_each_peer_alarms_at_its_own_limit(peer, quiet, loud):
    clean = [one(step, norm=1 + step % 2 / 10) for step in range(121)]
    faulty = [one(120, "activation", **fields) for fields in (loud, quiet, {"finite": False}, loud)]
    run = Run(name="", fingerprint="", clean=clean, faulty=faulty, left_out=0)
    assert [alarmed for _, alarmed in peers.decisions(run, peers.PEERS[peer])][-6:] == [0, 1, 0, 1, 1, 0]


def test_the_benchmark_still_runs(finished, capsys):
    detection.main(["--setting", "mine", str(finished), "--plot", "plot.png"])
    assert set(peers.PEERS) < set(re.findall(r"(?m)^(.+?) +[\d.]+%", capsys.readouterr().out))
    assert Path("plot.png").stat().st_size > 10_000
