"""python -m benchmarks.gpu_report

Runs the CUDA tests, then measures protection on a Llama of 1.1B parameters with random weights, in bf16. It needs no
network and ends within ten minutes. Without a GPU it runs at a small size on the CPU, which shows only that it works.
Exits with 1 if a row failed.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import json
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from dataclasses import replace
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.gpu_rows import ROWS, SIZES, Size
from benchmarks.setups import hardware
from lightning_llmft import LLMFTWarning

FORMAT_VERSION = 1
_PACKAGES = ("lightning-llmft", "torch", "triton", "lightning", "transformers", "peft", "accelerate")


def serve(connection: Connection, size: Size, folder: Path) -> None:
    """Measures the rows that it is sent, and answers with updates to their results."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic algorithms need it from the start
    os.environ["HF_HUB_OFFLINE"] = "1"
    while True:
        name, figures = connection.recv(), {}
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", LLMFTWarning)
                for found in ROWS[name].measure(size, folder):
                    figures |= found
                    connection.send({"figures": figures})
            ending = {"status": "ok"}
        except Exception as error:
            ending = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
            ending["traceback"] = traceback.format_exc()
        # A fallback, such as that from Triton, changes what the figures mean.
        ours = dict.fromkeys(str(one.message) for one in caught if issubclass(one.category, LLMFTWarning))
        connection.send(ending | {"warnings": list(ours)})
        gc.collect()
        torch.cuda.empty_cache()


class Worker:
    """A process for the rows. It is replaced after a failure, which may have been a hang or left CUDA unusable."""

    def __init__(self, size: Size, folder: Path) -> None:
        self._arguments = size, folder
        self._process: Any = None

    def measure(self, name: str, seconds: float) -> dict[str, Any]:
        started, result = time.monotonic(), {"status": None, "figures": {}}
        if self._process is None:
            self._start()
        try:
            self._connection.send(name)
            while result["status"] is None:
                if self._connection.poll(max(0.0, started + seconds - time.monotonic())):
                    result |= self._connection.recv()
                else:
                    result |= {"status": "failed", "error": f"it did not end within its {seconds:.0f} s"}
        except (EOFError, ConnectionError):
            self._process.join(5)
            result |= {"status": "failed", "error": f"its process ended with exit code {self._process.exitcode}"}
        if result["status"] == "failed":
            self.close()
        return result | {"seconds": time.monotonic() - started}

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, *self._arguments))
        self._process.start()
        theirs.close()

    def close(self) -> None:
        if self._process is None:
            return
        children = psutil.Process(self._process.pid).children(recursive=True) if self._process.is_alive() else []
        for process in (self._process, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join(10)
        self._connection.close()
        self._process = None


def _cell(value: object) -> str:
    if isinstance(value, list):
        return "; ".join(map(_cell, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return " ".join(str(value).split()).replace("|", "\\|")


def table(report: dict[str, Any]) -> str:
    lines = [f"{report['model']}. {report['hardware']}.", "", "| Row | Figure | Value |", "|---|---|---|"]
    for name, result in report["rows"].items():
        outcome = "ok" if result["status"] == "ok" else f"**FAILED**: {_cell(result['error'])[:400]}"
        lines.append(f"| **{name}** | {result['seconds']:.0f} s | {outcome} |")
        notes = [("warning", warning) for warning in result.get("warnings", ())]
        lines += [f"| | {figure} | {_cell(value)} |" for figure, value in (*result["figures"].items(), *notes)]
    return "\n".join(lines) + "\n"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=list(SIZES), help="by default 1b on a GPU, and small on a CPU")
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=550, help="for all rows together")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report"), help="the folder for the files")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no CUDA device")
    if not 0 < options.seconds <= 86_400:
        parser.error(f"--seconds must be above 0 and at most a day's, got {options.seconds}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")

    size = SIZES[options.size or ("1b" if options.device == "cuda" else "small")]
    size = replace(size, full=replace(size.full, device=options.device, dtype=torch.bfloat16))
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": hardware(options.device),
        "packages": {package: _version(package) for package in _PACKAGES},
        "model": str(size.full),
        "rows": {},
    }
    deadline, waiting = time.monotonic() + options.seconds, list(dict.fromkeys(options.rows))
    with contextlib.closing(Worker(size, options.out.resolve())) as worker:
        while waiting:
            # Time that a row leaves goes to those after it.
            share = ROWS[waiting[0]].share / sum(ROWS[name].share for name in waiting)
            name = waiting.pop(0)
            result = report["rows"][name] = worker.measure(name, share * (deadline - time.monotonic()))
            print(f"{name}: {result['status']} after {result['seconds']:.0f} s", file=sys.stderr, flush=True)
            # After each row, since a borrowed machine may be taken away.
            (options.out / "report.json").write_text(json.dumps(report, indent=2) + "\n")
            (options.out / "report.md").write_text(table(report), encoding="utf-8")
    print(f"{table(report)}\nWritten to {options.out / 'report.json'} and report.md.")
    return int(any(result["status"] != "ok" for result in report["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
