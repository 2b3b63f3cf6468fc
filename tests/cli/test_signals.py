"""`llmft fit` saves at the end of the step in which a signal arrives, and goes on from there to the same bits."""

import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from lightning_llmft import latest_checkpoint
from lightning_llmft.cli.main import main
from tests.distributed.strategies import expect
from tests.ranks import free_port, run_on_ranks

ROOT = Path(__file__).parents[2]
PROTECTED = f"--config={ROOT / 'recipes/gpt2.yaml'}"
SHARDED = '--trainer.strategy={"class_path": "lightning.pytorch.strategies.ModelParallelStrategy"}'


class Signal(Callback):
    """Within a micro-batch of the last rank. The environment says which, so that a restart has the same config."""

    def on_train_batch_start(self, trainer, *_):
        at, _, how = os.environ.get("SIGNAL_AT", "").partition(" ")
        if at != str(trainer.fit_loop.epoch_loop.total_batch_idx) or trainer.global_rank != trainer.world_size - 1:
            return
        if how == "wait":
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.05)
        else:
            # From another process, since a loader's workers obey their parent.
            pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            subprocess.run(["sh", "-c", f"kill -s {how.removeprefix('SIG')} {' '.join(map(str, pids))}"], check=True)


def options(out, *more):
    rows = [{"prompt": f"{n}?", "response": "ab" * (n % 5 + 1)} for n in range(17)]
    if not Path("rows.jsonl").exists():
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = ["--model.model=tiny", "--data.source=rows.jsonl", "--data.batch_size=2", "--trainer.accelerator=cpu"]
    small += ["--trainer.max_steps=7", "--trainer.val_check_interval=4", f"--trainer.callbacks+={__name__}.Signal"]
    return ["fit", *more, *small, f"--out={out}"]


def llmft_fit(runs):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", ".*epoch=.*saved without FaultDetector")
    for arguments, when, status in runs:
        os.environ["SIGNAL_AT"] = when
        expect(main(arguments), status)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def model_in(out):
    (path,) = Path(out).glob("*/model/*.safetensors")
    return path.read_bytes()


def saved_in(out):
    return [path.stem.removeprefix("stopped-step=") for path in sorted(Path(out).glob("*/checkpoints/stopped*"))]


def stop_twice(ranks, first, second, *more):
    runs = [(f"{first} SIGTERM", 143), (f"{second} SIGINT", 130), ("", 0)]
    runs = [(options("runs", *more), *run) for run in runs] + [(options("undisturbed", *more), "", 0)]
    run_on_ranks(ranks, llmft_fit, runs=runs)
    assert model_in("runs") == model_in("undisturbed")
    return saved_in("runs")


def test_a_run_without_the_callbacks_is_saved_too():
    assert stop_twice(1, 1, 3) == ["2", "4"]


@pytest.mark.slow
def test_a_signal_within_a_window_and_at_the_end_of_an_epoch_that_reaches_the_workers_too():
    assert stop_twice(1, 2, 7, PROTECTED, "--trainer.accumulate_grad_batches=2", "--data.num_workers=1") == ["2", "4"]


@pytest.mark.slow
@pytest.mark.parametrize("more", [[PROTECTED], [SHARDED]], ids=["ddp", "sharded"])
def test_one_ranks_signal_stops_both(more):
    assert stop_twice(2, 1, 4, *more) == ["2", "5"]


def start(out, *more):
    variables = {"SIGNAL_AT": "2 wait", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with Path("log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "lightning_llmft", *options(out, PROTECTED, *more)],
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def until(job, holds):
    deadline = time.monotonic() + 280
    while not holds():
        assert job.poll() is None and time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGTERM to rank 0", "Ctrl-C twice"])
def test_the_command_with_the_ranks_that_it_starts_itself(how):
    job = start("runs", *["--trainer.devices=2"] * how.startswith("SIGTERM"))
    try:
        until(job, Path("waiting").exists)
        if how == "Ctrl-C twice":
            os.killpg(job.pid, signal.SIGINT)
            until(job, lambda: "Ctrl-C again" in Path("log").read_text())
            os.killpg(job.pid, signal.SIGINT)
            assert job.wait(10) == -signal.SIGINT and not saved_in("runs")
        else:
            job.terminate()
            Path("waiting").unlink()
            assert job.wait(120) == 143, Path("log").read_text()
            assert "Saved and verified" in Path("log").read_text()
            assert latest_checkpoint("runs").name == "stopped-step=3.ckpt"
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


def test_the_index_of_a_sharded_checkpoint_runs_no_code(capsys):
    Path("a.ckpt").mkdir()
    Path("a.ckpt/.metadata").write_bytes(pickle.dumps(Touch()))
    assert main([*options("runs"), "--ckpt_path=a.ckpt"]) == 2
    assert "not the plain index" in capsys.readouterr().err and not Path("ran").exists()
