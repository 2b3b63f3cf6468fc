"""Ctrl-C, SIGTERM, a full disk and a folder that cannot be written. None loses what was saved."""

import errno
import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from lightning_llmft import DualRecovery, FaultInjector, LLMFTWarning, UnrecoverableFault, latest_checkpoint
from lightning_llmft.cli.main import main
from tests.distributed.strategies import expect
from tests.ranks import run_on_ranks
from tests.support import MemoryLogger, assert_same, gradient_fault, weight_fault
from tests.support import fit as fit_tiny

pytestmark = pytest.mark.slow

RECIPE = Path(__file__).parents[2] / "recipes/gpt2.yaml"


class Disrupt(Callback):
    """In the middle of step 5. It is told how by the environment, so that a restart has the same config."""

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 5 and (how := os.environ.pop("DISRUPTION", None)):
            if how == "full disk":
                # As on a full disk, a write fails part-way. Logs still fit, and a checkpoint does not.
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
            else:
                os.kill(os.getpid(), getattr(signal, how))


def llmft_fit(out, how=None, status=0):
    # A shell's background job inherits an ignored SIGINT, which a job at a terminal does not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update({"DISRUPTION": how} if how else {})
    options = ["--model.model=tiny", "--data.max_length=16", "--trainer.accelerator=cpu", "--trainer.max_steps=8"]
    options += ["--trainer.val_check_interval=2", "--trainer.limit_val_batches=1", f"--out={out}"]
    expect(main(["fit", f"--config={RECIPE}", *options, f"--trainer.callbacks+={__name__}.Disrupt"]), status)


@pytest.mark.parametrize(("how", "status", "saved"), [("SIGINT", 130, 6), ("SIGTERM", 143, 6), ("full disk", 1, 4)])
def test_a_disrupted_fit_goes_on_to_the_same_model(how, status, saved):
    run_on_ranks(1, llmft_fit, out="runs", how=how, status=status)
    assert latest_checkpoint("runs").name.endswith(f"step={saved}.ckpt") and not list(Path("runs").glob("*/model"))
    for out in ("runs", "undisturbed"):
        run_on_ranks(1, llmft_fit, out=out)
    resumed, undisturbed = (
        next(Path(out).glob("*/model/*.safetensors")).read_bytes() for out in ("runs", "undisturbed")
    )
    assert resumed == undisturbed


@pytest.fixture
def read_only():
    """Root may write to a folder whatever its permissions, but not to this one."""
    if os.geteuid() == 0:
        return "/sys/kernel"
    Path(folder := tempfile.mkdtemp(dir=".")).chmod(0o555)
    return folder


def test_a_run_in_a_read_only_folder_recovers_and_names_what_it_cannot_save(read_only):
    with pytest.warns(LLMFTWarning, match="Cannot write"):
        run = fit_tiny([FaultInjector([gradient_fault(3)]), DualRecovery()], steps=6, default_root_dir=read_only)
    assert_same(run, fit_tiny(steps=6))
    stuck = [FaultInjector([weight_fault(3, kind="permanent")]), DualRecovery()]
    with pytest.warns(LLMFTWarning), pytest.raises(UnrecoverableFault, match=r"persistent.*could not be saved"):
        fit_tiny(stuck, default_root_dir=read_only)


def test_a_logger_that_fails_on_the_callbacks_metrics_does_not_end_the_run():
    class Full(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            if "llmft/steps" in metrics:
                raise OSError(errno.ENOSPC, "No space left on device")
            super().log_metrics(metrics, step)

    with pytest.warns(LLMFTWarning, match="No space left"):
        run = fit_tiny([FaultInjector([gradient_fault(3)]), DualRecovery()], steps=6, logger=Full())
    assert_same(run, fit_tiny(steps=6))
