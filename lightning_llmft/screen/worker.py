"""The process that tests one device. It says what it sees, takes an order, and reports each round."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from lightning_llmft.pytorch.devices import is_out_of_memory, name_of, platform_of
from lightning_llmft.screen.findings import Finding
from lightning_llmft.screen.formats import FORMATS, Format, formats_of
from lightning_llmft.screen.messages import Order, encoded
from lightning_llmft.screen.rounds import USUAL_EXECUTIONS, rounds
from lightning_llmft.text import byte_size, first_line

Send = Callable[..., None]

# A desktop or an idle driver holds less. Our own context adds up to a gigabyte.
_BUSY_BYTES, _CONTEXT_BYTES = 2 * 2**30, 2**30
# A GPU also looks used while its driver wakes up, but then holds no memory.
_BUSY_PERCENT, _WORKING_BYTES = 20, 2**28


def examine(order: Order, send: Send) -> None:
    """Ends with ``trouble``, ``done``, or ``proof`` and its ``evidence``."""
    try:
        _examine(order, send)
    except Exception as error:
        cause = "it ran out of memory" if is_out_of_memory(error) else "it failed"
        send("trouble", text=f"{cause} ({type(error).__name__}: {first_line(error)})")


def _examine(order: Order, send: Send) -> None:
    device = torch.device(order.device)
    if device.type == "cuda":
        if use := _use_by_others(device):
            return send("trouble", text=f"it is busy ({use}), and was left alone")
        torch.cuda.set_device(device)
    formats = formats_of(device)
    send("formats", names=[one.name for one in formats], lacking=[one.name for one in FORMATS if one not in formats])
    amount = math.inf if order.is_burn_in else USUAL_EXECUTIONS
    for one in rounds(device, formats, order.seed, amount, takes_digests=order.has_peers):
        if one.proof:
            send("proof", check=one.proof.check, text=one.proof.text)  # first, since the device may fail from here on
            if order.evidence:
                format = next(format for format in formats if format.name == one.format)
                send("evidence", **_leave_evidence(one.proof, device, format, order))
            return None
        if one.doubt:
            send("doubt", text=one.doubt.text)
        counts = {"executions": one.executions, "identities": one.identities}
        send("round", format=one.format, piece=one.piece, digest=one.digest, **counts)
        if time.monotonic() >= order.stop_at:
            break
    return send("done")


def _leave_evidence(proof: Finding, device: torch.device, format: Format, order: Order) -> dict[str, str]:
    # Here, so that a good node does not pay for these imports.
    from lightning_llmft.evidence import files
    from lightning_llmft.evidence.record import Case, Record, operator_case

    case = Case(Record(kind="other"), {})
    if call := proof.call:
        with suppress(RuntimeError, MemoryError), format.in_use():  # the file then has the description alone
            right = torch.from_numpy(call.exact()).to(call.wrong) if call.exact else call.right
            if not (call.exact and torch.equal(call.wrong, right)):
                facts = {"has_majority": call.has_majority, "repeats_exactly": proof.check == "identity"}
                case = operator_case(
                    call.operator, call.args, call.kwargs, call.wrong, right, result=call.result, **facts
                )
    place = {"host": socket.gethostname(), "device": name_of(device), "platform": platform_of(device)}
    case = case.described(summary=f"llmft screen: {proof.text}", drill=bool(order.drill), **place)
    try:
        return {"path": str(files.write(case, Path(str(order.evidence)), f"screen-{order.device.replace(':', '')}"))}
    except OSError as error:
        return {"failure": str(error)}


def _use_by_others(device: torch.device) -> str | None:
    """The driver's tool is asked first, since a context of ours would take memory from whoever is there."""
    query = ["--query-gpu=memory.used,utilization.gpu", "--format=csv,noheader,nounits", f"--id={name_of(device)}"]
    try:
        answer = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=15, check=True).stdout
        mebibytes, percent = map(int, answer.split(","))
    except (OSError, ValueError, subprocess.SubprocessError):
        free, total = torch.cuda.mem_get_info(device)
        return f"{byte_size(total - free)} in use" if total - free >= _BUSY_BYTES + _CONTEXT_BYTES else None
    used = mebibytes * 2**20
    is_busy = used >= _BUSY_BYTES or (percent >= _BUSY_PERCENT and used >= _WORKING_BYTES)
    return f"{byte_size(used)} in use, {percent}% load" if is_busy else None


def inventory() -> dict[str, Any]:
    """It opens no context on any GPU."""
    gpus, failure = [], None
    if torch.backends.cuda.is_built():
        try:
            torch.cuda.init()
            gpus = [_description(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
        except (RuntimeError, AssertionError) as error:
            failure = f"CUDA did not start: {first_line(error)}"
    else:
        failure = f"torch {torch.__version__} is built without CUDA"
    return {"torch": torch.__version__, "gpus": gpus, "failure": failure}


def _description(device: torch.device) -> dict[str, str]:
    """Devices of one ``model`` run the same kernels, and so give the same bits."""
    properties = torch.cuda.get_device_properties(device)
    return {"uuid": name_of(device), "model": f"{properties.name}, {properties.multi_processor_count} SMs"}


def _send(kind: str, **fields: Any) -> None:
    """If the command is gone, this raises, and the device is free again."""
    sys.stdout.write(encoded(kind, **fields))
    sys.stdout.flush()


def main() -> None:
    torch.set_num_threads(1)
    _send("inventory", **inventory())
    if line := sys.stdin.readline():
        order = Order(**json.loads(line))
        with ExitStack() as stack:
            if order.drill:
                from lightning_llmft.faults.erring import erring

                stack.enter_context(erring(order.drill, seed=os.getpid(), device=torch.device(order.device).type))
            examine(order, _send)


if __name__ == "__main__":
    main()
    os._exit(0)  # a bad device may hang while its context is torn down
