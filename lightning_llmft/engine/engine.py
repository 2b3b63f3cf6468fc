"""The life of a protected optimizer step. An adapter calls in; alarms go to a watcher or a recoverer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_llmft.detection.jumps import find_jump
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.recoverer import Recoverer, RecoveryAbandoned
from lightning_llmft.engine.watcher import Watcher
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import Alarm
from lightning_llmft.text import counted, listed


class Engine:
    """Judges changes to the state by *when* they happened.

    Between two micro-batches lies a gap. It is *open* once user code may have run in it; a change is then the
    user's edit. Any other change outside an update is a fault.
    """

    def __init__(self, monitor: Monitor, responder: Watcher) -> None:
        self._monitor = monitor
        self._loop, self._sink, self._guard = monitor.loop, monitor.sink, monitor.guard
        self.responder = responder
        self.council = responder.council
        self.in_micro_batch = False
        self._sealed = False
        self._gap_is_open = False
        self._busy = False
        self._halted = False
        self._step = 0
        self._applied: StepStats | None = None
        self._edited: set[str] = set()

    @property
    def recovers(self) -> bool:
        return isinstance(self.responder, Recoverer)

    @property
    def is_trusted(self) -> bool:
        return self._guard.trusted

    @property
    def is_at_rest(self) -> bool:
        """Whether the loop is between micro-batches, with nothing being checked or repaired."""
        return not (self.in_micro_batch or self._busy)

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any = None) -> None:
        with self._working():
            self._loop.parallelism.reshard()
            if not self._sealed:
                self._monitor.probes.find_layers()
                self._guard.reseal()
                self.council.begin()
                self._sealed = True
            elif self._gap_is_open or self._guard.was_touched() or self.responder.wants_verified_state():
                self._verify()
            if self.responder.is_cautious:
                self.responder.review()
            self.responder.begin_micro_batch(batch, label, adds_to_gradients=adds_to_gradients, context=context)
        self._gap_is_open, self.in_micro_batch, self._step = False, True, self._loop.step
        self._monitor.probes.attach()

    def after_backward(self, loss: Tensor | None, completes_window: bool) -> bool:
        """Returns whether the update may go ahead."""
        self._monitor.probes.note_loss(loss)
        if not completes_window:
            return True
        self._monitor.probes.detach()
        with self._working():
            attempt = self._monitor.observe()
            self._applied = attempt.reading
            self._applied = self.responder.judge(attempt)
            self._note_others_edits()
        return self._applied is not None

    def end_micro_batch(self, *, ends_step: bool, user_code_follows: bool, repeatable: bool = True) -> None:
        """Not ``repeatable`` if user code has run since the update, so that the seal may hold its edits."""
        self._monitor.probes.detach()
        self.in_micro_batch = False
        with self._working():
            self._loop.parallelism.reshard()
            if ends_step:
                self._seal_update(repeatable)
            elif self._guard.was_touched():  # by the pass itself, as running statistics are
                self._guard.note_versions(self._loop.state.slots())
            self.responder.end_micro_batch(ends_step=ends_step, repeatable=repeatable)
            if user_code_follows or self._monitor.has_rise:
                self._verify(just_sealed=ends_step)
            if self.responder.is_cautious:
                self.responder.review()
            if user_code_follows:
                self._open_gap()

    def end_without_update(self) -> None:
        """The loop has left out the update, so all since the verdict was a gap."""
        self.in_micro_batch = False
        with self._working():
            self._loop.parallelism.reshard()
            self._guard.seal_as_checked()
            self._count_step()
            self.responder.end_micro_batch(ends_step=True, repeatable=False)
            self._open_gap()

    def verify(self, *, user_code_follows: bool) -> bool:
        """To be called before the state leaves the loop, as a metric or a file. Returns whether it is good.

        Every rank must call it.
        """
        if self._sealed and self.is_at_rest and not self._halted:
            with self._working():
                was_open = self._gap_is_open
                self._loop.parallelism.reshard()
                self._verify()
                if not self._loop.collectives.is_alone:
                    self.responder.review()
                if user_code_follows or was_open:
                    self._open_gap()
        return self._guard.trusted

    def note_checkpoint(self, path: Path) -> None:
        self._monitor.note_checkpoint(path)

    def close(self) -> None:
        self._monitor.probes.detach()
        self._monitor.probes.clear()
        self.responder.close()

    def _count_step(self) -> None:
        self._monitor.probes.clear()
        self._sink.count("steps")
        self.council.has_edits = False
        self._monitor.blame.clear()

    def _seal_update(self, repeatable: bool) -> None:
        before, after = self._guard.seal, self._guard.reseal()
        self._count_step()
        if self._applied is None:
            return
        self.council.replicas.updates += self._applied.is_finite
        if self._applied.is_overflow:
            self._sink.count("scaler_overflows")
        self._monitor.note_update(self._step, before, after, self._applied)
        # Running that step again would undo any edit within it.
        if not repeatable and (jump := self._monitor.late_alarm()):
            self._monitor.dismiss(jump)
            self._announce_edit(jump)
        self._monitor.watch_loss(self._step, self._applied)

    def _open_gap(self) -> None:
        self._gap_is_open = True
        self.responder.open_gap()

    def _verify(self, *, just_sealed: bool = False) -> None:
        """With other ranks, what this finds waits for their next meeting."""
        if not just_sealed:
            if self._gap_is_open or self._guard.was_touched():
                self._close_gap()
            else:
                self.council.damage += self._guard.start_check()()
        if self._loop.collectives.is_alone:
            self.responder.review()

    def _note_others_edits(self) -> None:
        """Rank 0 reports for all, and may hold no part of what was edited."""
        if (ranks := self.council.editing_ranks) and not self.council.has_edits:
            message = f"step {self._step}: code between steps changed the state of {counted(ranks, 'other rank')}."
            self._sink.count("edits")
            self._sink.event("edit", None if "" in self._edited else message, tensors=[], count=0, ranks=ranks)
            self._edited.add("")

    def _close_gap(self) -> None:
        self._gap_is_open = False
        edits, flips = self._guard.check_gap()
        before = self._guard.seal
        self._monitor.probes.find_layers()
        self.responder.close_gap(edits, flips)
        if not edits:
            return
        step, self.council.has_edits = self._loop.step, True
        self._sink.count("edits")
        # An edit of the same tensors at every step is worth one line.
        new = [name for name in edits if name not in self._edited]
        self._edited.update(new)
        message = f"step {step}: code between steps changed {listed(new)}. Such edits are kept." if new else None
        self._sink.event("edit", message, tensors=edits[:20], count=len(edits))
        if jump := find_jump(step, before.sizes(), self._guard.reseal().sizes(), {}, learning_rate=1.0):
            self._announce_edit(jump)

    def _announce_edit(self, jump: Alarm) -> None:
        reason = f"{jump.reason}. That happened while user code ran, so it counts as an edit and is kept"
        self.council.announce(replace(jump, reason=reason))

    @contextmanager
    def _working(self) -> Iterator[None]:
        started, self._busy = time.perf_counter(), True
        try:
            yield
        except RecoveryAbandoned:
            self.responder.close()
            self.responder = Watcher(self._monitor, council=self.council)
            self._guard.reseal()
            self._guard.trusted = True
        except BaseException:
            self._halted = True
            raise
        finally:
            self._busy = False
            self._sink.count("seconds", time.perf_counter() - started)
