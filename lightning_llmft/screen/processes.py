"""The devices' processes, seen from outside. Nothing that one of them does can hold up the command."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from lightning_llmft.screen.messages import Order, decoded

# These would turn one format's work into another's.
_OVERRIDES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
_SECONDS_TO_DIE = 1.5


class Process:
    """Puts its messages on ``inbox``, and an ``exit`` last."""

    def __init__(self, inbox: "queue.Queue[tuple[Process, dict[str, Any]]]") -> None:
        variables = {name: value for name, value in os.environ.items() if name not in _OVERRIDES}
        # With -P it imports what this process would, and nothing from the folder that it was started in.
        variables |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        # It gets none of our pipes: whoever reads those would wait for a process that cannot be killed.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "lightning_llmft.screen.worker"],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        self.heard_at = time.monotonic()
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: "queue.Queue[tuple[Process, dict[str, Any]]]") -> None:
        assert self._child.stdout
        last_words = ""
        with self._child.stdout as pipe, open(pipe.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                if message := decoded(line):
                    self.heard_at, last_words = time.monotonic(), ""
                    inbox.put((self, message))
                else:
                    last_words = line.strip()[:200] or last_words
        code = self._child.wait()
        ending = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
        inbox.put((self, {"kind": "exit", "text": f"{ending}: {last_words}" if last_words else ending}))

    def give(self, order: Order) -> None:
        assert self._child.stdin
        with suppress(OSError), self._child.stdin as pipe:  # if it has ended, its `exit` says why
            pipe.write(json.dumps(asdict(order)).encode() + b"\n")

    def kill(self) -> None:
        assert self._child.stdin
        self._child.kill()
        self._child.stdin.close()

    def wait(self, until: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(max(until - time.monotonic(), 0.0))


def end_all(processes: list[Process]) -> None:
    """One that is stuck in the driver is left behind."""
    for process in processes:
        process.kill()
    until = time.monotonic() + _SECONDS_TO_DIE
    for process in processes:
        process.wait(until)
