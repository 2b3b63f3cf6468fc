"""llmft io trace, report and advise."""

import json
import re
import sys
from pathlib import Path

import pytest

from benchmarks.io.advice import CASES, simulate
from benchmarks.io.job import TRUE_BYTES, Samples
from lightning_llmft import DualRecovery, FaultInjector, IOProfiler
from lightning_llmft.cli.main import main
from lightning_llmft.io.advice import plan
from tests.io.test_readers import COMMAND, needs
from tests.support import fit, weight_fault

pytestmark = pytest.mark.slow


def report(*paths):
    assert main(["io", "report", *paths, "--json", "report.json", "--html", "report.html"]) == 0
    document = json.loads(Path("report.json").read_text())
    return {(figure["phase"], figure["name"]): figure for figure in document["figures"]}


@pytest.mark.parametrize(("kind", "workers"), [("small", 0), ("mapped", 2)])
def test_a_fit_under_every_tool(kind, workers, monkeypatch, capsys):
    needs("strace"), needs("dftracer")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Samples(kind, Path("data")).write()
    job = [sys.executable, "-m", "benchmarks.io.job", kind, "data", f"--workers={workers}"]
    assert main(["io", "trace", "--tools", "strace", "dftracer", "--", *job]) == 0
    read, printed = report("runs/io/version_0")["data", "bytes_read"], capsys.readouterr().out
    assert list(read["values"]) == ["profiler", "strace", "dftracer"]
    assert re.search(r"(?m)^strace +1 .* [+-]\d+%", printed) and "bound by I/O" in printed
    if kind == "small":
        assert read["verdict"] == "agrees"
        assert [value for (value,) in read["values"].values()] == pytest.approx([TRUE_BYTES] * 3, rel=0.02)
    else:
        assert re.findall(r"Note: (\w+): Reads of memory-mapped.*all\.bin", printed) == [
            "profiler",
            "dftracer",
            "strace",
        ]


def test_repeated_runs_show_what_is_robust():
    needs("strace"), needs("dftracer")
    grows = "open('<b>.log', 'ab').write(b'x' * 99_999); os.access('/llmft-phase/setup', 0); open('<b>.log').read()"
    command = [*COMMAND[:-1], f"{COMMAND[-1]}{grows}"]
    assert main(["io", "trace", "--repeat", "2", "--tools", "strace", "dftracer", "--", *command]) == 0
    figures = report("runs/io/version_0")
    keys = ("checkpoint", "bytes_written"), ("setup", "bytes_read"), ("validation", "metadata_share")
    assert [figures[key]["verdict"] for key in keys] == ["robust", "varies", "differs"]
    page = Path("report.html").read_text()
    assert "&lt;b&gt;.log" in page and "<b>" not in page and "The job has no IOProfiler" in page


def test_a_command_that_fails(capsys):
    assert main(["io", "trace", "--", sys.executable, "-c", "exit(3)"]) == 1
    assert main(["io", "report", "runs/io/version_0"]) == main(["io", "trace", "--", "no-such-program"]) == 2
    assert "ended with status 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Cannot read"),
        ("hello", "is no I/O profile"),
        ('{"format": "lightning-llmft io profile", "version": 2}', "Upgrade"),
        ('{"format": "lightning-llmft io profile", "version": 1, "phases": {}}', "it lacks 'setup'"),
    ],
)
def test_a_wrong_profile(text, message, capsys):
    Path("io.json").write_text(text)
    assert main(["io", "report", "io.json"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("case", CASES)
def test_the_advice_agrees_with_a_simulation(case):
    *intervals, expected = plan(*CASES[case])
    assert simulate(*CASES[case], *intervals, crashes_seen=1500) == pytest.approx(expected, abs=0.02)
    for factor in (0.5, 2):
        assert plan(*CASES[case], *(max(1, int(factor * one)) for one in intervals)).useful_share < expected


def test_advice_from_given_costs(capsys):
    assert main(["io", "advise", "--step-seconds=1", "--checkpoint-seconds=18", "--crash-hours=100", "--nodes=4"]) == 0
    # Young: √(2 × 18 × 360,000) = 3,600, less two thirds of the save by Daly.
    assert re.findall(r"([\d,]+) steps .* ([\d.]+)%", capsys.readouterr().out) == [("3,588", "99.0"), ("1,788", "98.0")]
    assert main(["io", "advise", "--step-seconds=1", "--crash-hours=1"]) == 2
    assert "No checkpoint was measured" in capsys.readouterr().err


def test_advice_from_a_runs_own_profile_and_events(capsys):
    fit([IOProfiler("io"), FaultInjector([weight_fault(7)]), DualRecovery(snapshot_every=5)], steps=15)
    assert main(["io", "advise", "io", "--events", "."]) == 0
    printed = capsys.readouterr().out
    assert "1 × rollback" in printed and "1 injected flip" in printed and "No checkpoint was measured" in printed
    assert re.search(r"(?m)^1 \(this job\) .* \d+ steps? ", printed)


def test_a_run_without_an_end_counts_as_a_crash(capsys):
    events = [("start", 1), ("start", 11), ("end", 21)]
    records = ({"version": 1, "event": event, "time": f"2026-01-01T{hour:02}:00:00+00:00"} for event, hour in events)
    Path("log.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["io", "advise", "--step-seconds=1", "--checkpoint-seconds=9", "--events", "log.jsonl"]) == 0
    assert re.search(r"this job\) +– +20 hours", capsys.readouterr().out)


def test_a_report_does_not_overwrite_a_trace():
    Path("trace").write_text(line := 'read(3</data/a>, ""..., 9) = 9\n')
    assert main(["io", "report", "trace", "--json", "trace"]) == 2
    assert Path("trace").read_text() == line
