"""The benchmarks still run. What they time is not judged here."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import (
    collectives,
    costs,
    counts,
    false_alarms,
    host_bound,
    memory,
    overhead,
    scan,
    scoring,
    soak,
    step_trials,
)
from benchmarks.abft import false_alarms as product_alarms
from benchmarks.abft import other_layers, recall, speed, training, training_cost
from benchmarks.bad_device import __main__ as bad_device
from benchmarks.bad_device.ledger import count_repairs
from benchmarks.bad_device.training import Recipe, Training, protection
from benchmarks.gauges import MemoryGauge
from benchmarks.io import overhead as profiler_overhead
from lightning_llmft import Fault

pytestmark = pytest.mark.slow

TINY = ["--model", "tiny", "--batch-size", "1", "--max-length", "16"]


def test_overhead(capsys):
    overhead.main([*TINY, "--block", "2", "--blocks", "2"])
    assert re.findall(r"(?m)^(.+): median ratio \d", capsys.readouterr().out) == [*overhead.VARIANTS, "plain copy"][1:]


def test_the_host_bound_step(capsys):
    small = ["--layers", "1", "--warm-up", "2", "--block", "1", "--blocks", "2"]
    host_bound.main(small)
    host_bound.main([*small, "--setups", "lightning", "--profile"])
    printed = capsys.readouterr().out
    assert len(re.findall(r"(?s)protected: median ratio \d.*?plain copy: median.*?the same bits", printed)) == 4
    assert "8 × 256 tokens a step" in printed and "threads: 2" in printed
    assert "lightning_llmft" in printed.partition("2 protected steps")[2]


def test_false_alarms(capsys):
    false_alarms.main([*TINY, "--steps", "15"])
    assert re.search(r"15 steps, \d+ alarms, 0 severe", capsys.readouterr().out)


def test_step_trials(capsys):
    step_trials.main([str(Path(__file__).parents[1] / "recipes/campaigns/smoke.yaml"), "--trials", "10"])
    assert re.search(r"step trial: median ratio \d", capsys.readouterr().out)


def test_the_scans_bandwidth(capsys):
    scan.main(["--megabytes", "1", "--threads", "1", "--repeats", "1"])
    assert len(re.findall(r"(?m)^  .+: [\d]+%$", capsys.readouterr().out)) == 2 * len(scan.SCANS)


def test_scoring(capsys):
    scoring.main(["--steps", "3"])
    assert re.search(r"score: median \d", capsys.readouterr().out)


def test_collectives(capfd):
    collectives.main(["--ranks", "2"])
    assert re.findall(r"(?m)^\| (\w+) \| 2 \| \d", capfd.readouterr().out) == ["DDP", "FSDP2"]


def test_checksummed_products(capsys):
    training_cost.main(["--model", "tiny", "--batch-size", "1", "--max-length", "8", "--rounds", "2"])
    other_layers.main(["--resnet", "tiny", "--passes", "1", "--flips", "3"])
    speed.main(["--models", "tiny", "--resnet", "tiny", "--tokens", "16", "--seconds", "0"])
    product_alarms.main(["--models", "tiny", "--products", "10", "10", "10"])
    recall.main(["--models", "tiny", "--flips", "2"])
    training.main([*TINY, "--faults", "5"])
    lines = (r"\| tiny, decode \| \d", r"\| tiny \| bf16 \|", "fp32, fused: .* repaired", r"\| any \| 5 \|")
    lines += (r"inside the checks: \+\d", r"\| ResNet, one image \| \d", r"\| Experts, bf16, global \| \S+ \| 0 in ")
    printed = capsys.readouterr().out
    assert [line for line in lines if not re.search(line, printed)] == []


def test_a_gpus_checks_take_two_launches_a_product_and_copy_no_operand():
    pytest.importorskip("triton")
    from benchmarks.abft import launches

    model = launches.model_of("Llama 3 8B", layers=1)
    fused, eager = (launches.micro_batch(model, 4096, path) for path in ("Triton", "PyTorch"))
    assert fused.calls["launches"] == 8 * 3 * 2 and fused.peak < 10e6 and eager.peak > 2e9


def test_the_io_profilers_overhead(capsys):
    profiler_overhead.main([*TINY, "--steps", "5"])
    assert re.search(r"inside the profiler: \d", capsys.readouterr().out)


def test_costs(capsys):
    costs.main([*TINY, "--steps", "2"])
    assert re.search(r"(?s)every step \d.*closed loop \d", capsys.readouterr().out)


def test_memory(capsys):
    # Beside so small a peak, even the generators' states are over the aim.
    assert memory.main(TINY) == 1
    assert re.search(r"(?s)bare peak \d.*kept: [1-9].*OVER", capsys.readouterr().out)


def test_the_memory_gauge_sees_what_is_held_and_what_has_passed():
    gauge = MemoryGauge("cpu")
    with gauge.running():
        held = torch.empty(1000, dtype=torch.uint8)
        gauge.mark()
        torch.empty(5000, dtype=torch.uint8)
        del held
        gauge.mark()
    assert (gauge.held, gauge.peaks) == ([1000, 0], [1000, 6000])


def test_counts(capsys):
    counts.main(["--setups", "lightning", "--outputs", "small", "--layers", "2", "--steps", "1"])
    assert re.search(r"(?s)21 weights.*operators added: [1-9].*waits added: [1-9].*snapshot", capsys.readouterr().out)


def test_a_short_soak(capsys):
    soak.main(["--steps", "150", "--faults", "30"])
    printed = capsys.readouterr().out
    assert "audit_every=1: the same bits" in printed and "defaults: the same bits" in printed


def test_a_short_soak_on_a_bad_device(capsys):
    soak.main(["--bad-device", "--steps", "30", "--faults", "9"])
    assert re.search(r"(?s)9 faults, \d changed.* of \d repaired", capsys.readouterr().out)


def test_the_bad_device_table_and_its_resumption(capsys, monkeypatch):
    small = ["--scale", "0.02", "--trials", "1", "--patience", "2", "--steps", "4", "--results", "results.jsonl"]
    arguments = [*small, "--family", "llama", "--rows", *(row for row in bad_device.ROWS if row != "rare")]
    code, table = bad_device.main(arguments), capsys.readouterr().out
    assert code == ("| NO |" in table) and table.count("4 of 4 keep the bare bits") == 2
    monkeypatch.setattr(Training, "__init__", None)
    bad_device.main(arguments)
    assert re.sub(r"\d+ \|\n", "", capsys.readouterr().out) == re.sub(r"\d+ \|\n", "", table)


def test_each_fault_is_judged_on_its_own():
    mild = {"site": "operator", "operator": "product", "direction": "backward", "shape": "run"}
    faults = [Fault(step=5, **mild), Fault(step=6, site="loss"), Fault(step=8, site="weight", bits=3)]
    faults += [Fault(step=10, **mild), Fault(step=13, **mild)]
    bare = count_repairs(Recipe(family="mixtral"), faults, [], 15)
    assert bare.harmful == bare.left == {5, 8, 10, 13}
    # The rollback at step 8 runs step 5 again, and the audit sees step 10.
    audited = count_repairs(Recipe(family="mixtral"), faults, protection(0, audit_every=10, probation=0), 15)
    assert (audited.harmful, audited.left) == (bare.harmful, {13})
