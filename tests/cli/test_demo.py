import re

import pytest

from lightning_llmft import FaultDetector
from lightning_llmft.cli import demo
from lightning_llmft.cli.main import main
from tests.support import events

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", ["tiny", "tiny-llama"])
def test_the_demo_shows_damage_and_exact_repair(model, tmp_path, capsys):
    assert main(["demo", "--model", model, "--out", "my [red]runs"]) == 0
    printed = capsys.readouterr().out
    clean, faulty, protected = map(float, re.findall(r"│ (\d\.\d{6}) +│ yes", printed))
    assert protected == clean < faulty - 0.1
    assert "tensors differ" in printed
    assert "my [red]runs/version_0/losses.png" in printed

    folder = tmp_path / "my [red]runs" / "version_0"
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert printed.splitlines()[-1].endswith(": my [red]runs/version_0/llmft-report.html")
    assert "2 faults found in a drill, and all repaired" in (folder / "llmft-report.html").read_text("utf-8")
    assert [path.name for path in tmp_path.iterdir()] == ["my [red]runs"]
    log = events(folder / "protected" / "llmft-events.jsonl")
    repairs = [(row["step"], row["action"]) for row in log if row.get("action") in ("replay", "rollback")]
    assert repairs == [(14, "replay"), (20, "rollback")]
    assert "non_finite" not in {row.get("kind") for row in log}


def test_the_demo_fails_if_the_faults_are_not_repaired(monkeypatch, capsys):
    class DetectionAlone(FaultDetector):
        incidents = ()

    monkeypatch.setattr(demo, "FaultDetector", lambda: demo.Callback())
    monkeypatch.setattr(demo, "DualRecovery", lambda **_: DetectionAlone())
    assert main(["demo", "--model", "tiny"]) == 1
    assert "differs from the clean one" in capsys.readouterr().err


def test_an_unknown_model_leaves_no_folder(tmp_path, capsys):
    assert main(["demo", "--model", "./nowhere"]) == 2
    assert "Cannot load the model" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
