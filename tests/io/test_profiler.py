"""IOProfiler on real fits whose traffic is known."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.io.job import BATCH, TRUE_BYTES, Model, Samples, trainer_with
from lightning_llmft import ConfigurationError, DualRecovery, Guard, IOProfiler, LLMFTWarning
from lightning_llmft.io.sources import load
from tests.distributed.strategies import expect, under
from tests.frameworks.loops import FRAMEWORKS, STEPS
from tests.ranks import on_ranks, rank, run_on_ranks
from tests.support import assert_same, fit

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")]
# Python source, which PyTorch reads in each new worker to format a stack.
WORKER_START = 1_500_000


def profile(folder="io"):
    return json.loads(Path(folder, "io.json").read_text())


def loader(kind, workers=0, **options):
    return DataLoader(Samples(kind, Path(kind)).write(), BATCH, num_workers=workers, **options)


@pytest.mark.parametrize("kind", ["small", "large"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_known_traffic(kind, workers, persistent):
    data = loader(kind, workers, persistent_workers=persistent)
    trainer_with(IOProfiler("io")).fit(Model(), data)
    phases = profile()["phases"]
    assert TRUE_BYTES <= phases["data"]["bytes_read"] <= 1.02 * TRUE_BYTES + 2 * workers * WORKER_START
    assert phases["step"]["bytes_read"] < 0.01 * TRUE_BYTES
    assert profile()["steps"] == 64 and profile()["complete"]
    assert phases["data"]["seconds"] >= phases["data"]["waited_seconds"] > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_a_memory_mapped_file_is_named_as_a_blind_spot(workers):
    data = loader("mapped", workers)
    trainer_with(IOProfiler("io")).fit(Model(), data)
    assert profile()["phases"]["data"]["bytes_read"] < TRUE_BYTES / 4
    assert profile()["mapped_files"][str(Path("mapped/all.bin").resolve())] == TRUE_BYTES // 2
    assert any("memory-mapped files escape" in note for note in profile()["notes"])


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_each_phase_gets_its_own_traffic(workers, persistent):
    data, held_out = (loader(kind, workers, persistent_workers=persistent) for kind in ("small", "large"))
    saver = ModelCheckpoint("saved", every_n_train_steps=16, save_top_k=-1)
    callbacks = IOProfiler("io"), saver, DualRecovery(snapshot_every=16, snapshot_dir="snapshots")
    options = {"enable_checkpointing": True, "limit_val_batches": 16, "num_sanity_val_steps": 0}
    trainer_with(*callbacks, **options).fit(model := Model(), data, held_out)
    phases, slack = profile()["phases"], 2 * workers * (WORKER_START + 1_100_000)  # and two batches that wait
    assert TRUE_BYTES <= phases["data"]["bytes_read"] <= 1.02 * TRUE_BYTES + slack
    assert TRUE_BYTES / 2 <= phases["validation"]["bytes_read"] <= 0.51 * TRUE_BYTES + slack
    saved = sum(path.stat().st_size for path in Path("saved").iterdir())
    assert phases["checkpoint"]["bytes_written"] == pytest.approx(saved, rel=0.02)
    assert phases["snapshot"]["bytes_written"] == pytest.approx(4 * model.layer.weight.nbytes, rel=0.02)
    assert [phases[name]["count"] for name in ("validation", "checkpoint", "snapshot")] == [2, 4, 4]


def test_a_checkpoint_that_another_thread_writes():
    saver, data = ModelCheckpoint("saved", every_n_train_steps=16, save_top_k=-1), loader("large")
    options = {"enable_checkpointing": True, "plugins": [AsyncCheckpointIO()]}
    trainer_with(IOProfiler("io"), saver, **options).fit(Model(), data)
    saved = sum(path.stat().st_size for path in Path("saved").iterdir())
    assert profile()["phases"]["checkpoint"]["bytes_written"] == pytest.approx(saved, rel=0.05)


def test_a_stream_that_reads_everything_for_its_first_batch():
    class Stream(IterableDataset):
        def __iter__(self):
            yield from (
                torch.frombuffer(bytearray(Path("large/all.bin").read_bytes()), dtype=torch.uint8)
                .view(-1, 16_384)[:64]
                .float()
            )

    loader("large")
    trainer_with(IOProfiler("io")).fit(Model(), DataLoader(Stream(), BATCH))
    assert profile()["phases"]["data"]["bytes_read"] == pytest.approx(TRUE_BYTES, rel=0.02)


def test_the_page_cache_is_told_from_storage():
    data = loader("large")
    with Path("large/all.bin").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    trainer_with(IOProfiler("io")).fit(Model(), data)
    figures = profile()["phases"]["data"]
    if not figures["storage_bytes_read"]:
        pytest.skip("this file system has no storage behind it")
    for name in ("storage_bytes_read", "cached_bytes_read"):  # one epoch of each
        assert figures[name] == pytest.approx(TRUE_BYTES / 2, rel=0.1)


def test_it_changes_no_bit_and_keeps_an_earlier_profile():
    assert_same(fit([IOProfiler("io")], steps=5), fit(steps=5))
    fit([IOProfiler("io")], steps=7)
    assert (json.loads(Path("io/io.1.json").read_text())["steps"], profile()["steps"]) == (5, 7)
    spans = [one for one in json.loads(Path("io/timeline.json").read_text())["traceEvents"] if one["ph"] == "X"]
    assert {span["name"] for span in spans} == {"setup", "data", "step"}
    assert all(one["ts"] + one["dur"] <= following["ts"] for one, following in itertools.pairwise(spans))


class Fail(Callback):
    def on_train_batch_end(self, trainer, *_):
        1 / (3 - trainer.global_step)


def test_a_failed_run_leaves_its_profile():
    with pytest.raises(ZeroDivisionError):
        fit([IOProfiler("io"), Fail()])
    assert (profile()["complete"], profile()["steps"]) == (False, 2)


def test_a_folder_that_cannot_be_written_does_not_stop_training():
    Path("file").touch()
    with pytest.raises(ConfigurationError, match="is a file"):
        IOProfiler("file")
    with pytest.warns(LLMFTWarning, match="Training goes on"):
        assert fit([IOProfiler("file/io")], steps=3).trainer.global_step == 3


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("ranks", [1, 2])
@on_ranks()
def test_in_each_framework(framework, ranks):
    train = FRAMEWORKS[framework]
    expect(train([IOProfiler("io"), DualRecovery(snapshot_every=5)]).differences(train(None)), [])
    if rank() == 0:
        found = profile()
        expect((found["steps"], len(found["ranks"]), found["phases"]["snapshot"]["count"]), (STEPS, ranks, 3))
        assert found["complete"] and found["phases"]["data"]["count"] >= STEPS


@on_ranks(1)
def test_a_hand_written_loop():
    data, model, accelerator = loader("small"), Model(), Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, model.configure_optimizers())
    profiler = IOProfiler("io")
    with Guard(accelerator, model, optimizer, [profiler]) as guard:
        for batch in data:
            guard.backward(model.training_step, batch, 0)
            optimizer.step()
        with profiler.phase("validation"):
            list(itertools.islice(data, 16))
        accelerator.save_state("saved")
    phases = profile()["phases"]
    assert phases["data"]["bytes_read"] == pytest.approx(TRUE_BYTES / 2, rel=0.02)
    assert phases["validation"]["bytes_read"] == pytest.approx(TRUE_BYTES / 4, rel=0.02)
    saved = sum(path.stat().st_size for path in Path("saved").iterdir())
    assert phases["checkpoint"]["bytes_written"] == pytest.approx(saved, rel=0.02)


def fail_on_every_rank():
    with pytest.raises(ZeroDivisionError):
        fit([IOProfiler("io"), Fail()], **under("ddp"))


def test_the_ranks_of_a_failed_job_are_read_as_one_run():
    run_on_ranks(2, fail_on_every_rank)
    (run,) = load([Path("io")]).runs
    assert [one["rank"] for one in run.profile["ranks"]] == [0, 1] and not run.profile["complete"]
