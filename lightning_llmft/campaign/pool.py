"""Worker processes on this machine.

The standard library's pools cannot time out one task, and lose all of them when one process dies.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from lightning_llmft.campaign.folder import Folder, encode
from lightning_llmft.campaign.plan import Plan
from lightning_llmft.errors import ConfigurationError, LLMFTError

Job = list[str]
Result = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Setup:
    plan: Plan
    out: Path
    directory: str  # where relative paths in the plan start
    import_from: list[str]  # where the plan's own modules may be


def send(connection: Connection, message: dict[str, Any]) -> None:
    connection.send_bytes(encode(message))


def receive(connection: Connection) -> dict[str, Any]:
    return json.loads(connection.recv_bytes())


class _Process:
    def __init__(self, setup: Setup, device: str) -> None:
        self.device = device
        self.units: Job | None = None  # what is left of its job
        self.current: tuple[str, float] | None = None  # the trial that it is in, and when that began
        self.connection, theirs = Pipe()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(setup.plan.threads)),
            "TOKENIZERS_PARALLELISM": "false",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONHASHSEED": "0",  # the order of a set may decide the order of a sum
        }
        with theirs, Folder(setup.out).log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "lightning_llmft.campaign.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=setup.directory,
                env=environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self.send(vars(setup) | {"plan": setup.plan.to_json(), "out": str(setup.out), "device": device})

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # its death shows when it is next read
            send(self.connection, message)

    def kill(self) -> int:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        self.process.communicate()
        return self.process.returncode


class Pool:
    def __init__(self, setup: Setup, size: int) -> None:
        self._setup = setup
        self._log = Folder(setup.out).log
        self.size = size
        self._processes: list[_Process] = []
        self._died_once: set[str] = set()
        self._returned: deque[Job] = deque()

    def warm_up(self) -> None:
        """A worker takes seconds to import PyTorch, which the second can spend while the first surveys."""
        while len(self._processes) < min(self.size, 2):
            self._start()

    def _start(self) -> _Process:
        taken = [process.device for process in self._processes]
        self._processes.append(_Process(self._setup, min(self._setup.plan.devices, key=taken.count)))
        return self._processes[-1]

    def run(self, jobs: Iterable[Job], timeout: float | None = None) -> Iterator[Result]:
        """Gives each unit's result, in any order. Raises if anything but a trial fails."""
        waiting = iter(jobs)
        while busy := self._hand_out(waiting):
            wait([process.connection for process in busy], timeout=0.5)
            for process in busy:
                yield from self._attend(process, timeout)

    def _hand_out(self, waiting: Iterator[Job]) -> list[_Process]:
        while len(busy := [process for process in self._processes if process.units is not None]) < self.size:
            if (job := self._returned.popleft() if self._returned else next(waiting, None)) is None:
                break
            process = next((process for process in self._processes if process.units is None), None) or self._start()
            process.units = list(job)
            process.send({"units": job})
        return busy

    def _attend(self, process: _Process, timeout: float | None) -> Iterator[Result]:
        assert process.units is not None
        alive = process.process.poll() is None
        while process.connection.poll():
            try:
                message = receive(process.connection)
            except (EOFError, OSError):
                alive = False
                break
            if "begin" in message:
                process.current = message["begin"], time.monotonic()
            elif "unit" in message:
                process.units.remove(message["unit"])
                process.current = None
                yield message["unit"], message["result"]
            else:
                yield from self._end_job(process, message)
                return
        if not alive:
            yield from self._bury(process)
        elif timeout and process.current and time.monotonic() - process.current[1] > timeout:
            self._remove(process)
            yield self._give_up_trial(process, "timed_out", "no result within the timeout")

    def _end_job(self, process: _Process, message: dict[str, Any]) -> Iterator[Result]:
        if "error" not in message:
            if process.units:
                raise LLMFTError(f"The recipe stopped its own fit before the step of {process.units[0]}.")
            process.units = None
            return
        if not process.current or message.get("before_fault"):
            if message["is_configuration"]:
                raise ConfigurationError(message["error"])
            place = f" (at {message['place']})" if message["place"] else ""
            raise LLMFTError(f"The recipe fails without any fault: {message['error']}{place}. See {self._log}.")
        if process.device != "cpu":  # after an error, a GPU may fail every later call of that process
            self._remove(process)
        yield self._give_up_trial(process, "crashed", message["error"])

    def _bury(self, process: _Process) -> Iterator[Result]:
        """The first death may be the machine's doing, such as a lack of memory, so the unit runs once more."""
        status = self._remove(process)
        if not process.units:
            return
        cause = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        unit = process.current[0] if process.current else process.units[0]
        if unit not in self._died_once:
            self._died_once.add(unit)
            self._returned.append(process.units)
        elif process.current:
            yield self._give_up_trial(process, "crashed", f"the worker {cause}")
        else:
            raise LLMFTError(f"A worker {cause} twice before any fault struck. Try fewer workers. See {self._log}.")

    def _give_up_trial(self, process: _Process, outcome: str, error: str) -> Result:
        assert process.current is not None and process.units is not None
        unit = process.current[0]
        if rest := [other for other in process.units if other != unit]:
            self._returned.append(rest)
        process.units = process.current = None
        return unit, {"outcome": outcome, "error": error}

    def _remove(self, process: _Process) -> int:
        self._processes.remove(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.process.wait(0.2)  # for the status of one that is on its way out
        return process.kill()

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()
