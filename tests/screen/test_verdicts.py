"""Which devices are tested, and what follows from their reports."""

import os
import sys

import pytest
import torch

from lightning_llmft.screen import expected, worker
from lightning_llmft.screen.node import Request, choose_devices
from lightning_llmft.screen.outcome import LEAST_EXECUTIONS, Device, Outcome, caught_one_in
from lightning_llmft.screen.output import as_text
from lightning_llmft.screen.peers import Peers

H100, SWITCH, DISPLAY = ("0x10de", "0x030200"), ("0x10de", "0x068000"), ("0x1a03", "0x030000")


@pytest.fixture
def bus(tmp_path, monkeypatch):
    monkeypatch.setattr(expected, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(expected, "_DEVICE_FILES", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        monkeypatch.delenv(name, raising=False)

    def plug(*cards):
        for number, (vendor, kind) in enumerate(cards):
            (folder := tmp_path / f"0000:{number:02}:00.0").mkdir()
            (folder / "vendor").write_text(vendor + "\n")
            (folder / "class").write_text(kind + "\n")

    return plug


@pytest.mark.parametrize(
    ("cards", "variables", "visible", "options", "names", "problem"),
    [
        ([DISPLAY], {}, 0, {}, ["cpu"], None),
        ([H100, H100, SWITCH, DISPLAY], {}, 2, {}, ["cuda:0", "cuda:1"], None),
        ([H100, H100], {}, 1, {}, ["cuda:0"], "1 GPU visible, but the PCI bus implies 2"),
        ([H100], {}, 0, {}, [], "the PCI bus implies 1 (no driver)"),
        ([("0x1002", "0x120000")], {}, 0, {}, [], "the PCI bus implies 1"),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, 0, {}, [], "CUDA_VISIBLE_DEVICES=''"),
        ([], {"CUDA_VISIBLE_DEVICES": "0,1"}, 1, {}, ["cuda:0"], "implies 2"),
        ([H100, H100], {"SLURM_JOB_GPUS": "1"}, 1, {}, ["cuda:0"], None),
        ([], {"SLURM_GPUS_ON_NODE": "2"}, 1, {}, ["cuda:0"], "SLURM_GPUS_ON_NODE implies 2"),
        ([H100, H100], {}, 1, {"expect": 1}, ["cuda:0"], None),
        ([], {}, 0, {"expect": 1}, [], "--expect implies 1"),
        ([H100], {}, 0, {"devices": ["cpu"]}, ["cpu"], None),
        ([H100], {}, 1, {"devices": ["cuda:0", "cuda:1"]}, ["cuda:0"], "cuda:1 is not visible"),
    ],
)
def test_a_missing_gpu_is_a_problem(bus, monkeypatch, cards, variables, visible, options, names, problem):
    bus(*cards)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    gpus = [{"uuid": f"GPU-{number}", "model": "H100"} for number in range(visible)]
    devices, problems = choose_devices(Request(**options), {"gpus": gpus, "failure": None if gpus else "no driver"})
    assert [one.name for one in devices] == names
    assert problem in problems[0] if problem else not problems


def passed(name):
    device = Device(name)
    device.hear({"kind": "formats", "names": ["fp32"], "lacking": []})
    device.hear({"kind": "round", "format": "fp32", "executions": {"product": LEAST_EXECUTIONS}, "identities": 0})
    device.hear({"kind": "done"})
    return device


def compared(*digests, proofs=()):
    devices = [passed(f"cuda:{number}") for number in range(len(digests))]
    peers = Peers(devices)
    for device, own in zip(devices, digests, strict=True):
        for digest in own:
            peers.hear(device, {"digest": digest, "piece": "experts", "format": "fp32"})
    for device, (check, text) in zip(devices, proofs, strict=False):
        device.hear({"kind": "proof", "check": check, "text": text})
    peers.judge()
    return [one.verdict for one in devices]


def test_only_a_majority_proves_a_device_wrong():
    assert compared([1, 2], [1, 2], [1]) == ["good"] * 3
    assert compared([1, 2], [1, 9], [1, 2]) == ["good", "bad", "good"]
    assert compared([1, 2], [1, 9]) == ["unknown"] * 2
    assert compared([1, 2], [1, 9], [1]) == ["unknown", "unknown", "good"]
    assert compared([2], [2], [9], [9]) == ["unknown"] * 4


def test_a_device_that_is_proven_bad_casts_no_doubt_on_another():
    assert compared([9], [1], proofs=[("repeat", "mm")]) == ["bad", "good"]


def test_an_identity_that_fails_alike_everywhere_blames_no_device():
    assert compared([1], [1], proofs=[("identity", "4 elements")] * 2) == ["unknown"] * 2
    assert compared([1], [1], proofs=[("identity", "4 elements"), ("identity", "5 elements")]) == ["bad"] * 2
    assert compared([1], [1], proofs=[("repeat", "4 elements")] * 2) == ["bad"] * 2


def test_the_node_is_as_its_worst_device():
    good, hung, bad = passed("cuda:0"), Device("cuda:1", trouble="it hangs"), Device("cuda:2", proof="mm\n×\x1b[2J")
    assert Outcome(0, devices=[good]).verdict == "good"
    assert Outcome(0).verdict == Outcome(0, devices=[good], problems=["one is missing"]).verdict == "unknown"
    assert Outcome(0, devices=[good, hung]).summary == "unknown: cuda:1: it hangs"
    text = as_text(Outcome(0, devices=[good, hung, bad], problems=["one is missing"]))
    assert text.splitlines()[0] == r"bad: cuda:2: mm \xd7\x1b[2J"
    assert all(part in text for part in ("cuda:0: good", "it hangs", "one is missing")) and "\x1b" not in text


def test_the_stated_rate_is_caught_with_95_percent():
    assert caught_one_in(LEAST_EXECUTIONS) >= 1000
    rate = caught_one_in(8000)
    assert (1 - 1 / rate) ** 8000 <= 0.05 < (1 - 1 / (rate + 1)) ** 8000


@pytest.mark.parametrize(
    ("answer", "used", "is_busy"),
    [("4, 0", 0, False), ("0, 97", 0, False), ("900, 80", 0, True), ("70000, 0", 0, True), ("[N/A], [N/A]", 9, True)],
)
def test_a_gpu_that_others_use_is_busy(tmp_path, monkeypatch, answer, used, is_busy):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!{sys.executable} -S\nprint({answer!r})\n")
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(worker, "name_of", lambda device: "GPU-0")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((80 - used) * 2**30, 80 * 2**30))
    assert bool(worker._use_by_others(torch.device("cuda:0"))) == is_busy
