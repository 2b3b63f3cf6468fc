"""The processes of one run are added up, and repeats are not."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_llmft.cli.main import main
from lightning_llmft.io import tracing
from lightning_llmft.io.jobs import Part, into_runs
from lightning_llmft.io.sources import load
from tests.io.test_readers import needs

# A parent and its child read 1,000 bytes each. With an argument, it waits there until a second one has come.
PROGRAM = """
import os, sys, time
if sys.argv[1:]: open("meeting", sys.argv[1]).close(); time.sleep(0.5)
child = os.fork()
open("data.bin", "rb").read()
os.wait() if child else None
"""
COMMAND = [sys.executable, "-S", "-c", PROGRAM]
PROFILE = Path(__file__).parents[1] / "released/0.2.0/profile/io.json"


@pytest.fixture(autouse=True)
def data():
    Path("data.bin").write_bytes(bytes(1000))


def totals(*paths, **options):
    study = load(list(map(Path, paths)), **options)
    sums = [sum(one.bytes_read for (path, _), one in run.files.items() if "data.bin" in path) for run in study.runs]
    return sums, " ".join(study.notes)


@pytest.mark.parametrize(
    ("launches", "sizes", "note"),
    [
        ("0-9:train 1-8:train 2-12:train", [3], ""),
        ("0-9:train 0-9:train 9-18:train 9-18:train", [2, 2], "same command"),
        ("0-10:train 1-12:worker 11-21:train", [2, 1], "same command"),
        ("0-1:fetch 2-9:train", [2], "stages"),
        ("0-1:fetch 2-9:train 10-11:fetch 12-19:train", [2, 2], "same command"),
        ("0-1:date 2-9:train 10-11:date", [3], "stages"),
        ("0-9:a--local-rank=0 0-8:a--local-rank=1 10-18:a--local-rank=0 10-19:a--local-rank=1", [2, 2], "same command"),
    ],
)
def test_within_one_allocation(launches, sizes, note):
    entries, notes = [one.split(":") for one in launches.split()], []
    parts = [Part([Path(span)], 7, tuple(map(int, span.split("-"))), command, True) for span, command in entries]
    assert list(map(len, into_runs(parts, notes))) == sizes
    assert len(notes) == bool(note) and note in "".join(notes)


def start_strace(options, out, *arguments):
    needs("strace")
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    return subprocess.Popen(["strace", *options.split(), "-o", out, *COMMAND, *arguments])


def start_dftracer(folder, *arguments):
    needs("dftracer")
    Path(folder).mkdir(parents=True, exist_ok=True)
    settings = tracing._launch("dftracer", Path(folder).resolve())[1]
    return subprocess.Popen([*COMMAND, *arguments], env=settings)


def meet(*programs):
    assert [program.wait() for program in programs] == [0] * len(programs)


@pytest.mark.parametrize("options", ["-f -ttt", "-ff -tt"])
def test_strace_around_each_rank(options):
    for repeat in "ab":
        Path("meeting").unlink(missing_ok=True)
        subprocess.run(["mkfifo", "meeting"], check=True)
        meet(start_strace(options, f"out/{repeat}0", "r"), start_strace(options, f"out/{repeat}1", "w"))
    found, notes = totals("out")
    assert found == [4000, 4000] and "Going by their times" in notes


def test_strace_without_time_stamps():
    for name in ("ranks/rank0.txt", "ranks/rank1.txt", "plain/0.txt", "plain/1.txt"):
        meet(start_strace("-f", name))
    assert totals("ranks") == ([4000], "")
    found, notes = totals("plain")
    assert found == [2000, 2000] and "Without time stamps" in notes
    assert main(["io", "report", "plain", "ranks", "--run-per-path", "--json", "out.json"]) == 0
    assert [len(run["parts"]) for run in json.loads(Path("out.json").read_text())["runs"]] == [2, 2]


def test_strace_with_a_file_for_each_process_twice_and_compressed():
    meet(start_strace("-ff", "out/trace")), meet(start_strace("-ff", "out/trace"))
    for path in list(Path("out").iterdir()):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert totals("out")[0] == [2000, 2000]


def test_strace_in_a_container_has_low_process_numbers():
    Path("trace.7").write_text('openat(AT_FDCWD, "/data.bin", O_RDONLY) = 3\nclone(flags=SIGCHLD) = 8\n')
    Path("trace.8").write_text('read(3, ""..., 9) = 9\n')
    assert totals(".") == ([9], "")


def test_two_hosts_with_one_process_number():
    Path("rank0").write_text('7 openat(AT_FDCWD, "/data.bin", O_RDONLY) = 3\n7 read(3, ""..., 9) = 9\n')
    Path("rank1").write_text('7 read(3, ""..., 50) = 50\n')
    assert totals(".")[0] == [9]


def test_dftracer_twice_into_one_folder():
    meet(start_dftracer("out")), meet(start_dftracer("out"))
    found, notes = totals("out")
    assert found == [2000, 2000] and "same command" in notes
    assert totals("out", run_per_path=True)[0] == [4000]


def test_dftracer_with_a_folder_for_each_node():
    subprocess.run(["mkfifo", "meeting"], check=True)
    meet(start_dftracer("out/node0", "r"), start_dftracer("out/node1", "w"))
    meet(start_dftracer("out/later"))
    found, notes = totals("out")
    assert found == [2000, 4000] and "Going by their times" in notes


def test_a_killed_process_leaves_dftracer_an_empty_file():
    meet(start_dftracer("out"))
    Path("out/killed.pfw.gz").touch()
    (run,) = load([Path("out")]).runs
    assert "killed.pfw.gz" in run.gaps[0]


def write_profile(path, ranks, minute, size=2):
    profile = json.loads(PROFILE.read_text())
    profile |= {"ranks": [profile["ranks"][0] | {"rank": rank} for rank in ranks], "world_size": size}
    profile |= {"complete": len(ranks) == size, "started": f"2026-01-01T00:{minute:02}:00+00:00"}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(profile))


def profiles(path):
    return [[str(part.relative_to(path)) for part in run.parts] for run in load([Path(path)]).runs]


def test_profiles_in_a_folder_for_each_node():
    for name, rank, minute in (("a/io.1", 0, 0), ("a/io", 0, 10), ("b/io-rank1.1", 1, 1), ("b/io-rank1", 1, 9)):
        write_profile(f"out/{name}.json", [rank], minute)
    assert profiles("out") == [["a/io.1.json", "b/io-rank1.1.json"], ["a/io.json", "b/io-rank1.json"]]
    assert [len(run.profile["ranks"]) for run in load([Path("out")]).runs] == [2, 2]


def test_a_rank_of_an_earlier_and_larger_run():
    write_profile("out/io.json", [0], 5), write_profile("out/io-rank1.json", [1], 5)
    write_profile("out/io-rank3.json", [3], 0, size=4)
    assert profiles("out") == [["io-rank3.json"], ["io.json", "io-rank1.json"]]
    write_profile("out/io.json", [0, 1], 5)
    shutil.copy("out/io.json", "out/io.1.json")
    assert profiles("out") == [["io-rank3.json"], ["io.1.json"], ["io.json"]]
