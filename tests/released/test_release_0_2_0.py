"""Every format, as `write.py` had release 0.2.0 write it, opens whole. Only the public API and the CLI are used."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_llmft import (
    DamagedCheckpoint,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    FeatureExtractor,
    IOProfiler,
    LLMFTWarning,
    MatmulChecker,
    campaign,
    latest_checkpoint,
)
from lightning_llmft.cli.main import main
from tests.ranks import on_ranks
from tests.released import stored_recipe as recipe
from tests.support import bits
from tests.support import events as records

STORED = Path(__file__).with_name("0.2.0")
SAVED = "lightning/saved.ckpt"
FAULTS = [recipe.REPLAYED, recipe.ROLLED_BACK, recipe.WRONG_PRODUCT]

NEEDS_NUMPY_2 = pytest.mark.skipif(np.__version__ < "2", reason="transformers stored NumPy 2's generator")
pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


@pytest.fixture(autouse=True)
def _stored_files(_own_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    shutil.copy(recipe.__file__, ".")


def document(path):
    return json.loads(Path(path).read_text())


def narrowed(new, stored):
    """``new`` without the keys that a later release has added."""
    if isinstance(new, dict) and isinstance(stored, dict):
        return {key: narrowed(new[key], stored[key]) for key in stored if key in new}
    if isinstance(new, list) and isinstance(stored, list) and len(new) == len(stored):
        return list(map(narrowed, new, stored))
    return new


def keys_of(value):
    """The path of every key, in all elements of a list."""
    if isinstance(value, dict):
        return {(key, *path) for key, inner in value.items() for path in {(), *keys_of(inner)}}
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def assert_ends_like_a_bare_run(model, resume=None):
    assert bits(model.state_dict()) == bits(recipe.in_lightning([], recipe.LAST_STEP, resume=resume).state_dict())


def test_a_lightning_checkpoint_resumes_with_all_its_records():
    injector, checker, detector, recovery = FaultInjector(FAULTS), MatmulChecker(), FaultDetector(), DualRecovery()
    model = recipe.in_lightning([injector, checker, detector, recovery], recipe.LAST_STEP, resume=SAVED)
    # Lightning serves one batch twice after a checkpoint from the end of a fit, so the bare run resumes too.
    recipe.in_lightning([], recipe.SAVED_AT, save="bare.ckpt")
    assert_ends_like_a_bare_run(model, resume="bare.ckpt")
    state = torch.load(SAVED, weights_only=True)["callbacks"]
    for kept, stored in [
        (injector.flips, state["FaultInjector"]["flips"]),
        (checker.detections, state["MatmulChecker"]["detections"]),
        (detector.alarms, state["FaultDetector"]["alarms"]),
        (recovery.incidents, state["DualRecovery"]["incidents"]),
    ]:
        assert stored and narrowed(list(map(asdict, kept)), stored) == stored
    end = records()[-1]
    assert (end["steps"], end["alarms"], end["transient"], end["corrupt_state"]) == (recipe.LAST_STEP, 3, 2, 1)


def test_a_resumed_run_appends_the_features_that_the_release_did():
    """Each feature compares a step with the checkpoint's history."""
    stored = records(path := "lightning/features.jsonl")
    recipe.in_lightning([FeatureExtractor(path=path), FaultDetector()], recipe.LAST_STEP, resume=SAVED)
    assert records(path)[: len(stored)] == stored
    expected = stored[recipe.SAVED_AT :]
    assert expected[0]["history"] == recipe.SAVED_AT
    assert narrowed(records(path)[len(stored) :], expected) == [pytest.approx(one, abs=0.01) for one in expected]


def test_the_stored_history_finds_a_fault_in_the_first_step():
    def alarms(checkpoint):
        fault = Fault(step=recipe.SAVED_AT, site="weight_grad", parameter="head.weight", corruption=lambda x, _: x + 50)
        recipe.in_lightning(
            [FaultInjector([fault]), detector := FaultDetector()], recipe.SAVED_AT + 1, resume=checkpoint
        )
        return [(alarm.step, alarm.kind) for alarm in detector.alarms if alarm.step >= recipe.SAVED_AT]

    assert alarms(SAVED) == [(recipe.SAVED_AT, "statistics")]
    torch.save(torch.load(SAVED, weights_only=True) | {"callbacks": {}}, "without-history.ckpt")
    assert (recipe.SAVED_AT, "statistics") not in alarms("without-history.ckpt")


def test_the_checkpoint_of_a_stop_resumes():
    last_good = "lightning/llmft-last-good-step=0.ckpt"
    assert_ends_like_a_bare_run(recipe.in_lightning([recovery := DualRecovery()], recipe.LAST_STEP, resume=last_good))
    assert [(one.step, one.verdict, one.action) for one in recovery.incidents] == [(5, "persistent", "stop")]


@pytest.mark.parametrize("framework", ["accelerate", "fabric", pytest.param("transformers", marks=NEEDS_NUMPY_2)])
@on_ranks(1)  # Accelerate keeps global state
def test_state_outside_lightning_resumes(framework):
    injector, extractor, recovery = FaultInjector(FAULTS[:2]), FeatureExtractor(), DualRecovery()
    train, checkpoint = recipe.OWN_LOOPS[framework], latest_checkpoint(framework)
    assert_ends_like_a_bare_run(train([injector, extractor, recovery], recipe.LAST_STEP, resume=checkpoint))
    assert [flip.step for flip in injector.flips] == [15, 21]
    assert [(one.step, one.action, one.host) for one in recovery.incidents] == [
        (15, "replay", "node-1"),
        (21, "rollback", "node-1"),
    ]
    assert extractor.features["history"] == recipe.LAST_STEP - 1


@pytest.mark.parametrize(
    "file",
    [
        SAVED,
        "fabric/step=30.ckpt",
        *(f"{name}/checkpoint-30/model.safetensors" for name in ("accelerate", "transformers")),
    ],
)
def test_checksums_tell_a_whole_checkpoint_from_a_damaged_one(file):
    folder, name, *_ = Path(file).parts
    assert latest_checkpoint(folder) == Path(folder, name)
    weights = recipe.in_lightning([], recipe.SAVED_AT).head.weight.detach().numpy().tobytes()
    Path(file).write_bytes(Path(file).read_bytes().replace(weights, weights[::-1]))
    with pytest.warns(LLMFTWarning, match=f"{name} is damaged"):
        assert latest_checkpoint(folder) != Path(folder, name)


def test_a_checkpoint_of_a_faulty_step_stays_refused():
    with pytest.warns(LLMFTWarning, match="faulty step"):
        assert latest_checkpoint("disowned") == Path("disowned/step=30.ckpt")
    with pytest.raises(DamagedCheckpoint, match="faulty step"):
        recipe.in_lightning([FaultDetector()], 46, resume="disowned/step=45.ckpt")


def test_the_event_log_is_read(capsys):
    assert main(["io", "advise", "--step-seconds=0.001", "--checkpoint-seconds=0.001", "--events", "lightning"]) == 0
    printed, warned = capsys.readouterr()
    assert all(part in printed for part in ("1 × rollback", "1 × crash", "6 injected flips")) and not warned


def test_the_same_run_appends_the_same_events_and_strikes_and_profile():
    logs = "lightning/llmft-events.jsonl", "lightning/llmft-strikes.jsonl"
    before = list(map(records, logs))
    callbacks = [IOProfiler("profile"), FaultInjector(FAULTS), MatmulChecker(), DualRecovery(snapshot_every=10)]
    recipe.in_lightning(callbacks, recipe.SAVED_AT, folder="lightning")
    (events, strikes) = (records(log)[len(old) :] for log, old in zip(logs, before, strict=True))
    assert [records(log)[: len(old)] for log, old in zip(logs, before, strict=True)] == before

    first_run = before[0][: [one["event"] for one in before[0]].index("end") + 1]
    for stored in first_run:
        [new] = [one for one in events if (one["event"], one["step"]) == (stored["event"], stored["step"])]
        assert new.keys() >= stored.keys() and new["version"] == stored["version"]
    local = {"time": None, "host": None}
    assert narrowed([one | local for one in strikes], before[1][:3]) == [one | local for one in before[1][:3]]

    for name in ("io", "timeline"):
        assert Path(f"profile/{name}.1.json").read_bytes() == (STORED / f"profile/{name}.json").read_bytes()
        assert keys_of(document(f"profile/{name}.json")) >= keys_of(document(f"profile/{name}.1.json"))


def test_the_strike_log_is_listed(capsys):
    assert main(["strikes", "lightning"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["node-1", "cpu", "4", "5", "yes"]
    assert main(["strikes", "lightning", "--exclude"]) == 0
    assert capsys.readouterr() == ("node-1\n", "")


def test_stored_strikes_count_against_their_device(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "node-1")
    recipe.in_lightning([FaultInjector([recipe.REPLAYED]), recovery := DualRecovery()], 16, folder="lightning")
    assert "5 faults on this device" in recovery.incidents[-1].message


@pytest.mark.parametrize(("source", "report"), [("profile", "profile-report"), ("trace/version_0", "trace-report")])
def test_profiles_and_traces_give_the_stored_report(source, report):
    assert main(["io", "report", source, "--json", "new.json"]) == 0
    stored = document(f"{report}.json")
    assert narrowed(document("new.json"), stored) == stored


def test_the_detector_model_gives_the_stored_figures(capsys):
    def figures(text):
        return re.findall(r"\d+ of \d+|[\d.]+%", text)

    assert main(["detector", "evaluate", "campaign", "--model", "detector.txt"]) == 0
    printed = capsys.readouterr().out
    assert figures(printed) == figures(Path("evaluation.txt").read_text()) != []
    assert "flatter" in printed  # its card was read
    recipe.in_lightning([FaultInjector([recipe.REPLAYED]), detector := FaultDetector(model="detector.txt")], 16)
    assert detector.alarms[-1].step == recipe.REPLAYED.step


def test_a_campaign_is_reported_and_trained_on(capsys):
    assert "removed 3 of the 3 faults" in campaign.report("campaign").read_text()
    assert re.search(r"harmless\D+21\b.*harmful\D+139\b", capsys.readouterr().out, re.DOTALL)
    assert main(["detector", "train", "campaign", "--out", "new.txt"]) == 0
    assert "58 clean steps and 88 finite harmful faults" in capsys.readouterr().out


def near(value, **tolerance):
    if isinstance(value, list):
        return [near(inner, **tolerance) for inner in value]
    return pytest.approx(value, **tolerance) if isinstance(value, float) else value


def assert_same_trial(new, stored):
    """What a fault has made huge is rounded. So the order of summation moves its last digits, and all of a balance."""
    names = document("campaign/campaign.json")["feature_names"]
    # Where the squares overflowed fp32, 0.2.0 took a tensor's largest element for its norm.
    overflowed = isinstance(stored.get("grad_norm"), float) and stored["grad_norm"] > 1e19
    moved = ("imbalance", "excess", *("total_norm", "grad_norm", "grad_peak", "grad_contrast") * overflowed)
    for column, value in stored.items():
        if column == "features":
            for name, one, other in zip(names, new[column], value, strict=True):
                if not name.startswith(moved):
                    assert one == near(other, rel=1e-3, abs=0.01), (stored["id"], name)
        elif column == "grad_norm" and overflowed:
            assert value * 0.9999 <= new[column] < value * 100, stored["id"]
        else:
            assert new[column] == near(value, rel=1e-4), (stored["id"], column)


@pytest.mark.slow
@pytest.mark.parametrize("forks", ["kept", "deleted"])
def test_an_unfinished_campaign_goes_on_to_the_stored_rows(forks):
    rows = Path("unfinished-campaign/trials.jsonl")
    done = rows.read_text().splitlines()[:-1]
    if forks == "deleted":
        next(rows.parent.glob("clean/*.ckpt")).unlink()
    assert main(["campaign", "run", "plan.yaml", "--out", "unfinished-campaign", "--workers=1"]) == 0
    assert set(done) < set(rows.read_text().splitlines())
    for new, stored in zip(records(rows), records("campaign/trials.jsonl"), strict=True):
        assert_same_trial(new, stored)


def test_a_stored_trial_runs_again(capsys):
    stored = next(row for row in records("campaign/trials.jsonl") if row["outcome"] == "divergence")
    assert_same_trial(campaign.rerun("campaign", stored["id"]), stored)
    assert "no longer give the same bits" not in capsys.readouterr().err


@pytest.mark.skipif(not recipe.SAFELY, reason="it holds Trainer arguments of Lightning 2.6")
def test_the_config_of_a_fit_runs_again():
    Path("notes.txt").write_text("".join(f"Line {number} of the notes.\n" for number in range(40)))
    assert main(["fit", "--config", "fit-config.yaml", "--data.source=notes.txt"]) == 0
    start, *_, end = records("runs/gpt2/version_0/llmft-events.jsonl")
    assert (start["recovery"], end["steps"]) == (True, 2)
