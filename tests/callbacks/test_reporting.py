"""What a user sees of a protected run."""

import csv
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_llmft import DualRecovery, FaultDetector, FaultInjector, LLMFTWarning
from tests.support import assert_same, events, fit, gradient_fault, weight_fault


def faulty(*callbacks, **options):
    return fit([FaultInjector([gradient_fault(4), weight_fault(7)]), *callbacks], steps=10, **options)


def test_the_terminal_shows_the_set_up_each_incident_and_a_summary(capsys):
    run = faulty(DualRecovery())
    start, replay, rollback, *summary = capsys.readouterr().err.splitlines()
    assert "17 gradients" in start
    assert "Replay and rollback are on" in start
    assert "kB of host memory" in start
    assert [replay, rollback] == [f"llmft: {item.message}" for item in run.callback(DualRecovery).incidents]
    assert all(words in replay for words in ("step 4", "blocks.0.mlp.0.weight", "transient", "Repaired in"))
    assert any("corrupt_state → rollback" in line and "step 7" in line for line in summary)


def test_a_quiet_detector_still_writes_its_log(capsys):
    faulty(FaultDetector(verbose=False, event_log="elsewhere/log.jsonl"), DualRecovery())
    assert capsys.readouterr().err == ""
    log = events("elsewhere/log.jsonl")
    story = ["flip", "alarm", "incident"]
    assert [row["event"] for row in log] == ["start", "self_test", "coverage", *story, *story, "evidence_file", "end"]
    assert [row["step"] for row in log[2:-1]] == [1, 4, 4, 4, 7, 7, 7, 7]
    assert all(row["version"] == 1 and row["time"] for row in log)
    assert (log[-1]["steps"], log[-1]["transient"], log[-1]["corrupt_state"]) == (10, 1, 1)


def test_metrics_are_on_disk_as_soon_as_an_incident_is_known():
    seen = []

    def read_metrics(incident):
        with Path("logs/metrics.csv").open(newline="") as file:
            row = list(csv.DictReader(file))[-1]
        seen.append((incident.step, int(row["step"]), float(row["llmft/incidents"])))

    faulty(DualRecovery(on_incident=read_metrics), logger=CSVLogger("logs", "", ""), log_every_n_steps=50)
    assert seen == [(4, 4, 1), (7, 7, 2)]
    assert Path("logs/llmft-events.jsonl").exists()


def test_a_failing_alert_does_not_undo_a_repair():
    with pytest.warns(LLMFTWarning, match="ZeroDivisionError"):
        run = faulty(DualRecovery(on_incident=lambda incident: 1 / 0))
    assert_same(run, fit(steps=10))


def test_a_log_that_cannot_be_written_does_not_stop_the_run():
    Path("file").touch()
    with pytest.warns(LLMFTWarning, match="Cannot write"):
        run = faulty(FaultDetector(event_log="file/log.jsonl"), DualRecovery())
    assert_same(run, fit(steps=10))
