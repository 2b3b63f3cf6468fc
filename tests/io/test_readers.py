"""The readers, on traces that the real tools write and on logs that PyDarshan ships."""

import gzip
import json
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import pytest

from lightning_llmft import ConfigurationError, LLMFTWarning
from lightning_llmft.io import tracing
from lightning_llmft.io.sources import load

PROGRAM = """
import mmap, multiprocessing, os, threading
def read(): open("a b, é>.bin", "rb").read()
os.access("/llmft-phase/checkpoint", 0)
with open("a b, é>.bin", "wb", buffering=0) as file:
    for _ in range(10): file.write(b'") = 7 <' * 1250)
os.access("/llmft-phase/validation", 0)
with open("a b, é>.bin", "rb", buffering=0) as file:
    file.read(1000), file.read(1000), file.seek(50_000), file.read(1000), os.pread(file.fileno(), 2000, 51_000)
    mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:]
os.access("/llmft-phase/step", 0)
for kind in (multiprocessing.get_context("fork").Process, threading.Thread):
    other = kind(target=read); other.start(); other.join()
"""
COMMAND = [sys.executable, "-S", "-c", PROGRAM]


def needs(tool):
    if tracing.locate(tool) is None:
        pytest.skip(f"{tool} is not installed")


def traced(tool):
    needs(tool)
    (folder := Path(tool).resolve()).mkdir()
    assert tracing.run_once(COMMAND, tool, folder)[1] == 0
    return folder


def read(*paths):
    (run,) = load(list(map(Path, paths))).runs
    return run


def check(run):
    files = {phase: one for (path, phase), one in run.files.items() if path.endswith("é>.bin")}
    moved = {phase: (one.bytes_read, one.bytes_written) for phase, one in files.items()}
    assert moved == {"checkpoint": (0, 100_000), "validation": (5000, 0), "data": (100_000, 0), "step": (100_000, 0)}
    assert (files["checkpoint"].sequential_share, files["checkpoint"].sizes[2]) == (1, 10)
    held_out = files["validation"]
    assert (held_out.reads, held_out.sequential_share, held_out.mapped_bytes) == (4, 2 / 3, 100_000)
    assert 0 < held_out.metadata_share < 1 and not run.gaps


@pytest.mark.parametrize("tool", ["strace", "dftracer"])
def test_a_real_trace(tool):
    check(run := read(traced(tool)))
    assert run.tool == tool and run.whole.seconds > 0


@pytest.mark.parametrize("options", ["-f", "-f -tt -yy", "-ff -r -y -s 64", "-f -t -x", "-f -i -n -C"])
def test_strace_as_people_run_it(options):
    needs("strace")
    Path("out").mkdir()
    subprocess.run(["strace", *options.split(), "-o", "out/trace", *COMMAND], check=True)
    check(run := read("out"))
    assert run.whole.seconds is None


def test_strace_on_a_terminal_and_without_following():
    needs("strace")
    with Path("followed").open("w") as file:
        subprocess.run(["strace", "-fq", *COMMAND], stderr=file, check=True)
    check(read("followed"))
    subprocess.run(["strace", "-o", "alone", *COMMAND], check=True)
    assert "with -f" in read("alone").gaps[0]


def test_dftracers_older_records():
    Path("old").mkdir()
    for path in traced("dftracer").iterdir():
        records = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        lines = (json.dumps(one | {"ph": {1: "X", 4: "M"}[one["ph"]]}) for one in records)
        Path("old", path.stem).write_text("[\n" + ",\n".join(lines) + "\n]")
    check(read("old"))


def test_what_a_trace_does_not_record_is_unknown():
    Path("bare.pfw").write_text('{"name":"read","cat":"POSIX","pid":1,"ts":5,"dur":7,"ph":"X"}\n')
    run = read("bare.pfw")
    assert (run.whole.reads, run.whole.bytes_read, run.whole.sequential_share, run.phases) == (1, None, None, None)


@pytest.mark.parametrize("tool", ["strace", "dftracer"])
def test_a_trace_that_was_cut_off(tool):
    whole = read(folder := traced(tool))
    path = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(b"read(", 0, len(data) // 2) + 6 if tool == "strace" else len(data) // 2])
    with pytest.warns(LLMFTWarning, match="cut off"):
        assert 0 < read(folder).whole.bytes_read < whole.whole.bytes_read


def test_a_long_trace_is_streamed():
    with gzip.open("long.gz", "wt") as file:
        file.writelines('7 read(3</data/a>, ""..., 4096) = 4096 <0.000010>\n' for _ in range(40_000))
    tracemalloc.start()
    run = read("long.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.whole.bytes_read == 4096 * 40_000 and peak < 500_000


def darshan_log(name):
    return next(Path(pytest.importorskip("darshan").__file__).parent.rglob(name))


@pytest.mark.parametrize("name", ["example", "dxt", "noposix", "sample-badost", "ior_hdf5_example"])
def test_darshan_matches_pydarshans_totals(name):
    path = darshan_log(f"{name}.darshan")
    import darshan

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole = read(path).whole
        report = darshan.DarshanReport(str(path), read_all=False)
        tables = {}
        for module in {"POSIX", "STDIO"} & set(report.modules):
            report.mod_read_all_records(module)
            tables[module] = report.records[module].to_df()["counters"]
    for figure in ("bytes_read", "bytes_written", "reads", "writes"):
        assert getattr(whole, figure) == sum(tables[module][f"{module}_{figure.upper()}"].sum() for module in tables)
    assert whole.bytes_written > 0 and whole.mapped_bytes is None


def test_a_darshan_log_that_dropped_files():
    data = bytearray(darshan_log("sample-goodost.darshan").read_bytes())
    data[20] |= 1 << 1  # the header's flag for an incomplete POSIX module
    Path("full.darshan").write_bytes(data)
    with pytest.warns(LLMFTWarning, match="beyond 1,024"):
        assert read("full.darshan").gaps


def test_a_darshan_log_that_was_cut_off():
    path = darshan_log("sample-badost.darshan")
    Path("cut.darshan").write_bytes(path.read_bytes()[:200_000])
    with pytest.warns(LLMFTWarning, match="cut off"):
        assert 0 < read("cut.darshan").whole.bytes_written < read(path).whole.bytes_written
    Path("stub.darshan").write_bytes(path.read_bytes()[:100])
    with pytest.raises(ConfigurationError, match=r"cannot read stub\.darshan"):
        read("stub.darshan")
