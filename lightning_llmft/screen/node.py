"""Screening a node: finding its devices, and testing all at once within a deadline. It never imports torch."""

import queue
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_llmft.screen.expected import Expectation, expected_gpus
from lightning_llmft.screen.messages import Order
from lightning_llmft.screen.outcome import Device, Outcome
from lightning_llmft.screen.peers import Peers
from lightning_llmft.screen.processes import Process, end_all
from lightning_llmft.text import counted

# SLURM kills a health check at 60. The rest is for the last round, for ending the processes and for Python's own start.
USUAL_SECONDS = 47.0
_GRACE_SECONDS = 5.0
# A burn-in does not wait for hours to report a hang.
_LONGEST_SILENCE = 300.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of the command."""

    devices: Sequence[str] = ()
    expect: int | None = None
    minutes: float | None = None
    drill: float | None = None
    evidence: Path | None = None


def screen(request: Request) -> Outcome:
    return _Screening(request).run()


def choose_devices(request: Request, inventory: dict[str, Any]) -> tuple[list[Device], list[str]]:
    """Those to test, and what is wrong with the node."""
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(inventory["gpus"])}
    cause = f" ({inventory['failure']})" if inventory["failure"] else ""
    if request.expect is not None:
        expected = Expectation(request.expect, "--expect")
    else:
        expected = Expectation(0, "--device") if request.devices else expected_gpus()
    problems = []
    if len(gpus) < expected.gpus:
        hint = " (on part of a node, pass --expect)" * (bool(gpus) and expected.source in ("the PCI bus", "/dev"))
        visible = f"{counted(len(gpus), 'GPU')} visible"
        problems.append(f"{visible}, but {expected.source} implies {expected.gpus}{cause}{hint}")
    names = request.devices or list(gpus) or ([] if problems else ["cpu"])
    absent = [name for name in names if name.startswith("cuda") and name not in gpus]
    problems += [f"{name} is not visible{cause}" for name in absent]
    return [Device(name, **gpus.get(name, {})) for name in names if name not in absent], problems


class _Screening:
    """The first process also says which devices there are, so a node with one imports torch only once."""

    def __init__(self, request: Request) -> None:
        self._request, self._began = request, time.monotonic()
        self._stop_at = self._began + (60 * request.minutes if request.minutes else USUAL_SECONDS)
        self._outcome = Outcome(seed=secrets.randbits(31), drill=request.drill)
        self._inbox: queue.Queue[tuple[Process, dict[str, Any]]] = queue.Queue()
        self._started: list[Process] = []
        self._running: dict[Process, Device | None] = {}
        self._peers: dict[str, Peers] = {}
        self._gpu_count = 0

    def run(self) -> Outcome:
        try:
            self._start()
            self._listen()
        except KeyboardInterrupt:
            for process in list(self._running):
                self._drop(process, "was interrupted")
        finally:
            end_all(self._started)
        for peers in self._peers.values():
            peers.judge()
        self._outcome.seconds = time.monotonic() - self._began
        return self._outcome

    def _start(self) -> Process:
        self._started.append(process := Process(self._inbox))
        self._running[process] = None
        return process

    def _listen(self) -> None:
        while self._running:
            try:
                process, message = self._inbox.get(timeout=0.2)
            except queue.Empty:
                pass
            else:
                if process in self._running:
                    self._hear(process, message)
            now = time.monotonic()
            for process in list(self._running):
                if now > self._stop_at + _GRACE_SECONDS or now > process.heard_at + _LONGEST_SILENCE:
                    self._drop(process, f"had not ended after {now - self._began:.0f} s, so it hangs or is too slow")

    def _hear(self, process: Process, message: dict[str, Any]) -> None:
        device, kind = self._running[process], message["kind"]
        if kind == "exit":
            self._drop(process, message["text"])
        elif device is None:
            self._hand_out(process, message)
        elif kind == "inventory":
            if device.uuid and device.uuid not in (gpu["uuid"] for gpu in message["gpus"]):
                self._drop(process, "no longer saw it")
            elif len(message["gpus"]) != self._gpu_count:  # its number may now be another's
                self._drop(process, "saw another number of GPUs than the first did")
        else:
            device.hear(message)
            if kind == "round":
                self._peers[device.model].hear(device, message)
            elif kind in ("done", "trouble"):
                self._drop(process, "ended")

    def _hand_out(self, first: Process, inventory: dict[str, Any]) -> None:
        request, outcome = self._request, self._outcome
        outcome.devices, outcome.problems = choose_devices(request, inventory)
        outcome.torch, self._gpu_count = inventory["torch"], len(inventory["gpus"])
        del self._running[first]
        for place, device in enumerate(outcome.devices):
            alike = [one for one in outcome.devices if one.model == device.model]
            self._peers.setdefault(device.model, Peers(alike))
            self._running[process := self._start() if place else first] = device
            order = Order(
                device=device.name,
                seed=outcome.seed,
                stop_at=self._stop_at,
                is_burn_in=request.minutes is not None,
                has_peers=len(alike) > 1,
                drill=request.drill,
                evidence=None if request.evidence is None else str(request.evidence),
            )
            process.give(order)

    def _drop(self, process: Process, ending: str) -> None:
        process.kill()
        if (device := self._running.pop(process)) is None:
            self._outcome.problems.append(f"the process that looks for devices {ending}")
            return
        self._peers[device.model].leave(device)
        if not (device.is_done or device.trouble or device.proof):
            device.trouble = f"its process {ending}"
