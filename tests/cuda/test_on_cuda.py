"""The three promises on a real accelerator."""

import warnings

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.profilers import PassThroughProfiler
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, UnrecoverableFault
from lightning_llmft.finetune import CausalLM
from lightning_llmft.measure.scan import checksum
from lightning_llmft.pytorch.bits import words
from lightning_llmft.recovery.stores import HostStore
from tests.support import (
    TinyLM,
    assert_same,
    events,
    fit,
    gradient_fault,
    recover,
    same_weights,
    sequences,
    weight_fault,
)

CUDA = {"accelerator": "cuda", "deterministic": True}
PRECISIONS = ["32-true", "bf16-mixed", "bf16-true", "16-mixed"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_step_replayed_is_harmless(precision):
    run = fit([DualRecovery(audit_every=1)], precision=precision, **CUDA)
    assert_same(run, fit(precision=precision, **CUDA))
    assert run.faults == []
    assert "noise" not in {event["event"] for event in events()}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("accumulate", [1, 4])
def test_replay_and_rollback_are_exact(precision, accumulate):
    bit = 30 if precision == "32-true" else 14
    faults = [
        Fault(step=15, site="activation_grad", module="blocks.1.mlp.0", bits=bit, count=200),
        weight_fault(19, bits=6 if precision == "bf16-true" else 22),
    ]
    run = recover(faults, precision=precision, accumulate_grad_batches=accumulate, steps=21, **CUDA)
    assert run.faults == [(15, "transient", "replay"), (19, "corrupt_state", "rollback")]


@pytest.mark.parametrize("option", ["fused", "capturable"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_optimizers_whose_counters_live_on_the_device(option, precision):
    class Model(TinyLM):
        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), lr=self.lr, **{option: True})

    # Scaled gradients are mostly above 2, where that flip makes them smaller.
    faults = [gradient_fault(5, count=200), Fault(step=9, site="optimizer_state", state="exp_avg", bits=22)]
    run = recover(faults, make_model=Model, precision=precision, steps=12, **CUDA)
    assert run.faults == [(5, "transient", "replay"), (9, "corrupt_state", "rollback")]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_routine_overflows_pass_through():
    def options():
        return CUDA | {"plugins": [MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler(init_scale=2.0**24))]}

    run = fit([DualRecovery()], **options())
    assert_same(run, fit(**options()))
    assert run.count("scaler_overflows") > 0
    assert run.incidents == []


def test_snapshots_in_a_folder():
    run = recover([weight_fault(13)], DualRecovery(snapshot_every=5, snapshot_dir="snapshots"), **CUDA)
    assert run.faults == [(13, "corrupt_state", "rollback")]


def test_a_stuck_bit_names_the_device():
    with pytest.raises(UnrecoverableFault, match="cuda:0"):
        fit([FaultInjector([weight_fault(5, kind="permanent")]), DualRecovery()], **CUDA)


def long_rows():
    rows = [{"input_ids": row, "labels": row} for row in sequences(160, length=512)]
    return DataLoader(rows, batch_size=4)


def transformer_faults():
    return [
        Fault(step=16, site="activation_grad", module="*.1.mlp", bits=14, count=4),
        Fault(step=24, site="weight", module="*.0.mlp", bits=31, count=16),
    ]


@pytest.mark.parametrize("name", ["tiny", "tiny-llama"])
def test_transformers_with_deterministic_kernels(name):
    options = {"make_model": lambda: CausalLM(name), "data": long_rows, "precision": "bf16-mixed", "steps": 28}
    run = recover(transformer_faults(), **options, **CUDA)
    assert run.faults == [(16, "transient", "replay"), (24, "corrupt_state", "rollback")]


@pytest.mark.parametrize("name", ["tiny", "tiny-llama"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_transformers_with_the_default_kernels(name, precision):
    def run(callbacks):
        return fit(callbacks, lambda: CausalLM(name), long_rows, accelerator="cuda", precision=precision, steps=28)

    def distance(one, other):
        pairs = zip(one.model.parameters(), other.model.parameters(), strict=True)
        return max((mine - theirs).abs().max().item() for mine, theirs in pairs)

    faults = [gradient_fault(16, parameter="*.1.mlp.*.weight"), transformer_faults()[1]]
    clean = run([])
    assert run([DualRecovery(audit_every=1)]).faults == []
    protected = run([FaultInjector(faults), DualRecovery()])
    assert protected.faults == [(16, "transient", "replay"), (24, "corrupt_state", "rollback")]
    assert distance(protected, clean) < 0.05 * distance(run([FaultInjector(faults)]), clean)


class CountWaits(PassThroughProfiler):
    """Counts the host's waits for the device in steps 3 to 7, which hold no snapshot and no epoch's end."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits = self.steps = 0
        wait = torch.cuda.Event.synchronize

        def synchronize(event):
            self.waits += torch.cuda.get_sync_debug_mode()
            wait(event)

        monkeypatch.setattr(torch.cuda.Event, "synchronize", synchronize)

    def stop(self, action_name):
        self.steps += action_name == "run_training_batch"
        torch.cuda.set_sync_debug_mode(int(3 <= self.steps < 8))


class Busy(TinyLM):
    """Keeps the device behind the host, as a large model does, so that every wait is a real one."""

    def training_step(self, batch, batch_idx):
        torch.cuda._sleep(100_000_000)
        return self.loss(batch)


@pytest.mark.parametrize("callback", [FaultDetector, DualRecovery])
def test_one_host_sync_a_step(callback, monkeypatch):
    def waits(callbacks):
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counter = CountWaits(patch)
            fit(callbacks, Busy, accelerator="cuda", steps=9, logger=False, profiler=counter)
        return counter.waits + sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits([callback()]) - waits([]) == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [1, 2, 4, 100])
def test_checksums_see_every_bit(dtype, count):
    torch.manual_seed(0)
    tensor = torch.randn(1000, 777, device="cuda").to(dtype)
    before = checksum(tensor)
    assert checksum(tensor.clone()) == before
    for bit in range(8 * dtype.itemsize):
        struck = tensor.clone()
        words(struck).view(-1)[torch.randperm(tensor.numel())[:count]] ^= torch.ones_like(words(struck)[0, 0]) << bit
        assert checksum(struck) != before


def test_the_detector_alone_changes_nothing():
    run = fit([FaultDetector()], **CUDA)
    assert same_weights(run, fit(**CUDA))
    assert run.alarms == []


def test_snapshots_are_pinned_and_copied_beside_the_pass():
    store, weight = HostStore(None), torch.ones(1 << 22, device="cuda")
    store.require(4 * weight.nbytes)
    torch.cuda._sleep(100_000_000)
    weight += 1  # still queued, and the copy must come after it
    torch.cuda.set_sync_debug_mode("error")
    try:
        handle = store.put(weight, overlap=True)
        store.finish_copies()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    weight += 1
    assert handle.is_pinned() and store.get(handle).eq(2).all()


def test_a_rollback_to_a_snapshot_that_was_copied_beside_the_pass():
    run = recover([weight_fault(8)], DualRecovery(snapshot_every=3), make_model=Busy, steps=10, **CUDA)
    assert "restored step 6" in run.callback(DualRecovery).incidents[-1].message
