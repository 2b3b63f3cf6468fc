"""``llmft replay EVIDENCE``: runs a failed operator again, and says whether a device errs."""

import argparse
import math
import os
import socket

import torch

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.evidence import files
from lightning_llmft.evidence.record import Record
from lightning_llmft.evidence.replay import replay
from lightning_llmft.pytorch.devices import name_of, platform_of
from lightning_llmft.text import counted, listed, printable

_OUTCOMES = {"good": (0, "did not err"), "bad": (1, "ERRS"), "unknown": (2, "could not be judged")}


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llmft replay",
        description="Runs the operator of an evidence file again and again on one device. Exits with 0 if the device "
        "did not err, with 1 if it did, and with 2 if that is unknown.",
        epilog="Example: llmft replay out/_llmft-evidence/step412-rank3-20260105T031502117Z.json --device cuda:3",
    )
    parser.add_argument("evidence", type=user_path, metavar="EVIDENCE", help="its .json, or its .safetensors")
    parser.add_argument(
        "--device", help="cpu, cuda:N or a GPU's UUID; by default the evidence's GPU, or else the first"
    )
    parser.add_argument("--seconds", type=float, default=10.0, help="how long to go on while it does not err (10)")
    arguments = parser.parse_args(argv)
    with Problems("llmft replay") as problems:
        problems.require(0 < arguments.seconds < math.inf, f"`--seconds` must be above 0, got {arguments.seconds:g}")
    case = files.read(arguments.evidence)
    device = _device(arguments.device, case.record)
    for line in _described(case.record):
        print(printable(line), flush=True)
    finding = replay(case, device, arguments.seconds)
    code, outcome = _OUTCOMES[finding.verdict]
    name, is_gpu = name_of(device), device.type == "cuda"
    which = f", {'the' if name == case.record.device else 'not the'} device of the evidence" * is_gpu
    print(printable(f"Here: {name} ({platform_of(device)['model']}){which}."))
    for limit in finding.limits:
        print(printable(f"Note: {limit}."))
    print(printable(f"This device {outcome}: {finding.reason}."))
    return code


def _device(wanted: str | None, record: Record) -> torch.device:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    known = {name.lower(): one for one in gpus for name in (str(one), name_of(one))} | {"cpu": torch.device("cpu")}
    if wanted is None:
        # A lost GPU must not pass as a good CPU, or as its neighbour.
        if (device := record.device or "").startswith("GPU-") and device.lower() not in known:
            if not gpus:
                raise ConfigurationError(
                    "The evidence is from a GPU, and PyTorch sees none. For the CPU: --device cpu."
                )
            if record.host in (socket.gethostname(), os.environ.get("SLURMD_NODENAME", "")):
                raise ConfigurationError(
                    f"The evidence is from this host, but PyTorch does not see {printable(device)}. "
                    "To try another device, name it with --device."
                )
        return known.get((record.device or "").lower()) or known.get("cuda:0", known["cpu"])
    # Evidence tells the ranks of one CPU apart as cpu:0, cpu:1 and so on.
    name = "cpu" if wanted.lower().startswith("cpu:") else {"cuda": "cuda:0"}.get(wanted.lower(), wanted.lower())
    if name not in known:
        raise ConfigurationError(f"There is no device {wanted!r} here, only {listed(['cpu', *map(str, gpus)], 17)}.")
    return known[name]


def _described(record: Record) -> list[str]:
    platform = ", ".join(f"{key} {value}" for key, value in record.platform.items() if value)
    place = f"host {record.host}, device {record.device}" if record.device else "no single device"
    lines = [f"Evidence{' of a DRILL' * record.drill}: {record.time}, {place} ({platform}).", f"  {record.summary}"]
    if (found := record.differences) and found.elements:
        first = found.elements[0]
        lines.append(
            f"  {counted(found.count, 'element')} of {found.dtype} differed. The first, at {first.index}, was "
            f"{first.wrong} for {first.right} (bit{'s' * (len(first.bits) > 1)} {listed(map(str, first.bits), 8)})."
        )
    return lines
