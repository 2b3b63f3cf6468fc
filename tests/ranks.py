"""Runs a test on several ranks, each a process, with a timeout."""

import faulthandler
import functools
import importlib
import inspect
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_llmft import LLMFTWarning

TIMEOUT = int(os.environ.get("LLMFT_TEST_TIMEOUT", 400))

# Ranks are forked from a process that has done the imports, which take ten times as long as most tests.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "lightning_llmft.callbacks.runner",
        "lightning_llmft.integrations.huggingface",
        "lightning_llmft.finetune",
        "transformers.models.gpt2.modeling_gpt2",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "transformers.models.llama.modeling_llama",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_ranks(count=None, backend="gloo"):
    """The test's body runs on every rank. Without ``count``, its argument ``ranks`` gives the number."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            run_on_ranks(count or arguments["ranks"], test, backend=backend, **arguments)

        return launch

    return decorate


def run_on_ranks(count, function, /, *, killed=False, backend="gloo", **arguments):
    """With ``killed``, a rank is expected to die of SIGKILL, whereupon the others are ended as by a launcher."""
    with tempfile.TemporaryDirectory() as scratch:
        task = function.__module__, function.__name__, arguments, Path(scratch), Path.cwd(), free_port(), backend
        processes = [_CONTEXT.Process(target=_rank_main, args=(number, count, *task)) for number in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT + 10
        while (running := [one for one in processes if one.is_alive()]) and time.monotonic() < deadline:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 1)
            wait([process.sentinel for process in running], 0.2)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        if -signal.SIGKILL not in codes if killed else any(code != 0 for code in codes):
            reports = sorted(Path(scratch).glob("rank-*"), key=lambda path: path.stat().st_mtime_ns)
            told = "\n".join({path.read_text(): f"{path.name}: {path.read_text()}" for path in reports}.values())
            pytest.fail(f"The ranks ended with {codes}.\n{told}", pytrace=False)


def _rank_main(number, count, module, name, arguments, scratch, folder, port, backend):
    report = (scratch / f"rank-{number}").open("w")
    faulthandler.enable(report)
    faulthandler.dump_traceback_later(TIMEOUT, file=report, exit=True)
    os.chdir(folder)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", LLMFTWarning)
    code = 1
    try:
        if count > 1:
            _join(number, count, scratch, port, backend)
        inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
        if count > 1:
            dist.barrier()
        code = 0
    except BaseException:
        traceback.print_exc(limit=-9, file=report)
    for stream in (report, sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)


def _join(number, count, scratch, port, backend):
    """As torchrun would."""
    values = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
    values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": 1}
    os.environ.update({key: str(value) for key, value in values.items()})
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(scratch / "store"), count)
    if backend == "nccl":
        torch.cuda.set_device(number)
    dist.init_process_group(backend, store=store, rank=number, world_size=count, timeout=timedelta(seconds=2 * TIMEOUT))
