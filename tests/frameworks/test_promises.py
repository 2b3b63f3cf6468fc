"""One test of the three promises, for every framework."""

import functools

import pytest

from lightning_llmft import (
    DamagedCheckpoint,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    UnrecoverableFault,
    latest_checkpoint,
)
from tests.distributed.strategies import expect
from tests.frameworks.loops import FRAMEWORKS
from tests.ranks import on_ranks, rank
from tests.support import events, from_all_ranks, on_any_rank, weight_fault

OWN_LOOPS = ["accelerate", "fabric", "transformers"]


def keeps_the_promises(train, ranks):
    victim, clean = ranks - 1, train(None)

    audit = DualRecovery(audit_every=1, snapshot_every=5)
    expect(train([audit]).differences(clean), [])
    expect([incident for incident in audit.incidents if incident.verdict != "reproducible"], [])

    faults = [
        Fault(step=5, site="activation", module="blocks.0.mlp.0", corruption=lambda values, _: values / 0, rank=victim),
        weight_fault(7, micro_batch=1, bits="sign", rank=victim),
        Fault(step=9, site="optimizer_state", state="exp_avg", parameter="head.weight", bits="sign", rank=0),
    ]
    assert on_any_rank("weights" in train([FaultInjector(faults)]).differences(clean))
    recovery = DualRecovery(snapshot_every=5)
    expect(train([FaultInjector(faults), FaultDetector(), recovery]).differences(clean), [])
    found = [(one.step, one.action, one.rank) for one in recovery.incidents if one.verdict != "reproducible"]
    expect(found, [(5, "replay", victim), (7, "rollback", victim), (9, "rollback", 0)])

    stuck = weight_fault(6, kind="permanent", bits="sign", rank=victim)
    with pytest.raises(UnrecoverableFault, match=f"blocks.1.mlp.2.weight.*persistent.*rank {victim}") as stop:
        train([FaultInjector([stuck]), DualRecovery(snapshot_every=5)])
    expect(latest_checkpoint(".").resolve(), stop.value.checkpoint.resolve())
    if rank() == 0:
        log = events(next(stop.value.checkpoint.parent.glob("llmft-events.jsonl")))
        expect([one["event"] for one in log[-3:]], ["incident", "stop", "end"])
    return clean, stop.value.checkpoint


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", FRAMEWORKS)
@on_ranks()
def test_the_three_promises(framework, ranks):
    clean, checkpoint = keeps_the_promises(FRAMEWORKS[framework], ranks)
    if framework in ("accelerate", "transformers"):  # Fabric saves no generators
        expect(set(FRAMEWORKS[framework]([FaultDetector()], resume=checkpoint).differences(clean)) - {"logged"}, set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "options"), [*((name, {}) for name in OWN_LOOPS), ("accelerate", {"precision": "fp16"})], ids=str
)
@on_ranks(2)
def test_the_three_promises_under_fsdp2(framework, options):
    keeps_the_promises(functools.partial(FRAMEWORKS[framework], sharded=True, **options), 2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("accelerate", {"precision": "bf16"}),
        ("accelerate", {"precision": "fp16"}),
        ("fabric", {"precision": "bf16-mixed"}),
        ("fabric", {"precision": "bf16-true"}),
        ("fabric", {"precision": "16-mixed"}),
        ("transformers", {"bf16": True}),
    ],
    ids=str,
)
@on_ranks()
def test_the_three_promises_in_other_precisions(framework, options, ranks):
    keeps_the_promises(functools.partial(FRAMEWORKS[framework], **options), ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "ranks", "sharded"),
    [*((framework, ranks, False) for framework in OWN_LOOPS for ranks in (1, 2)), ("fabric", 2, True)],
)
@on_ranks()
def test_state_travels_in_the_frameworks_own_checkpoint(framework, ranks, sharded):
    train = functools.partial(FRAMEWORKS[framework], sharded=sharded)
    # The wrong update is the last thing before the checkpoint.
    faults = [Fault(step=7, site="update", parameter="head.weight", bits=30, rank=ranks - 1)]
    first = DualRecovery()
    train([FaultInjector(faults), first], save_at=8)
    checkpoint = latest_checkpoint(".")
    injector, second = FaultInjector(faults), DualRecovery()
    resumed = train([injector, second], resume=checkpoint)
    expect([(one.step, one.action) for one in second.incidents], [(7, "rollback")])
    expect((second.incidents, len(injector.flips)), (first.incidents, 1))
    assert all(loss < 10 for loss in resumed.logged if isinstance(loss, float))

    if rank() == 0:
        file = max(checkpoint.iterdir(), key=lambda path: path.stat().st_size) if checkpoint.is_dir() else checkpoint
        file.write_bytes(file.read_bytes()[:-100])
    from_all_ranks(None)
    with pytest.raises(DamagedCheckpoint):
        train([FaultDetector()], resume=checkpoint)
