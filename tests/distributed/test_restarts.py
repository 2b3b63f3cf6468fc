"""Kills, signals and stops on several ranks, each followed by a restart of the real fine-tuning recipe."""

import os
import signal
import stat
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_llmft import (
    DamagedCheckpoint,
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    LLMFTWarning,
    UnrecoverableFault,
    latest_checkpoint,
)
from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.integrations.lightning.private import fit_without_unpickling
from tests.distributed.strategies import expect
from tests.ranks import on_ranks, rank, run_on_ranks, world
from tests.support import bits, from_all_ranks, once

pytestmark = pytest.mark.slow

STEPS = 11  # an epoch has four


@pytest.fixture(autouse=True)
def _data():
    Path("rows.jsonl").write_text(
        "".join(f'{{"prompt": "Row {n}", "response": "{"la " * (n % 7 + 1)}"}}\n' for n in range(32))
    )


def train(layout, callbacks=(), ckpt_path=None, **options):
    """Returns this rank's weights. Dropout is on, and the ranks' batches differ in length."""
    seed_everything(0, verbose=False)
    module = CausalLM("tiny", learning_rate=1e-3)
    data = TextData("rows.jsonl", tokenizer="tiny", batch_size=4 // world(), held_out=0)
    strategy = ModelParallelStrategy(world(), 1) if layout == "fsdp2" else "auto"
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "limit_val_batches": 0}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options |= {"max_steps": STEPS, "accumulate_grad_batches": 2, "enable_checkpointing": saves, **quiet}
    trainer = Trainer(accelerator="cpu", devices=world(), strategy=strategy, callbacks=list(callbacks), **options)
    fit_without_unpickling(trainer, module, data, ckpt_path=ckpt_path)
    return bits(dict(module.named_parameters()))


def saver():
    return ModelCheckpoint("checkpoints", every_n_train_steps=3, save_top_k=-1)


class Kill(Callback):
    def __init__(self, moment):
        self.moment = moment

    def on_train_batch_start(self, trainer, *_):
        if self.moment == "in a step" and trainer.global_step == 7 and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_save_checkpoint(self, trainer, *_):
        if self.moment == "in a checkpoint" and trainer.global_step == 9 and rank() == 0:
            save = torch.save

            def save_half(value, target, *args, **kwargs):
                if isinstance(value, torch.Tensor):  # one of a sharded checkpoint's parts
                    save(value, target, *args, **kwargs)
                    return
                # As a file system that is not atomic would leave it.
                path = target if isinstance(target, Path) else Path("checkpoints/epoch=2-step=9.ckpt")
                save(value, path)
                os.truncate(path, path.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)

            torch.save = save_half


def killed_run(layout, moment):
    train(layout, [DualRecovery(), saver(), Kill(moment)])


def restarted_run(layout, moment):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint = latest_checkpoint("checkpoints")
    expect(checkpoint.name, "epoch=1-step=6.ckpt")
    expect(sum("step=9" in str(one.message) for one in caught), int(moment == "in a checkpoint"))
    assert train(layout, [DualRecovery()], checkpoint) == train(layout)


@pytest.mark.parametrize("moment", ["in a step", "in a checkpoint"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_rank_is_killed(layout, moment):
    run_on_ranks(2, killed_run, killed=True, layout=layout, moment=moment)
    run_on_ranks(2, restarted_run, layout=layout, moment=moment)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_a_flipped_bit_on_disk_is_refused_by_every_rank(layout):
    train(layout, [DualRecovery(), saver()])
    newest = Path("checkpoints/epoch=2-step=9.ckpt")
    if rank() == 0:
        file = max(newest.iterdir(), key=lambda path: path.stat().st_size) if newest.is_dir() else newest
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    from_all_ranks(None)
    with pytest.raises(DamagedCheckpoint, match=r"step=9\.ckpt is damaged"):
        train(layout, [FaultDetector()], newest)
    with pytest.warns(LLMFTWarning, match="passed over"):
        expect(latest_checkpoint("checkpoints").name, "epoch=1-step=6.ckpt")


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp2", 2)])
@pytest.mark.parametrize("step", [8, 9], ids=["at an epoch's start", "within an epoch"])
@pytest.mark.parametrize("stopper", ["recovery", "detector"])
@on_ranks()
def test_the_checkpoint_of_a_stop_neither_repeats_nor_loses_a_sample(layout, ranks, step, stopper):
    fault = Fault(step=step, site="weight_grad", parameter="*.0.mlp.c_fc.weight", bits=30, kind="permanent")
    callback = DualRecovery(snapshot_every=4) if stopper == "recovery" else FaultDetector(stop_on_alarm=True)
    with pytest.raises(UnrecoverableFault) as stop:
        train(layout, [FaultInjector([fault]), callback])
    expect(latest_checkpoint(".").name, stop.value.checkpoint.name)
    assert train(layout, [FaultDetector()], stop.value.checkpoint) == train(layout)


@on_ranks(2)
def test_a_fault_that_struck_another_rank_stays_spent_after_a_restart():
    fault = Fault(step=4, site="weight_grad", rank=1)
    train("ddp", [FaultInjector([fault]), saver()])
    injector = FaultInjector([fault])
    train("ddp", [injector], "checkpoints/epoch=1-step=6.ckpt")
    expect([(flip.step, flip.rank) for flip in injector.flips], [(4, 1)])


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp2", 2)])
@on_ranks()
def test_the_requeue_signal_arrives_during_a_rollback(layout, ranks):
    class Slurm(SLURMEnvironment):
        def validate_settings(self, *_, **__):
            pass

    # SLURM's own command is the one thing that stands in here. recipes/cluster/check_slurm.py runs the real one.
    scontrol = Path(f"bin{rank()}/scontrol").resolve()
    scontrol.parent.mkdir()
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(stat.S_IRWXU)
    clean = train(layout)
    job = {"JOB_ID": 7, "NTASKS": ranks, "NTASKS_PER_NODE": ranks, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0}
    os.environ.update({f"SLURM_{key}": str(value) for key, value in job.items()})
    os.environ["PATH"] = f"{scontrol.parent}:{os.environ['PATH']}"
    recovery, first, seen = DualRecovery(), once(), []

    class Signal(Callback):
        def on_after_backward(self, trainer, _):
            # On the last rank alone, and in the middle of the steps that run again.
            if first(recovery.replaying and trainer.global_step == 3 and rank() == ranks - 1):
                os.kill(os.getpid(), signal.SIGUSR1)

        def on_save_checkpoint(self, trainer, *_):
            seen.append((trainer.global_step, recovery.replaying, len(recovery.incidents)))

    fault = Fault(step=5, site="weight", parameter="*.0.mlp.c_fc.weight", bits=22, rank=0)
    assert train(layout, [FaultInjector([fault]), recovery, Signal()], plugins=[Slurm()]) == clean
    expect(seen, [(6, False, 1)])
    expect(Path("requeued").read_text(), "requeue 7\n")
    assert train(layout, [DualRecovery()], latest_checkpoint("."), plugins=[Slurm()]) == clean
