"""Traces as people send them: in an archive."""

import gzip
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from lightning_llmft import ConfigurationError, LLMFTWarning
from lightning_llmft.cli.main import main
from lightning_llmft.io.sources import load
from tests.io.darshan_logs import write_process
from tests.io.test_readers import check, read, traced

STORED = Path(__file__).parents[1] / "released/0.2.0"
LINE = b'7 read(3</data/a>, ""..., 9) = 9\n'


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return Path(path)


@pytest.mark.parametrize("form", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_reads_like_its_folder(form):
    archive = Path(shutil.make_archive("sent", form, STORED, "trace"))
    packed, plain = load([archive]), load([STORED / "trace"])
    assert [run.files for run in packed.runs] == [run.files for run in plain.runs] and len(packed.runs) == 2
    assert packed.runs[0].source == archive / "trace/version_0/strace-1/strace.txt" and packed.notes == plain.notes
    assert len(load([archive, STORED / "trace"]).runs) == 2


def test_dftracers_files_in_an_archive_of_any_name():
    Path(shutil.make_archive("sent", "gztar", ".", traced("dftracer").name)).rename("all.pfw.gz")
    check(read("all.pfw.gz"))


@pytest.mark.slow
def test_an_archive_for_each_node():
    Path("sent").mkdir()
    for pid, size in ((100, 1), (101, 20)):
        log = write_process(pid, size)
        members = {f"/scratch/me/logs/2026/1/1/{log.name}": log.read_bytes(), f"._{log.name}": b"macOS"}
        tar(f"sent/{pid}.tgz", members)
    assert read(shutil.make_archive("all", "zip", "sent")).whole.bytes_read == 21


def test_archives_beside_traces_are_named_and_checkpoints_are_not():
    Path("trace").write_bytes(LINE)
    tar("more.tar", {"trace": 2 * LINE})
    with zipfile.ZipFile("last.ckpt", "w") as checkpoint:
        checkpoint.writestr("data.pkl", "")
    study = load([Path()])
    assert len(study.runs) == 1 and study.notes == [
        "These archives were not read. If they hold traces, name them too: more.tar."
    ]


@pytest.mark.parametrize(("name", "kept"), [("a.tar", 1024), ("a.tar", 1100), ("a.tar", 5000), ("a.tgz", -30)])
def test_an_archive_that_was_cut_off(name, kept):
    path = tar(name, {"rank0": LINE, "rank1": 1000 * LINE})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.warns(LLMFTWarning) as caught:
        assert read(path).whole.bytes_read >= 9
    assert f"The archive {name} is cut off" in str(caught[0].message)
    assert not any("unpacked" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x28\xb5\x2f\xfd" + bytes(99), "sent is packed by Zstandard. Unpack it"),
        (b"7z\xbc\xaf" + bytes(99), "sent is packed by 7-Zip. Unpack it"),
        (b"PK\x03\x04" + bytes(99), "The archive sent is cut off or damaged"),
        ({"notes.txt": b"hello"}, "sent is an archive that holds no I/O profile"),
        ({"run/io.json": b"{"}, "Cannot read sent/run/io.json"),
    ],
)
def test_what_cannot_be_read_is_named(data, message, capsys):
    tar("sent", data) if isinstance(data, dict) else Path("sent").write_bytes(data)
    assert main(["io", "report", "sent"]) == 2
    assert message in capsys.readouterr().err


def test_members_stay_in_the_scratch_folder_and_links_are_named():
    outside = Path("written").resolve()
    tar("a.tar", {str(outside): LINE, f"../../../..{outside}2": LINE})
    with tarfile.open("a.tar", "a") as archive:
        link = tarfile.TarInfo("latest")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
    study = load([Path("a.tar")])
    assert len(study.runs) == 2 and "not followed: latest" in study.notes[0] and not list(Path().glob("written*"))


def test_only_traces_take_room(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=4 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert read(tar("a.tgz", {"weights": bytes(9 * 2**20), "trace.gz": gzip.compress(LINE)})).whole.bytes_read == 9
    with pytest.raises(ConfigurationError, match=r"b\.tgz unpacks to over 2\.1 MB.*TMPDIR"):
        read(tar("b.tgz", {"trace": 100_000 * LINE}))


def test_advice_from_an_archive_and_a_report_that_would_overwrite_it():
    archive = shutil.make_archive("sent", "gztar", STORED, "profile")
    assert main(["io", "advise", archive, "--crash-hours=100", "--checkpoint-seconds=9"]) == 0
    assert main(["io", "report", archive, "--json", archive]) == 2
    assert tarfile.is_tarfile(archive)
