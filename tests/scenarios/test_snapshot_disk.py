"""Snapshots on a disk that fills up, or that other runs share."""

import os
import resource
import signal
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_llmft import DualRecovery, FaultInjector, LLMFTWarning
from lightning_llmft.recovery.stores import FolderStore
from tests.ranks import run_on_ranks
from tests.support import assert_same, fit, same_weights, weight_fault


class FillsTheDisk(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step in (3, 11):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if trainer.global_step == 3 else -1, -1))


def repair_on_a_full_disk(options, warning):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    clean, flip = fit(steps=14), [weight_fault(9)]
    assert not same_weights(fit([FaultInjector(flip)], steps=14), clean)
    recovery = DualRecovery(snapshot_dir="snapshots", snapshot_every=4, probation=0, **options)
    with pytest.warns(LLMFTWarning) as told:
        run = fit([recovery, FaultInjector(flip), FillsTheDisk()], steps=14)
    assert_same(run, clean, logs=False)
    assert run.faults == [(9, "corrupt_state", "rollback")]
    assert sum(warning in str(one.message) and "to snapshots:" in str(one.message) for one in told) == 1


@pytest.mark.parametrize(
    ("options", "warning"),
    [({}, "host memory takes them"), ({"max_host_gb": 1e-9}, "snapshot of step 0 serves")],
    ids=["memory has room", "memory has none"],
)
def test_a_full_disk_stops_neither_the_run_nor_a_repair(options, warning):
    run_on_ranks(1, repair_on_a_full_disk, options=options, warning=warning)  # the limit holds for a whole process


def killed_in_mid_run():
    class Kills(L.Callback):
        def on_train_batch_end(self, *_):
            os.kill(os.getpid(), signal.SIGKILL)

    fit([DualRecovery(snapshot_dir="snapshots"), Kills()])


def test_a_run_removes_what_a_killed_one_left_and_nothing_of_a_living_one(capsys):
    living = FolderStore(parent := Path("snapshots"))
    handle, (kept,) = living.put(torch.ones(3)), parent.iterdir()
    run_on_ranks(1, killed_in_mid_run, killed=True)
    (dead,) = set(parent.iterdir()) - {kept}
    fit([DualRecovery(snapshot_dir="snapshots")], steps=2)
    assert list(parent.iterdir()) == [kept]
    assert living.get(handle).tolist() == [1, 1, 1]
    assert dead.name in capsys.readouterr().err
    living.close()


@pytest.mark.parametrize("lock", ["another-host.lock", None], ids=["another host", "release 0.2.0"])
def test_snapshots_whose_run_may_be_alive_are_only_named(lock, capsys):
    (folder := Path("snapshots/llmft-snapshots-old")).mkdir(parents=True)
    for name in filter(None, ("0.bin", lock)):
        (folder / name).touch()
    FolderStore(Path("snapshots")).close()
    assert (folder / "0.bin").exists()
    assert "llmft-snapshots-old" in capsys.readouterr().err
