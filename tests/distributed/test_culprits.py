"""Telling bad hardware from bad data, and naming it."""

import json
import socket
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_llmft import ConfigurationError, DualRecovery, Fault, FaultDetector, FaultInjector, UnrecoverableFault
from tests.distributed.strategies import blamed, expect, under
from tests.ranks import on_ranks, rank
from tests.support import (
    TinyLM,
    assert_same,
    events,
    fit,
    flip,
    from_all_ranks,
    gradient_fault,
    once,
    recover,
    sequences,
    weight_fault,
)

pytestmark = pytest.mark.slow


class FlipBetweenSteps(Callback):
    """In a hook, where checksums alone would take it for an edit."""

    def __init__(self, step, victim):
        self.is_due = lambda trainer: trainer.global_step == step and rank() == victim

    def on_train_batch_start(self, trainer, module, *_):
        if self.is_due(trainer):
            flip(module.head.weight, 3)


class Shrink(Callback):
    def __init__(self, every, only_on=None):
        self.is_due = lambda trainer: trainer.global_step % every == 0 and only_on in (None, rank())

    def on_train_batch_end(self, trainer, module, *_):
        if self.is_due(trainer):
            getattr(module.head.weight, "_local_tensor", module.head.weight).data.mul_(0.99)


@pytest.mark.parametrize("ranks", [2, 3])
@on_ranks()
def test_one_replicas_weights_differ(ranks):
    run = recover(lambda: FlipBetweenSteps(5, 1), **under("ddp", steps=8))
    expect(blamed(run), [(5, "corrupt_state", 1)])
    assert "the replicas disagree on head.weight" in run.alarms[0].reason


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("step", [4, 7], ids=["mid-run", "last step"])
@on_ranks()
def test_one_replicas_reduced_gradient_differs_slightly(ranks, step):
    fault = Fault(step=step, site="communication", stage="after_reduce", parameter="head.weight", bits=15, rank=1)
    unprotected = fit([FaultInjector([fault])], **under("ddp", steps=8))
    weights = from_all_ranks(unprotected.model.head.weight.detach())
    assert not torch.equal(weights[0], weights[1])  # DDP never heals it
    expect(blamed(recover([fault], logs=False, **under("ddp", steps=8))), [(step, "corrupt_state", 1)])


@on_ranks(2)
def test_the_detector_alone_reports_a_replica_once():
    run = fit([FlipBetweenSteps(5, 1), FaultDetector()], **under("ddp", steps=9))
    expect([(alarm.step, alarm.kind) for alarm in run.alarms], [(5, "checksum")])


@pytest.mark.parametrize("every", [1, 5])
@on_ranks(3)
def test_a_flip_within_an_edit_is_outvoted_and_the_edit_stays(every):
    run = recover(lambda: FlipBetweenSteps(5, 2), others=lambda: [Shrink(every)], **under("ddp", steps=8))
    expect(blamed(run), [(5, "corrupt_state", 2)])


@on_ranks(2)
def test_two_replicas_that_disagree_on_an_edit_stop_the_run():
    with pytest.raises(UnrecoverableFault, match=r"replicas disagree on head\.weight.*no single rank"):
        fit([FlipBetweenSteps(5, 1), Shrink(5), DualRecovery()], **under("ddp", steps=8))


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("step", [4, 5, 6])
@on_ranks(2)
def test_an_edit_of_one_shard_outlasts_a_rollback(every, step):
    run = recover([weight_fault(step, rank=0)], others=lambda: [Shrink(every, only_on=1)], **under("fsdp2", steps=8))
    expect(blamed(run), [(step, "corrupt_state", 0)])
    assert any(one["event"] == "edit" and one["ranks"] == 1 for one in events())


@on_ranks(2)
def test_a_wrong_update_is_found_before_a_recurring_edit_can_keep_it():
    fault = Fault(step=4, site="update", parameter="head.weight", bits=30, rank=1)
    run = recover([fault], others=lambda: [Shrink(1)], **under("fsdp2", steps=7))
    expect(blamed(run), [(4, "corrupt_state", 1)])


@on_ranks(2)
def test_a_wrong_update_that_a_rare_edit_has_kept_stops_the_run():
    fault = Fault(step=4, site="update", parameter="head.weight", bits=30, rank=1)
    with pytest.raises(UnrecoverableFault, match=r"Your code has edited head\.weight since"):
        fit([FaultInjector([fault]), Shrink(5), DualRecovery()], **under("fsdp2", steps=7))


STUCK = {
    "activation": {"site": "activation", "module": "blocks.1.norm", "bits": 30, "corruption": "stuck_at_1", "count": 9},
    "gradient": {"site": "weight_grad", "parameter": "head.weight", "bits": 30, "element": 5},
    "weight": {"site": "weight", "parameter": "head.weight", "bits": 22},
}


@pytest.mark.parametrize(
    ("layout", "ranks", "kind"),
    [("ddp", 3, kind) for kind in STUCK]
    + [("ddp", 2, "gradient"), ("tp", 2, "weight")]
    + [("fsdp2", 3, kind) for kind in STUCK],
)
@on_ranks()
def test_a_fault_stuck_on_one_rank(layout, ranks, kind):
    options, recovery = under(layout, steps=16), DualRecovery(snapshot_every=4)
    with pytest.raises(UnrecoverableFault, match=f"host {socket.gethostname()}, rank 1, device cpu:1") as stop:
        fit([FaultInjector([Fault(step=13, kind="permanent", rank=1, **STUCK[kind])]), recovery], **options)
    expect([(one.verdict, one.rank) for one in recovery.incidents if one.step >= 13][-1:], [("persistent", 1)])
    assert not any(one.verdict == "reproducible" and one.step >= 13 for one in recovery.incidents)
    expect(stop.value.exit_code, 75)
    record = json.loads(Path("llmft-strikes.jsonl").read_text().splitlines()[-1])
    expect((record["host"], record["rank"], record["exclude"]), (socket.gethostname(), 1, True))
    assert stop.value.checkpoint.exists()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_a_wrong_result_that_wins_a_vote_on_one_rank(layout):
    faults = [Fault(step=13, attempt=attempt, rank=1, **STUCK["gradient"]) for attempt in (0, 2)]
    with pytest.raises(UnrecoverableFault, match=r"two different results, each more than once.*rank 1, device cpu:1"):
        fit([FaultInjector(faults), DualRecovery()], **under(layout, steps=16))


@on_ranks(3)
def test_a_fault_that_is_stuck_from_the_first_step_is_not_blamed_on_the_data():
    fault = Fault(step=0, site="loss", kind="permanent", corruption=lambda values, _: values * torch.nan, rank=2)
    with pytest.raises(UnrecoverableFault, match=r"Other ranks get another result from the same batch.*rank 2"):
        fit([FaultInjector([fault]), DualRecovery()], **under("ddp"))


class Spoilable(TinyLM):
    """A batch that starts with a row of zeros stands for one whose labels are all masked."""

    factor = torch.nan

    def loss(self, batch):
        return super().loss(batch) * (1 if batch[0].any() else self.factor)


def with_bad_batch(step):
    def data():
        rows = sequences(80, seed=rank())
        if rank() == 1:
            rows[8 * step] = 0
        return DataLoader(rows, batch_size=8)

    return {"data": data, "use_distributed_sampler": False, "steps": 8}


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("step", [0, 4])
@on_ranks(3)
def test_one_ranks_batch_is_reproducibly_nan(layout, step):
    class Unmoved(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            self.before = [getattr(one, "_local_tensor", one).clone() for one in module.parameters()]

        def on_train_batch_end(self, trainer, module, *_):
            now = [getattr(one, "_local_tensor", one) for one in module.parameters()]
            expect(all(map(torch.equal, now, self.before)), trainer.global_step == step + 1)

    run = fit([DualRecovery(observers=[Unmoved]), Unmoved()], **under(layout, Spoilable) | with_bad_batch(step))
    expect((blamed(run), run.incidents), ([], [(step, "reproducible", "skip")]))
    message = run.callback(DualRecovery).incidents[0].message
    assert f"on rank 1, the loss was nan on batch {step} of epoch 0" in message, message


@on_ranks(3)
def test_a_hard_batch_on_one_rank_gets_a_second_opinion_and_changes_nothing():
    class Hard(Spoilable):
        factor = 1e5

    options = under("ddp", Hard) | with_bad_batch(4)
    run = fit([DualRecovery()], **options)
    assert_same(run, fit(**options))
    expect((blamed(run), run.incidents), ([], [(4, "reproducible", "continue")]))


@on_ranks(2)
def test_a_step_that_depends_on_its_rank_is_not_taken_for_bad_hardware():
    class Ranked(TinyLM):
        def loss(self, batch):
            return super().loss(batch) * (1 + rank()) * (1e6 if rank() and self.global_step == 4 else 1)

    run = fit([DualRecovery()], **under("ddp", Ranked, steps=6))
    expect(run.incidents, [(4, "reproducible", "continue")])
    assert any(one["event"] == "no_second_opinion" for one in events())


@on_ranks(2)
def test_one_ranks_damaged_snapshot_sends_all_to_the_older_one():
    recovery, first = DualRecovery(snapshot_every=3), once()

    class Spoil(Callback):
        def on_train_batch_start(self, trainer, *_):
            if first(trainer.global_step == 7 and rank() == 1):
                flip(recovery._loop._engine.policy.snapshots.kept[-1].copies["head.weight"].handle, 4)

    run = fit([FaultInjector([weight_fault(8, rank=0)]), Spoil(), recovery], **under("ddp", steps=9))
    assert_same(run, fit(**under("ddp", steps=9)))
    assert "restored step 3" in recovery.incidents[-1].message


@on_ranks(2)
def test_strikes_add_up_across_restarts():
    def run(step, **options):
        recovery = DualRecovery(**options)
        fit([FaultInjector([gradient_fault(step, rank=1)]), recovery], **under("ddp", steps=5))
        return recovery.incidents[-1].message

    assert "faults on this device" not in run(2)
    assert "That makes 2 faults on this device." in run(3, max_strikes=2)
    with pytest.raises(UnrecoverableFault, match=r"3 faults on one device, more than `max_strikes`.*rank 1") as stop:
        run(3, max_strikes=2)
    assert "step=3" in stop.value.checkpoint.name


@on_ranks(2)
def test_a_metric_does_not_shift_the_blame():
    class Measured(TinyLM):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def loss(self, batch):
            self.mean((loss := super().loss(batch)).detach())
            return loss

    faults = [gradient_fault(3, rank=1), weight_fault(6, rank=1)]
    expect(blamed(recover(faults, **under("ddp", Measured, steps=8))), [(3, "transient", 1), (6, "corrupt_state", 1)])


@pytest.mark.parametrize("ranks", [2, 3])
@on_ranks()
def test_an_average_that_rank_0_alone_keeps_is_no_fault(ranks):
    class Averaged(TinyLM):
        def __init__(self):
            super().__init__()
            self.average = torch.nn.Parameter(self.head.weight.detach().clone(), requires_grad=False)

        def on_train_batch_end(self, *_):
            if rank() == 0 and self.global_step > 4:
                self.average.lerp_(self.head.weight.detach(), 0.1)

    run = recover([weight_fault(7, rank=1)], **under("ddp", Averaged, steps=9))
    expect(blamed(run), [(7, "corrupt_state", 1)])
    assert any(one["event"] == "replicas_apart" and one["tensors"] == ["average"] for one in events())


@on_ranks(2)
def test_a_weight_that_one_rank_sets_between_steps_is_not_taken_for_bad_hardware():
    class Weighted(TinyLM):
        factor = 1.0

        def on_train_batch_start(self, *_):
            self.factor = 1e6 if rank() and self.global_step == 4 else 1.0

        def loss(self, batch):
            return super().loss(batch) * self.factor

    expect(fit([DualRecovery()], **under("ddp", Weighted, steps=6)).incidents, [(4, "reproducible", "continue")])


@on_ranks(2)
def test_ranks_with_different_callbacks_are_refused():
    with pytest.raises(ConfigurationError, match=r"audit_every=2.*where rank 1 has DualRecovery\(audit_every=3"):
        fit([DualRecovery(audit_every=2 + rank())], **under("ddp"))
    with pytest.raises(ConfigurationError, match="has nothing where rank 1 has FaultInjector"):
        fit([FaultDetector(), *[FaultInjector([gradient_fault(1)])] * rank()], **under("ddp"))


@on_ranks(2)
def test_a_snapshot_that_one_rank_cannot_take_is_restored_by_none():
    recovery = DualRecovery(snapshot_every=3)

    class FillDisk(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 6 and rank() == 1:
                recovery._loop._engine.policy.snapshots._store.put = lambda *_, **__: Path("/dev/full").write_text("x")

    options = under("fsdp2", steps=9)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        run = fit([FaultInjector([weight_fault(6, rank=0)]), FillDisk(), recovery], **options)
    assert_same(run, fit(**under("fsdp2", steps=9)))
    assert "restored step 3" in recovery.incidents[0].message
    expect(from_all_ranks(sum("step 3 serves" in str(one.message) for one in told)), [0, 1])
