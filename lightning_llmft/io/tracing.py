"""Runs a command plainly and under each installed tool."""

import ctypes.util
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from lightning_llmft.arguments import file_errors
from lightning_llmft.errors import LLMFTError
from lightning_llmft.io.schema import FOLDER_VARIABLE
from lightning_llmft.io.strace import TRACED

MANIFEST_NAME = "trace.json"
MANIFEST_FORMAT, MANIFEST_VERSION = "lightning-llmft io trace", 1
TOOLS = ("dftracer", "strace", "darshan")
HOW_TO_INSTALL = {
    "dftracer": 'in a clone of the project, run: pip install ".[io]"',
    "strace": "install your system's strace package",
    "darshan": "name its runtime's libdarshan.so in DARSHAN_LIBRARY",
}


def locate(tool: str) -> str | None:
    """Its program, or the library to preload."""
    if tool == "strace":
        return shutil.which("strace")
    if tool == "darshan":
        return os.environ.get("DARSHAN_LIBRARY") or ctypes.util.find_library("darshan")
    spec = find_spec("dftracer")
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    return next((str(found) for folder in folders for found in folder.glob("lib*/libdftracer_preload.so")), None)


def _launch(tool: str, folder: Path) -> tuple[list[str], dict[str, str]]:
    """The words before the command, and its further environment."""
    if tool == "profiler" or (found := locate(tool)) is None:
        return [], {}
    if tool == "strace":
        options = ["-f", "-y", "-T", "-ttt", "-s", "0", "-q", "--seccomp-bpf", "-e", f"trace={TRACED}"]
        return [found, *options, "-o", str(folder / "strace.txt"), "--"], {}
    preload = {"LD_PRELOAD": f"{found} {os.environ.get('LD_PRELOAD', '')}".strip()}
    if tool == "darshan":
        # A runtime that was built without a log path of its own looks in one of these.
        places = dict.fromkeys(("DARSHAN_LOGPATH", "DARSHAN_LOG_DIR_PATH"), str(folder))
        # Others want a folder for today.
        (folder / "{}/{}/{}".format(*time.localtime()[:3])).mkdir(parents=True)
        return [], preload | places | {"DARSHAN_ENABLE_NONMPI": "1"}
    settings = {"ENABLE": "1", "INIT": "PRELOAD", "INC_METADATA": "1", "DATA_DIR": "all", "LOG_FILE": f"{folder}/trace"}
    return [], preload | {f"DFTRACER_{name}": value for name, value in settings.items()}


def trace(command: list[str], tools: list[str], repeats: int, out: Path, say: Callable[[str], None]) -> None:
    """Fills ``out``. Its list of runs is written after each, so that an interrupted trace can be reported on."""
    runs: list[dict[str, object]] = []
    order = ["profiler", *tools]
    for repeat in range(repeats):
        # Whoever runs first warms the caches for the others.
        for tool in order[repeat % len(order) :] + order[: repeat % len(order)]:
            say(f"run {repeat + 1} of {repeats}, {'without a tracer' if tool == 'profiler' else f'under {tool}'}")
            (folder := out.resolve() / f"{tool}-{repeat + 1}").mkdir()
            seconds, status = run_once(command, tool, folder)
            runs.append({"tool": tool, "folder": folder.name, "seconds": seconds, "status": status})
            manifest = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, "command": command, "runs": runs}
            (out / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1) + "\n")
            if status and tool == "profiler":
                raise LLMFTError(f"The command ended with status {status}, so no more runs were made.")
            if status:
                say(f"under {tool} the command ended with status {status}. The report will leave that run out.")


def run_once(command: list[str], tool: str, folder: Path) -> tuple[float, int]:
    (prefix, variables), started = _launch(tool, folder), time.perf_counter()
    environment = os.environ | variables | {FOLDER_VARIABLE: str(folder)}
    with file_errors(f"Cannot run {command[0]!r}"):
        status = subprocess.run([*prefix, *command], env=environment).returncode
    return time.perf_counter() - started, status
