"""The three promises under DDP, FSDP2, tensor parallelism and FSDP1."""

import itertools
import socket

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.profiler import profile
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, UnrecoverableFault, latest_checkpoint
from tests.distributed.strategies import CpuFSDP, blamed, expect, under
from tests.ranks import on_ranks, rank, world
from tests.support import (
    WIDTH,
    TinyLM,
    assert_same,
    events,
    fit,
    from_all_ranks,
    gradient_fault,
    recover,
    sequences,
    weight_fault,
)

LAYOUTS = [("ddp", 2), ("ddp", 3), ("fsdp2", 2), ("fsdp2", 3), ("tp", 2), ("fsdp1", 2), ("2d", 4), ("hsdp", 4)]


def held_out():
    return DataLoader(sequences(24, seed=1), batch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "ranks"), LAYOUTS)
@on_ranks()
def test_replaying_every_step_changes_nothing(layout, ranks):
    options = under(layout, steps=8, accumulate_grad_batches=3, validation=held_out())
    run = fit([DualRecovery(audit_every=1, snapshot_every=3)], **options)
    assert_same(run, fit(**options))
    expect(blamed(run), [])
    assert rank() or run.count("replays") >= 7


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "ranks"), LAYOUTS)
@on_ranks()
def test_faults_on_one_rank_are_repaired_and_it_is_named(layout, ranks):
    last = ranks - 1
    faults = [
        Fault(step=3, site="activation", module="blocks.0.norm", bits=30, count=8, rank=last),
        gradient_fault(6, rank=0),
        weight_fault(
            10, parameter="blocks.1.mlp.*.weight", rank=last
        ),  # the first step of an epoch, after a validation
        Fault(step=13, site="optimizer_state", parameter="blocks.1.mlp.*.weight", state="exp_avg", rank=1),
        Fault(step=15, site="update", parameter="blocks.1.mlp.*.weight", bits=30, rank=1),
    ]
    run = recover(faults, DualRecovery(snapshot_every=8), logs=False, **under(layout, validation=held_out()))
    verdicts = ["transient", "transient", "corrupt_state", "corrupt_state", "corrupt_state"]
    expect(blamed(run), [(fault.step, verdict, fault.rank) for fault, verdict in zip(faults, verdicts, strict=True)])
    incident = next(one for one in run.callback(DualRecovery).incidents if one.step == 3)
    expect((incident.host, incident.device), (socket.gethostname(), f"cpu:{last}"))
    expect({flip.rank for flip in run.flips}, {0, 1, last})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        *itertools.product(("ddp", "fsdp2", "tp", "fsdp1"), ("bf16-mixed", "bf16-true")),
        ("fsdp1", "32-true"),
        ("ddp", "16-mixed"),
        ("fsdp1", "16-mixed"),
    ],
)
@on_ranks(2)
def test_other_precisions(layout, precision):
    faults = [
        Fault(step=3, site="weight_grad", corruption=lambda values, _: values + 1e12, rank=1),
        weight_fault(5, bits="sign", rank=1),
    ]
    run = recover(faults, **under(layout, precision=precision, steps=7))
    expect(blamed(run), [(3, "transient", 1), (5, "corrupt_state", 1)])
    stuck = FaultInjector([weight_fault(2, bits="sign", kind="permanent", rank=1)])
    with pytest.raises(UnrecoverableFault, match="rank 1") as stop:
        fit([stuck, DualRecovery()], **under(layout, precision=precision))
    expect(latest_checkpoint(".").name, stop.value.checkpoint.name)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(3)
def test_nan_on_one_rank_of_three_in_each_micro_batch(layout):
    faults = [
        Fault(step=2 + position, micro_batch=position, site="activation", module="norm", corruption=_nan, rank=position)
        for position in range(3)
    ]
    run = recover(faults, **under(layout, steps=6, batches=18, accumulate_grad_batches=3))
    expect(blamed(run), [(2, "transient", 0), (3, "transient", 1), (4, "transient", 2)])
    expect([(alarm.kind, alarm.rank) for alarm in run.alarms], [("non_finite", one) for one in range(3)])


def _nan(values, _):
    return values * torch.nan


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(3)
def test_an_audit_finds_the_rank_of_the_smallest_fault(layout):
    # The first is of round-off size, so it is repaired without blame.
    faults = [gradient_fault(2, bits=10, rank=1), gradient_fault(3, bits=20, count=10, rank=2)]
    expect(blamed(recover(faults, DualRecovery(audit_every=1), **under(layout, steps=5))), [(3, "transient", 2)])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
@on_ranks(2)
def test_features_come_from_a_ranks_own_gradients(layout):
    run = fit([FaultInjector([gradient_fault(4, rank=1)]), FaultDetector()], **under(layout, steps=5))
    extractor = next(one for one in run.trainer.callbacks if hasattr(one, "features"))
    healthy, struck = from_all_ranks(extractor.features["grad_max.over_record"])
    assert healthy < 1 and struck > 30, (healthy, struck)


@pytest.mark.slow
@on_ranks(3)
def test_an_infinity_in_one_shard_alarms_every_rank():
    def infinity(values, _):
        return values + torch.inf

    fault = Fault(step=4, site="communication", stage="after_reduce", corruption=infinity, rank=2)
    watched = fit([FaultInjector([fault]), FaultDetector()], **under("fsdp2", steps=5))
    expect([(alarm.step, alarm.kind, alarm.rank) for alarm in watched.alarms[:1]], [(4, "non_finite", 2)])
    expect(blamed(recover([fault], **under("fsdp2", steps=6))), [(4, "transient", None)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "stage", "culprit"),
    [
        ("ddp", "before_reduce", None),
        ("ddp", "after_reduce", 1),
        ("fsdp2", "before_reduce", None),
        ("fsdp1", "before_reduce", None),
        ("fsdp1", "after_reduce", None),
    ],
)
@on_ranks(2)
def test_a_fault_in_communication(layout, stage, culprit):
    fault = Fault(step=4, site="communication", stage=stage, parameter="*.1.mlp.*.weight", bits=30, rank=1)
    run = recover([fault], **under(layout, steps=6, accumulate_grad_batches=2))
    expect(blamed(run), [(4, "transient", culprit)])
    assert "reduced gradient of blocks.1.mlp." in run.alarms[0].reason


class Normed(TinyLM):
    """DDP sends rank 0's running statistics to the others before a forward pass."""

    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(WIDTH)
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens):
        return self.head(self.statistics(self.blocks(self.embed(tokens)).transpose(1, 2)).transpose(1, 2))


@pytest.mark.slow
@on_ranks(3)
def test_buffers_and_unused_parameters():
    options = under("ddp", Normed, steps=9, accumulate_grad_batches=2)
    options["strategy"] = lambda: DDPStrategy(find_unused_parameters=True)
    run = recover([gradient_fault(3, rank=1), weight_fault(7, rank=2)], **options)
    expect(blamed(run), [(3, "transient", 1), (7, "corrupt_state", 2)])


@pytest.mark.slow
@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "static_graph"])
@on_ranks(3)
def test_options_of_ddp(option):
    options = under("ddp", steps=8, strategy=lambda: DDPStrategy(**{option: True}))
    expect(len(blamed(recover([gradient_fault(4, rank=1), weight_fault(6, rank=2)], **options))), 2)


@pytest.mark.slow
@on_ranks(2)
def test_fsdp1_with_flat_parameters():
    class Flat(TinyLM):
        def optimizer(self):
            return torch.optim.AdamW(self.trainer.model.parameters(), lr=self.lr)

    options = under("fsdp1", Flat, steps=12, strategy=lambda: CpuFSDP(use_orig_params=False), validation=held_out())
    faults = [Fault(step=3, site="activation", module="*.0.norm", bits=30, count=8, rank=1)]
    run = recover([*faults, Fault(step=11, site="weight", bits=22, rank=1)], **options)
    expect(blamed(run), [(3, "transient", 1), (11, "corrupt_state", 1)])


@pytest.mark.slow
@on_ranks(3)
def test_a_fault_in_ddps_first_step_is_repaired_to_round_off():
    options = under("ddp", steps=4)
    fault = Fault(step=0, site="activation", module="norm", corruption=_nan, rank=1)
    run, clean = fit([FaultInjector([fault]), DualRecovery()], **options), fit(**options)
    expect(blamed(run), [(0, "transient", 1)])
    torch.testing.assert_close(run.model.state_dict(), clean.model.state_dict(), rtol=0, atol=1e-5)


class Traffic(Callback):
    """Counts the collectives of steps 4 to 9. Its hooks also open a gap between steps."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4:
            self.profile = profile()
            self.profile.start()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 10:
            self.profile.stop()
            self.count = sum(event.name.startswith("gloo:") for event in self.profile.events())


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tp"])
@on_ranks(2)
def test_a_clean_step_adds_one_collective_even_with_a_snapshot(layout):
    options = under(layout, steps=10, batches=20, accumulate_grad_batches=2)
    bare, run = fit([Traffic()], **options), fit([Traffic(), DualRecovery(snapshot_every=2)], **options)
    expect(run.callback(Traffic).count - bare.callback(Traffic).count, 6)
    assert rank() or run.count("snapshots") == 5


@pytest.mark.slow
@on_ranks(3)
def test_the_false_alarm_rate_is_the_jobs():
    rate, steps = 0.1, 250
    run = fit([FaultDetector(false_alarm_rate=rate)], **under("ddp", steps=steps, batches=steps))
    # A rate for each rank would give three times as many.
    assert 0.5 * rate * steps < len(run.alarms) < 1.5 * rate * steps, len(run.alarms)
    expect({alarm.rank for alarm in run.alarms}, set(range(world())))


@pytest.mark.slow
@on_ranks(2)
def test_rank_zero_reports_for_all():
    alerts = []
    fit([FaultInjector([gradient_fault(3, rank=1)]), DualRecovery(on_incident=alerts.append)], **under("ddp", steps=5))
    expect(from_all_ranks(len(alerts)), [1, 0])
    expect([one["rank"] for one in events() if one["event"] == "incident"], [1])
    expect([(one["event"], one["rank"]) for one in events("llmft-events-rank1.jsonl")], [("flip", 1)])
