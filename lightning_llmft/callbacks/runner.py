"""The callbacks outside Lightning, where nobody calls their hooks or saves their state."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from lightning_llmft import run_notes
from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.base import LLMFTCallback, require_same_on_all_ranks
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.fault_injector import FaultInjector
from lightning_llmft.callbacks.inspection import Inspection
from lightning_llmft.callbacks.io_profiler import IOProfiler
from lightning_llmft.errors import ConfigurationError, LLMFTWarning, UnrecoverableFault, UnsupportedSetup
from lightning_llmft.integrations import runtimes
from lightning_llmft.integrations.host import warn_of_refused_checkpoint
from lightning_llmft.integrations.parts import Parts, only_one
from lightning_llmft.integrations.reporter import EventLog
from lightning_llmft.integrations.session import Session
from lightning_llmft.integrations.stepped import SteppedLoop
from lightning_llmft.io.recording import Recording
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.recovery.checkpoints import seal_checkpoint

STATE_VERSION = 1
L = TypeVar("L", bound=SteppedLoop)


class CallbackRunner(Generic[L]):
    """The loop starts with the first micro-batch, when the framework has set up and loaded everything.

    It starts afresh after a load or an error, since neither leaves anything to roll back to.
    """

    def __init__(
        self, owner: str, callbacks: Sequence[Any], others: Sequence[object], collectives: Collectives
    ) -> None:
        with Problems(owner) as problems:
            problems.list_of("callbacks", callbacks, LLMFTCallback, "lightning_llmft's callbacks")
        self.collectives = collectives
        require_same_on_all_ranks(callbacks, collectives)
        self._inspection = Inspection.if_asked()
        given = self._inspection.callbacks(callbacks) if self._inspection else list(callbacks)
        for callback in given:  # which grows by the defaults that they need
            if (needed := callback._NEEDS) and only_one(given, needed) is None:
                given.append(needed())
        self._injector, self._profiler = only_one(given, FaultInjector), only_one(given, IOProfiler)
        self._detector, self._parts = only_one(given, FaultDetector), Parts.among(given, list(others))
        self.observers = self._parts.observers if self._parts else []
        self._callbacks: list[LLMFTCallback] = [callback for callback in given if callback is not self._profiler]
        self._recording: tuple[Recording, Callable[[bool], None]] | None = None
        self.loop: L | None = None
        self._exits = ExitStack()
        self.has_started = self.has_failed = self._is_spoilt = False
        self.reset()

    @property
    def step(self) -> int:
        return self.loop.step if self.loop else self._step

    def reset(self) -> None:
        self._step, self._is_spoilt, self._damage = 0, False, ""
        for callback in self._callbacks:
            callback._reset()

    @contextmanager
    def running(self, make_loop: Callable[[], L]) -> Iterator[L]:
        if self.has_failed and not self.collectives.all_come(runtimes.PATIENCE):
            raise UnsupportedSetup(
                f"Rank {self.collectives.rank} went on after an error that other ranks did not have. The callbacks "
                "can start afresh only on all ranks together, so let such an error end the job, and restart it."
            )
        if self._damage:
            raise UnrecoverableFault(self._damage, None)
        self.has_failed = False
        try:
            loop = self.loop or self._start(make_loop())
            if self._inspection:
                self._inspection.before_batch(loop.state.model, loop.step, self.collectives, loop.planned_steps)
            yield loop
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        """Whether the state may be saved outlasts the loop."""
        engine, self.has_failed = self.loop.engine if self.loop else None, True
        try:
            if engine:
                engine.abort(error)
        finally:
            self._is_spoilt |= engine is not None and not engine.health.is_good
            if engine and engine.policy.recovers:
                self._damage = engine.damage_after_error
            self.stop()

    def _start(self, loop: L) -> L:
        self.loop, exits, detector = loop, self._exits, self._detector
        if self._inspection:
            loop.folder = loop.root = run_notes.scratch()
            exits.enter_context(
                run_notes.protecting(self.collectives.rank)
            )  # or the bare run is taken for another loop
        loop.install(exits)
        loop.on_step, loop.on_error = self._count_step, self.fail
        if self._is_spoilt:
            message = "Training goes on from a state that an error has left half-updated or damaged."
            warnings.warn(message, LLMFTWarning, stacklevel=2)
        self.has_started, self._is_spoilt = True, False
        if self._injector:
            log = EventLog(loop, detector.event_log if detector else None)
            state = loop.state
            loop.injection = self._injector._install(
                state.model, state.optimizers, loop.parallelism, loop.collectives, log, exits
            )
        if self._parts:
            Session(loop, self._parts, exits)
        return loop

    def start_profile(self) -> None:
        """It outlasts loads and errors."""
        self._recording = self._profiler._start(self.collectives) if self._profiler else None

    def _count_step(self) -> None:
        if self._recording:
            self._recording[0].steps += 1

    def count_unguarded_step(self) -> None:
        self._step += 1
        self._count_step()

    def end_profile(self, *, together: bool = False) -> None:
        if self._recording:
            self._recording[1](together)

    def stop(self) -> None:
        """Takes off every hook and wrapper. It needs no other rank."""
        self._step, self.loop = self.step, None
        self._exits.close()

    def verify(self) -> bool:
        if (loop := self.loop) is None:
            return not self._is_spoilt
        with self.running(lambda: loop):
            return loop.verify()

    def finish(self) -> None:
        """A normal end, on every rank."""
        if self._inspection and self.loop:
            self._inspection.end_early()
        if self.loop:
            self.verify()
            if self._injector:
                self._injector._share_flips(self.collectives)
            self.end_profile(together=True)
            self.leave()

    def leave(self) -> None:
        """An end at which the other ranks may be gone."""
        try:
            if self._injector:
                self._injector._warn_of_missed(self.step)
        finally:
            self.stop()
            self.end_profile()

    # What the framework's checkpoints need.

    def may_save(self, path: object) -> bool:
        # A step that saves has done so the first time.
        if self._inspection or (self.loop and self.loop.is_reexecuting):
            return False
        if not (is_good := self.verify()):
            warn_of_refused_checkpoint(path)
        return is_good

    def shared_state(self) -> dict[str, Any]:
        if self._injector:
            self._injector._share_flips(self.collectives)
        return self.state()

    def seal(self, path: Path, *, weights_only: bool) -> None:
        seal_checkpoint(path, self.step, self.collectives, weights_only=weights_only)
        if self.loop:
            self.loop.checkpoints.note(path, self.step)

    def state(self) -> dict[str, Any]:
        callbacks = {callback.state_key: callback.state_dict() for callback in self._callbacks}
        return {"version": STATE_VERSION, "global_step": self.step, "callbacks": callbacks}

    def load_state(self, state: dict[str, Any] | None) -> None:
        """``None`` stands for a checkpoint that was made without the callbacks."""
        self.stop()
        self._is_spoilt, self._damage = False, ""
        if state is None:
            return
        if not isinstance(state, dict) or state.get("version") != STATE_VERSION:
            found = state.get("version") if isinstance(state, dict) else None
            raise ConfigurationError(
                f"The checkpoint holds lightning_llmft state of version {found!r}, and this release reads version "
                f"{STATE_VERSION}. Upgrade lightning-llmft."
            )
        self.reset()
        self._step = state["global_step"]
        for callback in self._callbacks:
            if callback.state_key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][callback.state_key])

    def note_unverified(self, path: object) -> None:
        if self._detector and self.collectives.rank == 0:
            self._detector._note_unverified(path)
