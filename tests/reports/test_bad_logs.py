"""Logs as they arrive: copied, packed, cut off, edited, or not ours at all."""

import gzip
import shutil
import zipfile
from pathlib import Path

import pytest

from lightning_llmft.cli.main import main
from tests.reports.runs import LOG, Page, as_real, records, save

ODD_VALUES = [None, True, -1, 10**400, 1e308, float("nan"), "", "\ud800\x1b<b>", [], [[None, {}], "x"], {"host": 1}]


def refusal(capsys, *arguments):
    assert main(["report", *arguments]) == 2
    assert not list(Path().rglob("*.html"))
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.rstrip().encode(),
        lambda text: (text + text).encode(),
    ],
    ids=["windows", "utf-16", "gzip", "no last line end", "twice"],
)
def test_another_form_gives_the_same_page(runs, saved):
    original = Page(shutil.copy(runs / "repaired" / LOG, LOG))
    Path(LOG).write_bytes(saved(Path(LOG).read_text()))
    assert Page(LOG).html.split("<footer>")[0] == original.html.split("<footer>")[0]


def test_packed_copies_beside_the_logs_count_once(runs):
    folder = as_real(runs / "repaired", "run")
    for log in list(folder.iterdir()):
        Path(f"{log}.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert "1 proven and 1 suspected faults" in Page(folder)["hardware"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b'{"version": 1, "event": "sta', "cut off within its first line"),
        (b'{"text": "a data set"}\n' * 100, "is no event log"),
        (b"step,loss\n1,2.5\n", "is no event log"),
        (bytes(range(256)) * 100, "is no event log"),
        (b"[" * 2_000_000, "is no event log"),
        (b"\x28\xb5\x2f\xfd....", "is an archive"),
        (b'{"version": 2, "event": "start"}\n', "has version 2. Upgrade"),
    ],
    ids=["empty", "cut", "data", "table", "binary", "one long line", "zstd", "newer"],
)
@pytest.mark.parametrize("run", [LOG, "."])
def test_a_file_that_is_no_log_gets_a_message(content, words, run, capsys):
    Path(LOG).write_bytes(content)
    assert words in refusal(capsys, run)


def test_other_wrong_paths_get_a_message(runs, capsys):
    assert "There is no file or folder" in refusal(capsys, "nowhere")
    assert "holds no event log" in refusal(capsys, ".")
    assert "is a strike log" in refusal(capsys, str(runs / "repaired/llmft-strikes.jsonl"))
    save("flips.jsonl", [row for row in records(runs / "repaired" / LOG) if row["event"] == "flip"])
    assert "holds only injected faults" in refusal(capsys, "flips.jsonl")
    with zipfile.ZipFile("run.zip", "w") as archive:
        archive.write(runs / "repaired" / LOG, LOG)
    assert "is an archive" in refusal(capsys, "run.zip")
    assert "end in .html" in refusal(capsys, str(runs / "clean"), "--out", "flips.jsonl")
    assert "Cannot write" in refusal(capsys, str(runs / "clean"), "--out", "run.zip/page.html")


def test_damage_lowers_the_trust_and_much_of_it_is_refused(runs, capsys):
    first, *rest = (runs / "repaired" / LOG).read_text().splitlines(keepends=True)
    for garbage, words in [("\0\0\n" * 50, "too damaged for a report"), ("\0" * 2_000_000, "damaged after record 1")]:
        Path(LOG).write_text("".join([first, garbage, *rest]))
        assert words in refusal(capsys, LOG)
    Path(LOG).write_text("".join([first, "\0\0\n", *rest]))
    page = Page(LOG)
    assert page.headline("trust") == "Yes, with reservations" and f"1 line of {LOG} could not be read" in page["trust"]
    Path(LOG).write_text("".join(rest))
    assert "The beginning of the log is missing" in Page(LOG)["trust"]


def test_half_a_line_before_a_restart_is_no_damage(runs):
    Path(LOG).write_text((runs / "unseen" / LOG).read_text()[:-40] + "\n" + (runs / "clean" / LOG).read_text())
    assert "could not be read" not in Page(LOG)["trust"]


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: ascii(value)[:12])
def test_no_field_of_another_type_gives_a_traceback(runs, value):
    folder = as_real(runs / "bad device", "run")
    logs = {log: records(log) for log in folder.iterdir()}
    logs[folder / LOG] += records(runs / "stuck" / LOG)
    keys = sorted({key for rows in logs.values() for row in rows for key in row} - {"version", "event", "step"})
    for odd in (keys[::3], keys[1::3], keys[2::3], ["step"]):
        for log, rows in logs.items():
            # Beside the whole records, so that it is still a log.
            changed = [row | {key: value for key in odd if key in row} for row in rows]
            save(log, [*rows[:2], *changed[2::2], *rows[2:], *changed[:2], *changed[3::2]])
        assert "\x1b" not in Page(folder).html


@pytest.mark.parametrize("losses", [[1e-320, 0.0], [-1e29, 1e29], [5.0], ["inf", "nan"], [1e308, 2, "x", [], 10**400]])
def test_any_losses_can_be_drawn(runs, losses):
    sizes = [[0, 2**47, [2**47]], [3, 1, [1]], [0, 0, [1] * 50], [0, 0, ["x"]], 7]
    odd = {"losses": losses, "sizes": sizes}
    save(LOG, [row | odd if row["event"] == "progress" else row for row in records(runs / "clean" / LOG)])
    page = Page(LOG)
    assert '<svg class="plot"' in page.html and "nan" not in page.source("loss")
