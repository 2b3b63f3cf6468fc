"""Darshan's logs: which are one run, and which modules' bytes are added up."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from benchmarks.io.darshan_totals import compare_folder
from lightning_llmft import LLMFTWarning
from lightning_llmft.cli.main import main
from lightning_llmft.io.sources import load
from tests.io.darshan_logs import record, write_log, write_process
from tests.io.test_readers import darshan_log, read

WORKER = "python -c from multiprocessing.spawn import spawn_main"


def totals(*paths, **options):
    study = load(list(map(Path, paths)), **options)
    return [run.whole.bytes_read for run in study.runs], " ".join(study.notes)


def test_the_logs_of_one_job_are_one_run(capsys):
    Path("logs").mkdir()
    for pid in (100, 101):
        log = darshan_log("pq_app_read_id71317*")
        shutil.copy(log, f"logs/me_python_id71317-{pid}_7-31-5657-{pid}_1.darshan")
    assert main(["io", "report", "logs", "--json", "out.json"]) == 0
    (run,) = json.loads(Path("out.json").read_text())["runs"]
    assert run["whole"]["bytes_read"] == run["modules"]["POSIX"]["counted_read"] == 20_000
    assert len(run["parts"]) == 2 and "Added up as one run" in capsys.readouterr().out


@pytest.mark.slow
def test_a_job_spans_folders_and_another_id_is_a_repeat():
    write_process(100, 1, "logs/2026/1/1")
    write_process(101, 20, "logs/2026/1/2", span=(50, 110), command=WORKER)
    write_process(100, 300, "logs/2026/1/2", job=8, span=(200, 300))
    assert totals("logs") == ([21, 300], "")


@pytest.mark.slow
def test_jobs_side_by_side_stay_apart_unless_the_user_joins_them():
    write_process(100, 1), write_process(101, 20, job=8)
    found, notes = totals("logs")
    assert found == [1, 20] and "different job ids" in notes
    assert totals("logs", run_per_path=True) == ([21], "")


def test_without_a_scheduler_each_process_has_an_id_of_its_own():
    for first, start in ((100, 0), (200, 100)):
        write_process(first, 1, job=first, span=(start, start + 100), command="torchrun train.py")
        write_process(first + 1, 20, job=first + 1, span=(start + 2, start + 99))
        write_process(first + 2, first, job=first + 1, span=(start + 9, start + 50), parent=first + 1)
    found, notes = totals("logs")
    assert found == [121, 221] and "No job id joins" in notes


@pytest.mark.slow
def test_workers_whose_parent_left_no_log():
    write_process(101, 1, span=(0, 10), parent=100), write_process(102, 20, span=(20, 30), parent=100)
    Path("logs/me_python_id7-100_1-1-1-100.darshan_partial").write_bytes(bytes(2000))
    with pytest.warns(LLMFTWarning, match="without a header.*id7-100"):
        found, notes = totals("logs")
    assert found == [21] and "workers" in notes


@pytest.mark.slow
def test_copies_count_once_and_a_damaged_log_spoils_no_other():
    log = write_process(100, 1)
    Path(f"{log}.gz").write_bytes(gzip.compress(log.read_bytes()))
    shutil.copytree("logs", "logs/backup")
    (damaged := write_process(101, 20)).write_bytes(damaged.read_bytes()[:100])
    Path(f"{(log := write_process(102, 300))}.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()
    with pytest.warns(LLMFTWarning, match="cannot read logs/me_python_id7-101"):
        found, notes = totals("logs")
    assert found == [301] and "as copies" in notes


def test_each_byte_counts_once_whatever_its_layers():
    layers = [("H5D", 9, 90), ("MPI-IO", 1, 100), ("POSIX", 1, 100), ("DFS", 2, 2000), ("DAOS", 2, 2000)]
    write_log("logs/a.darshan", [record(*one) for one in (*layers, ("DAOS", 3, 30_000), ("STDIO", 4, 4))])
    write_log("logs/b.darshan", [record("H5D", 9, 400_000), record("MPI-IO", 1, 500_000)])
    through_dfuse = [record(module, 5, 6_000_000) for module in ("POSIX", "DFS", "DAOS")]
    write_log("logs/c.darshan", through_dfuse, names={5: b"/dfuse/caf\xe9"})
    run = read("logs")
    assert {name: (one.bytes_read, one.counted_read) for name, one in run.modules.items()} == {
        "POSIX": (6_000_100, 6_000_100),
        "STDIO": (4, 4),
        "DFS": (6_002_000, 2000),
        "DAOS": (6_032_000, 30_000),
        "MPI-IO": (500_100, 500_000),
        "H5D": (400_090, 0),
    }
    assert run.whole.bytes_read == 6_532_104 and not run.gaps and ("/dfuse/caf\\xe9", None) in run.files
    assert [note.split()[0] for note in run.notes if "counted once" in note] == ["DFS", "DAOS", "MPI-IO", "H5D"]


def test_partial_and_unknown_modules_are_named():
    records = [record("DFS", 1, 10), record("MPI-IO", 2, 999), record("MDHIM", 3)]
    with pytest.warns(LLMFTWarning) as caught:
        run = read(write_log("a.darshan", records, partial=["DFS", "MPI-IO"]))
    assert ["DFS module ran out" in str(caught[0].message), "MDHIM" in str(caught[1].message)] == [True, True]
    assert any("MPI-IO saw 999 B read" in gap for gap in run.gaps)
    assert any("MPI-IO module is incomplete" in note for note in run.notes) and run.whole.bytes_read == 10


@pytest.mark.slow
def test_the_benchmark_on_pydarshans_logs():
    rows = compare_folder(darshan_log("pq_app_read_id71317*").parent)
    assert len(rows) == 6 and not any(row.differences for row in rows)


@pytest.mark.slow
def test_the_logs_after_a_crash_of_the_library_are_read(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, darshan.backend.cffi_backend as backend\n"
        "opens = backend.log_open\n"
        "backend.log_open = lambda path: os._exit(139) if 'id7-101' in path else opens(path)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    write_process(100, 1), write_process(101, 20), write_process(102, 300)
    with pytest.warns(LLMFTWarning, match="id7-101.*it crashed"):
        assert totals("logs")[0] == [301]
