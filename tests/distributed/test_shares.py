"""Under DDP each rank keeps only its share of a snapshot, and a restore gathers the shares."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_llmft import (
    DualRecovery,
    FaultDetector,
    FaultInjector,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
)
from lightning_llmft.engine.health import Health
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.scan import checksums
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.recovery import shares
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.stores import open_store
from tests.distributed.strategies import blamed, expect, under
from tests.ranks import on_ranks, rank, world
from tests.support import TinyLM, assert_same, bits, events, fit, flip, once, recover, weight_fault


class Replica:
    """A state of odd shapes and dtypes that is the same on all ranks, but for `own`."""

    def __init__(self, folder=None):
        shares.CHUNK_BYTES = 1000
        torch.manual_seed(0)
        values = {
            "odd": torch.randn(1009),
            "half_precision": torch.randn(37, 41).bfloat16(),
            "complex": torch.randn(500, dtype=torch.complex64),
            "bytes": torch.randint(255, (2003,), dtype=torch.uint8),
            "transposed": torch.randn(30, 40).T,
            "small": torch.randn(5),
            "own": torch.randn(600) + rank(),
        }
        self.model = torch.nn.Module()
        for name, value in values.items():
            self.model.register_parameter(name, torch.nn.Parameter(value, requires_grad=name == "odd"))
        self.optimizer = torch.optim.Adam([self.model.odd])
        self.state = TrainingState(self.model, lambda: [self.optimizer])
        self.collectives, self.health = Collectives(torch.device("cpu"), world()), Health()
        self.apart = {"own"}
        sharing = shares.Shares(self.collectives, self.health, lambda name: name not in self.apart)
        self.snapshots = Snapshots(self.state, open_store(folder, None, world()), self.collectives, sharing)
        self.change()

    def tensors(self):
        return {name: slot.tensor for name, slot in self.state.slots().items()}

    def change(self):
        self.model.odd.grad = torch.ones(1009)
        self.optimizer.step()
        for weight in self.model.parameters():
            weight.data += 1

    def take(self, sums=None):
        self.snapshots.take(0, sums or checksums(self.tensors()).result())
        return self.snapshots.kept[-1], self.bits()

    def bits(self):
        return bits({name: tensor.contiguous() for name, tensor in self.tensors().items()})


@on_ranks(3)
def test_shares_of_any_shape_and_dtype_are_gathered_in_bounded_chunks(tmp_path):
    sizes, exchange = [], Collectives.exchange
    Collectives.exchange = lambda *given: sizes.append((arrived := exchange(*given)).nbytes) or arrived
    for folder in (None, tmp_path):
        replica = Replica(folder)
        snapshot, then = replica.take()
        whole = {name for name, held in snapshot.copies.items() if not held.share}
        expect(whole, {"transposed", "small", "own", "odd[step]"})
        expect(snapshot.copies["odd"].size, 4 * (1009 // 3 + 1))
        replica.change()
        replica.model.bytes.data = torch.zeros(3, dtype=torch.uint8)
        if rank() == 1:
            replica.optimizer.state.clear()
        expect(replica.snapshots.restore(snapshot), [])
        assert replica.bits() == then
    assert 900 < max(sizes) <= 1000 + 3 * 16


@on_ranks(2)
def test_a_damaged_share_is_found_before_anything_is_written_unless_a_live_replica_serves():
    replica = Replica()
    snapshot, then = replica.take()
    if rank() == 1:
        flip(snapshot.copies["odd"].handle, 0, element=400)
    for victim in range(2):
        if rank() == victim:
            flip(replica.model.odd, 3, element=1000)
        expect(replica.snapshots.restore(snapshot), [])
        assert replica.bits() == then
    replica.change()
    now = replica.bits()
    expect(replica.snapshots.restore(snapshot), ["odd"])
    assert replica.bits() == now


@on_ranks(2)
def test_shares_of_tensors_that_differed_are_never_joined():
    for is_after_the_scan in (False, True):
        replica = Replica()
        sums = checksums(replica.tensors()).result()
        if rank() == 1:
            flip(replica.model.odd, 3, element=1000)
        snapshot, _ = replica.take(sums if is_after_the_scan else None)
        replica.change()
        expect(replica.snapshots.restore(snapshot), ["odd"])


@on_ranks(2)
def test_a_frozen_tensor_that_one_rank_has_changed_is_kept_whole_by_all():
    replica = Replica()
    replica.take()
    replica.model.bytes.data += rank()
    replica.apart.add("bytes")
    snapshot, then = replica.take()
    replica.change()
    expect(replica.snapshots.restore(snapshot), [])
    assert replica.bits() == then


@on_ranks(2)
def test_a_chunk_that_arrives_damaged_is_sent_again_and_a_bad_link_stops_the_run():
    replica, gather, errs = Replica(), dist.all_gather, once()

    def over_a_bad_link(rows, own, **options):
        gather(rows, own, **options)
        if own.dtype == torch.uint8 and len(own) == 16 + 496 and rank() == 1 and errs():
            rows[0][100] ^= 1

    dist.all_gather = over_a_bad_link
    snapshot, then = replica.take()
    replica.change()
    with pytest.warns(LLMFTWarning, match="odd was damaged on its way"):
        expect(replica.snapshots.restore(snapshot), [])
    assert replica.bits() == then
    replica.change()
    errs = lambda: True  # noqa: E731
    with pytest.raises(UnrecoverableFault, match="odd arrived with a wrong checksum 3 times"):
        replica.snapshots.restore(snapshot)
    assert not replica.health.is_good


class Adapted(TinyLM):
    """With frozen weights, and running statistics that differ between the ranks."""

    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)
        self.register_buffer("seen", torch.zeros(1000))

    def loss(self, batch):
        self.seen += batch.sum()
        return super().loss(batch)


class Watch(Callback):
    def __init__(self, recovery, action):
        self.on_train_batch_start = lambda trainer, *_: action(trainer.global_step, recovery._loop._engine.policy)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
@on_ranks()
def test_rollbacks_from_shares_are_exact(ranks):
    faults = [weight_fault(6, rank=1), weight_fault(10, rank=0, parameter="head.weight")]
    # Finding that out would run the first step again, which three ranks repeat only to round-off.
    detector, recovery = FaultDetector(self_updating=["seen"]), DualRecovery(snapshot_every=4, probation=0)
    run = recover(faults, recovery, detector=detector, **under("ddp", Adapted, steps=12))
    expect([incident[1:] for incident in blamed(run)], [("corrupt_state", 1), ("corrupt_state", 0)])


@pytest.mark.slow
@on_ranks(2)
def test_the_limit_and_the_start_message_count_the_share():
    def size_of(weight):
        return weight.nbytes // 2 if weight.numel() >= 128 else weight.nbytes

    model = Adapted()
    size = model.seen.nbytes + sum(size_of(one) * (6 if one.requires_grad else 1) for one in model.parameters())
    with pytest.raises(UnsupportedSetup, match="host memory"):
        fit([DualRecovery(max_host_gb=size * 0.99e-9)], **under("ddp", Adapted, steps=2))
    fit([DualRecovery(max_host_gb=size * 1.06e-9, snapshot_every=2)], **under("ddp", Adapted, steps=8))
    dist.barrier()
    start = next(one for one in events() if one["event"] == "start")
    expect(start["snapshot_bytes"], size)
    assert "on each rank, which keeps its share of them" in start["message"]


@pytest.mark.slow
@on_ranks(2)
def test_a_frozen_weight_whose_share_is_damaged_comes_from_a_live_replica():
    recovery, first = DualRecovery(snapshot_every=3), once()

    def spoil(step, policy):
        if first(step == 7):
            flip(policy.snapshots.kept[-1].copies["blocks.1.mlp.2.weight"].handle, 4)

    options = under("ddp", Adapted, steps=10)
    run = fit([FaultInjector([weight_fault(8, rank=1)]), Watch(recovery, spoil), recovery], **options)
    assert_same(run, fit(**options))
    expect(blamed(run), [(8, "corrupt_state", 1)])
