"""A protected optimizer step, top to bottom. A framework's adapter calls in, and alarms go to a policy."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from lightning_llmft.engine.between_steps import BetweenSteps, Opening
from lightning_llmft.engine.consensus import Consensus
from lightning_llmft.engine.events import Stop
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.policy import AlarmPolicy, StepDown, Trouble, Unrepeatable
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.stages import Interrupted, Stages
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateChecksums, StateVerifier
from lightning_llmft.errors import LLMFTError
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.devices import is_lost, is_out_of_memory
from lightning_llmft.text import listed


@dataclass(eq=False)
class Engine:
    """A clean step scans the state before and after its update, bounds that update, and waits for the device once."""

    _loop: Loop
    _sink: Sink
    _probes: Probes
    _verifier: StateVerifier
    health: Health
    _monitor: Monitor
    consensus: Consensus
    _between_steps: BetweenSteps
    policy: AlarmPolicy
    updates: UpdateCheck

    def __post_init__(self) -> None:
        self.in_micro_batch = False
        self.damage_after_error = ""
        self._has_begun = self._is_busy = self._has_halted = False
        self._step = 0
        self._applied: StepStats | None = None
        self._interrupted: Attempt | None = None
        self._before_updates: StateChecksums | None = None

    @property
    def is_at_rest(self) -> bool:
        """Whether the loop is between micro-batches, with nothing being checked or repaired."""
        return not (self.in_micro_batch or self._is_busy)

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any = None) -> None:
        with self._working("llmft.begin"):
            self._loop.parallelism.reshard()
            if self._has_begun:
                self._resume()
            else:
                self._verifier.accept()
                self._probes.find_layers()
                self.consensus.begin()
                self._has_begun = True
            if self.policy.is_cautious:
                self.policy.review()
            if self.policy.wants_verified_state() and not self._verifier.is_complete:
                self._verify()
            self._monitor.sampling.begin_micro_batch()
            self.policy.begin_micro_batch(batch, label, adds_to_gradients=adds_to_gradients, context=context)
        self.in_micro_batch, self._step, self._applied = True, self._loop.step, None
        self.updates.watch()
        self._probes.attach()

    def _resume(self) -> None:
        """Takes over from whatever ran since the last micro-batch."""
        opening, touched = self._between_steps.opening, self._verifier.touched()
        if opening or touched:
            self._probes.find_layers()
            self.policy.after_user_code()
        must_look = opening is Opening.VERIFIED or (opening and self._verifier.is_wary)
        if touched or must_look or self.policy.wants_verified_state():
            self._verify(touched)
        else:
            self._between_steps.close_untouched()

    def before_gradient_hooks(self) -> None:
        self._probes.note_raw_gradients()

    def after_backward(self, loss: Tensor | None, completes_window: bool) -> bool:
        """Returns whether the update may go ahead."""
        self._probes.note_loss(loss)
        self.policy.end_pass(is_dropped=loss is None)
        return not completes_window or self._judge()

    def _judge(self, attempt: Attempt | None = None) -> bool:
        with self._working("llmft.verdict"):
            self._probes.detach()
            attempt = attempt or self._monitor.observe(complete=False)
            self._applied = attempt.stats
            self._read_late_edits()
            self._applied = self.policy.judge(attempt)
            self._between_steps.note_others_edits()
            self.updates.thorough = self._probes.operators.is_on
        if (check := self._probes.recomputation) and check.errors:  # recovery has stepped down meanwhile
            raise CheckpointError(*check.errors.values())
        return self._applied is not None

    def judge_stage(self, stages: Stages) -> bool:
        """Takes the place of ``after_backward`` in a step that applies its own updates. It may be ``Interrupted``."""
        self.policy.end_pass(is_dropped=False)
        with self._working("llmft.verdict"):
            attempt = self._interrupted = stages.observe(complete=False)
        return self._judge(attempt)

    def judge_again(self) -> None:
        """Goes on with the verdict, now that the step's code has been left."""
        self._judge(self._interrupted)

    def run_once_more(self, lead_up: Callable[[], None] | None) -> None:
        """The open micro-batch begins anew, after ``lead_up`` has restored what it began with."""
        if lead_up:
            with self._working("llmft.verdict"):
                lead_up()
        self.updates.watch()
        self._probes.attach()

    def note_stages(self, applied: StepStats | None, before: StateChecksums | None) -> None:
        """The step's updates as a whole: their gradients, and the state before them if a later one was accepted."""
        self._applied, self._before_updates = applied, before

    def after_error(self, error: Exception, completes_window: bool) -> bool | None:
        """Takes the place of ``after_backward`` for a pass that has raised. ``None`` if the error stands."""
        if not self._may_retry(error):
            return None
        attempt = None
        with self._working("llmft.retry"):
            self._probes.detach()
            self._loop.parallelism.reshard()
            self._read_late_edits()
            attempt = self.policy.retry_pass(error)
        if attempt is None:
            return None
        if completes_window:
            return self._judge(attempt)
        self.consensus.damage += attempt.changed
        return True

    def retry_update(self, error: Exception) -> bool:
        """The update has raised. Returns whether it is done after all."""
        is_done = False
        if self._applied is not None and self._may_retry(error):
            with self._working("llmft.retry"):
                is_done = self.policy.retry_update(error)
        return is_done

    def _may_retry(self, error: Exception) -> bool:
        """Other ranks wait in a collective. Loops catch a lack of memory, and go on with less."""
        is_final = isinstance(error, LLMFTError | CheckpointError) or is_out_of_memory(error)
        collectives = self._loop.collectives
        return collectives.is_alone and not (is_final or self._has_halted or is_lost(collectives.device))

    def abort(self, error: BaseException) -> None:
        """``error`` is leaving the loop. Afterwards ``health`` says whether the state may be saved."""
        was_running, self.in_micro_batch = self.in_micro_batch, False
        if isinstance(error, LLMFTError) or not self._has_begun:
            self._has_halted |= was_running
            return
        if is_lost(self._loop.collectives.device):
            self._has_halted = True
            self.health.damage()
            self._probes.abandon()
            self.policy.salvage(error)
        elif was_running and self.health.is_good:
            self._has_halted = True
            self._probes.detach()
            self._loop.parallelism.reshard()
            self._check_after(error)

    def _check_after(self, error: BaseException) -> None:
        changed = self.consensus.damage + self._verifier.start_check().result()
        slots = self._loop.state.slots()
        # The first passes show which buffers the recipe updates.
        is_own = self._verifier.is_new
        if changed := [name for name in changed if name in slots and not (is_own and slots[name].kind == "buffer")]:
            self.health.damage()
            cause = f"{listed(changed)} changed in step {self._step}, which did not end"
        elif (late := self._monitor.late_alarm()) and late.kind == "update":
            self.health.damage()
            cause = f"in step {late.step}, {late.reason}"
        else:
            return
        message = f"{cause}. This state must not be saved; resume from an earlier checkpoint."
        error.add_note(f"llmft: {message}")
        self.damage_after_error = message
        self._sink.event(Stop(message, None, message=message))

    def end_micro_batch(self, *, ends_step: bool, user_code_follows: bool, repeatable: bool = True) -> None:
        """Not ``repeatable`` if user code has run since the update, so that the checksums may hold its edits."""
        self.in_micro_batch = False
        with self._working("llmft.end"):
            self._probes.detach()
            self._loop.parallelism.reshard()
            if ends_step:
                self._accept_update(repeatable)
            else:
                self._verifier.note_versions()  # a pass may write too, as running statistics do
            self.policy.end_micro_batch(ends_step=ends_step, repeatable=repeatable)
            opening = Opening.AFTER_UPDATE if ends_step else Opening.UNSCANNED
            is_urgent = self._monitor.has_rise or self.updates.has_failed_within
            if not ends_step and (self._monitor.has_rise or (user_code_follows and self._verifier.is_wary)):
                self._verify()
                opening = Opening.VERIFIED
            elif ends_step and (user_code_follows or is_urgent) and self._loop.collectives.is_alone:
                self.policy.review()  # a second wait, since no rollback can take back what user code has seen
            if self.policy.is_cautious:
                self.policy.review()
            if user_code_follows:
                self._hand_over(opening)

    def _accept_update(self, repeatable: bool) -> None:
        before, self._before_updates = self._before_updates or self._verifier.accepted, None
        after = self._verifier.accept(complete=False)
        self.updates.finish_live(self._step, after)
        self._count_step(self._applied)
        if self._applied is None:
            return
        self.consensus.replicas.updates += self._applied.is_finite
        if self._applied.is_overflow:
            self._sink.count("scaler_overflows")
        self._monitor.count_idle(self._step, self._applied)
        self._monitor.note_update(self._step, before, after, self._applied)
        # Running that step again would undo any edit within it.
        while not repeatable and (late := self._monitor.late_alarm()):
            self._monitor.dismiss(late)
            self._between_steps.announce(late)
        self._monitor.watch_loss(self._step, self._applied)

    def end_without_update(self) -> None:
        """The loop has left out the update, so all since the verdict was user code."""
        self.in_micro_batch = False
        with self._working("llmft.end"):
            self._loop.parallelism.reshard()
            self._verifier.accept_as_checked()
            self._count_step(None)
            self.policy.end_micro_batch(ends_step=True, repeatable=False)
            self._hand_over(Opening.VERIFIED)

    def _count_step(self, applied: StepStats | None) -> None:
        parallelism = self._loop.parallelism
        self._probes.clear()
        self._sink.count("steps")
        loss = None if applied is None else applied.job.loss if applied.job else applied.loss
        is_checked = self._monitor.sampling.is_checked and self._probes.operators.is_possible
        self._sink.end_step(self._step, loss, is_checked=is_checked)
        self._verifier.end_step(wrapper_holds_views=bool(parallelism.fsdp1 or parallelism.fsdp2))
        self.consensus.end_step()

    def _hand_over(self, opening: Opening) -> None:
        self._between_steps.open(opening)
        self.policy.before_user_code(thorough=opening is Opening.VERIFIED)

    def verify(self, *, user_code_follows: bool, only_reads: bool = False) -> bool:
        """To be called before the state leaves the loop, as a metric or a file. Returns whether it is good.

        Every rank must call it. If the code that follows ``only_reads`` as a rule, a change without a trace is a fault.
        """
        if self._has_begun and self.is_at_rest and not self._has_halted:
            with self._working("llmft.verify"):
                self._loop.parallelism.reshard()
                was_open, touched = self._between_steps.opening, self._verifier.touched()
                if was_open or touched:
                    self._probes.find_layers()
                    self.policy.after_user_code()
                self._verify(touched)
                if not self._loop.collectives.is_alone:
                    self.policy.review()
                if user_code_follows or was_open:
                    is_traced = only_reads and not self._verifier.is_wary
                    self._hand_over(Opening.UNSCANNED if is_traced else Opening.VERIFIED)
        return self.health.is_good

    def _verify(self, touched: list[str] | None = None) -> None:
        """Checks all of the state. With other ranks, what this finds waits for their next meeting."""
        self._read_late_edits()
        if self._between_steps.opening or touched:
            before, changes = self._verifier.accepted, self._between_steps.close(touched or [])
            self.policy.note_changes(changes)
            if changes.edits:
                self._between_steps.keep(changes.edits, before)
        else:
            self.consensus.damage += self._verifier.start_check().result()
        if self._loop.collectives.is_alone:
            self.policy.review()

    def _read_late_edits(self) -> None:
        edits, damage = self._between_steps.read_late()
        self.consensus.damage += damage
        if edits:
            self.consensus.damage += self._verifier.start_check().result()
            self.policy.note_late_edits(edits)
            self._between_steps.keep(edits, self._verifier.accepted)

    def close(self) -> None:
        self._probes.close()
        self.updates.close()
        self._verifier.close()
        self.policy.close()

    @contextmanager
    def _working(self, phase: str) -> Iterator[None]:
        started, self._is_busy = time.perf_counter(), True
        try:
            # A range costs two operator calls even when nobody profiles.
            with torch.profiler.record_function(phase) if torch.autograd._profiler_enabled() else nullcontext():
                yield
        except StepDown as order:
            self.policy.close()
            self.policy, self._between_steps.opening = order.successor, None
            self._verifier.accept()
            self.health.overrule()
        except (Unrepeatable, Trouble) as cause:
            self._has_halted = True
            self.policy.give_up(cause)
        except Interrupted:
            raise
        except BaseException:
            self._has_halted = True
            raise
        finally:
            self._is_busy = False
            self._sink.count("seconds", time.perf_counter() - started)
