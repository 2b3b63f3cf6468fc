"""The closed loop: from an alarm to a verdict, and from the verdict to an action."""

import functools
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lightning_llmft.engine import explain
from lightning_llmft.engine.attributes import AttributeWatch
from lightning_llmft.engine.council import Findings
from lightning_llmft.engine.edits import deliberate_edits, reconcile_edits
from lightning_llmft.engine.journal import Journal
from lightning_llmft.engine.monitor import Attempt, Monitor, checksum_alarm, divergence_alarm, non_finite_alarm
from lightning_llmft.engine.noise import Noise
from lightning_llmft.engine.recorder import Recorder
from lightning_llmft.engine.replay import Replay, self_test_failure
from lightning_llmft.engine.rerun import Rerunner, discard_step
from lightning_llmft.engine.rollback import Outcome, Rollback
from lightning_llmft.engine.second_opinion import SecondOpinion
from lightning_llmft.engine.verdicts import Verdicts
from lightning_llmft.engine.watcher import Watcher
from lightning_llmft.errors import LLMFTWarning, UnsupportedSetup
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import BEYOND_ROUND_OFF, Action, Alarm, Verdict
from lightning_llmft.recovery.side_state import SideStateKeeper
from lightning_llmft.recovery.snapshots import Snapshot, Snapshots
from lightning_llmft.recovery.stores import Store, open_store
from lightning_llmft.recovery.strikes import Strikes
from lightning_llmft.recovery.verdict import Evidence, decide
from lightning_llmft.text import listed

SKIP_WINDOW = 100


@dataclass(frozen=True, kw_only=True)
class RecoveryOptions:
    """See ``DualRecovery``."""

    audit_every: int | None
    snapshot_every: int
    snapshot_dir: Path | None
    max_host_bytes: int | None
    max_skips: int
    track: Sequence[object]
    warn_only: bool
    strike_log: Path
    max_strikes: int | None


class RecoveryAbandoned(Exception):
    """In place of a stop, when the user asked for a warning. The run goes on with detection alone."""


class Recoverer(Watcher):
    def __init__(self, monitor: Monitor, options: RecoveryOptions) -> None:
        super().__init__(monitor)
        self._options = options
        self._journal = journal = Journal()
        self._collectives = collectives = self.loop.collectives
        self._side = side = SideStateKeeper(self.loop.state.model, self.loop.sources, options.track, collectives.device)
        self.store: Store = collectives.together(
            functools.partial(open_store, options.snapshot_dir, options.max_host_bytes, collectives.neighbours())
        )
        self.snapshots = snapshots = Snapshots(self.loop.state, self.store, collectives)
        self._attributes = attributes = AttributeWatch(self.loop, self.sink, side)
        self.rerunner = rerunner = Rerunner(monitor, journal, side, attributes)
        self._noise = noise = Noise(self.loop, self.sink)
        self._recorder = Recorder(monitor, journal, snapshots, side, attributes, options.snapshot_every)
        self._replay = Replay(monitor, journal, snapshots, rerunner, noise)
        self._rollback = Rollback(monitor, journal, snapshots, rerunner, noise)
        self._second_opinion = SecondOpinion(monitor, journal, side, rerunner, noise)
        self.strikes = Strikes(options.strike_log, options.max_strikes, collectives)
        self._verdicts = Verdicts(monitor, self.strikes)
        self._skips: deque[int] = deque(maxlen=options.max_skips + 1)
        self._edits_recur = False

    @property
    def is_cautious(self) -> bool:
        """An edit would keep a fault that was not found before it. A step that follows an edit is no clean one."""
        return self._edits_recur

    def wants_verified_state(self) -> bool:
        return self._recorder.is_snapshot_due()

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None:
        self._snapshot_if_due()
        self._recorder.begin_micro_batch(batch, context, label, adds_to_gradients)
        if self.monitor.probes.own:
            self.monitor.probes.own.thorough = self._is_audit_due()

    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        self._recorder.end_micro_batch(ends_step)
        if ends_step:
            self._recorder.cut_off |= not repeatable or self._noise.has_just_settled
            self._rollback.end_step()
            if self._attributes.closely and self._noise.is_measured and repeatable:
                self._test_update()

    def open_gap(self) -> None:
        self._recorder.open_gap()

    def close_gap(self, edits: list[str], flips: list[str]) -> None:
        self._recorder.note_gap(edits, rollback_follows=bool(flips) or not self._collectives.is_alone)
        if not self._collectives.is_alone:
            if spoilt := [name for name in edits if name in self.council.damage]:
                self.guard.trusted = False
                self.council.failure = f"your code edited {listed(spoilt)}, which was damaged."
            self.council.damage += flips
            return
        if flips:
            self._verdicts.start_clock()
            self._repair(flips)
        if edits:
            # Now, not at the next step: a checkpoint in between may need a rollback.
            self._snapshot_if_due()

    def review(self) -> None:
        self._verdicts.start_clock()
        while (findings := self._confer(None)).concern_state:
            self._mend(findings)

    def close(self) -> None:
        self.snapshots.close()

    def judge(self, attempt: Attempt) -> StepStats | None:
        self._verdicts.start_clock()
        self.snapshots.finish_copies()
        self._attributes.learn()
        reading, skip = self._settle(attempt)
        self._edits_recur = not self._collectives.is_alone and self.council.editing_ranks > 0
        step = self._journal.current
        assert step is not None
        step.reading, step.skipped = reading, skip
        if skip:
            discard_step(self.monitor, step)
        return None if skip else reading

    def _is_audit_due(self) -> bool:
        every = self._options.audit_every
        due = not self._noise.is_measured or (every is not None and self.loop.step % every == 0)
        return due and not self._noise.is_settling

    def _confer(self, attempt: Attempt | None) -> Findings:
        recorder = self._recorder
        findings = self.council.confer(attempt, snapshot=recorder.is_unconfirmed, cut_off=recorder.cuts_off)
        recorder.settle(findings)
        return findings

    def _mend(self, findings: Findings) -> Attempt | None:
        """Answers the gravest finding about the state. The next meeting brings up what is left."""
        if findings.failure:
            self.guard.trusted = self._collectives.all(self.guard.trusted) and not (
                findings.changed or findings.diverged
            )
            self._give_up(f"step {self.loop.step}: {findings.failure}", None)
        if findings.changed:
            return self._repair(findings.changed)
        if findings.diverged:
            return self._reunite(findings.diverged)
        assert findings.late is not None
        self.monitor.dismiss(findings.late)
        return self._follow_up(findings.late)

    def _settle(self, attempt: Attempt) -> tuple[StepStats, bool]:
        """Every rollback ends in a new attempt, which is judged from the top like the first."""
        step, audit, was_measured = self.loop.step, self._is_audit_due(), self._noise.is_measured
        reported = examined = confirmed = asked = False
        while True:
            if (findings := self._confer(attempt)).concern_state:
                attempt = self._mend(findings) or attempt
                continue
            assert findings.reading is not None
            if not (findings.alarm or audit or findings.reading.is_overflow):
                break
            if (alarm := findings.alarm) and not reported:
                self.sink.alarm(alarm, show=False)
                reported = True
            suspect, vote = findings.reading, self._replay.vote(attempt, self._find_start_of_step)
            attempt = vote.attempt
            if attempt.changed:
                continue
            if faulty := vote.evidence.no_two_agree or vote.evidence.one_differs:
                confirmed = True
                if not alarm and not suspect.is_finite:  # it looked like a routine overflow
                    self.sink.alarm(alarm := self._overflow_alarm(suspect), show=False)
                self._conclude(step, alarm.reason if alarm else "a routine replay gave another result", vote.evidence)
                findings = self._confer(attempt)
            elif alarm and alarm.kind == "matmul":
                # A wrong product need not reach the gradients: its token may have no label.
                if not self._collectives.any(attempt.reading.mismatches):
                    faulty = confirmed = True
                    self.monitor.blame.note_ranks([alarm.rank or 0])
                    self._conclude(step, alarm.reason, Evidence(one_differs=True))
                findings = self._confer(attempt)
            if self._noise.is_measured and not was_measured:
                was_measured, attempt = True, self._second_opinion.self_test() or attempt
            if attempt.changed:
                continue
            if (alarm := findings.alarm) is None:
                break
            if alarm.kind == "matmul":
                self._settle_mismatch(alarm, attempt.reading)
                break
            if alarm.severe and alarm.rank is not None and not asked:
                asked, attempt = True, self._ask_others(alarm) or attempt
                if attempt.changed:
                    continue
            finite = alarm.kind != "non_finite"
            if not examined and (not finite or findings.is_extreme) and not self._noise.is_present:
                # A stuck fault is reproducible too, but it also spoils steps that were healthy.
                examined = True
                if (outcome := self._examine(alarm)) and outcome.attempt:
                    attempt = outcome.attempt
                    continue
            if not finite:
                self._skip(alarm, attempt.reading)
                return self._kept(attempt, findings), True
            if not faulty:
                self._conclude(step, alarm.reason, vote.evidence)
            break
        reading, features = self._kept(attempt, findings), findings.features
        assert features is not None
        self.monitor.accept(step, features, reading)
        if not confirmed:
            self.monitor.calibrate(step, features, reading, findings.alarm)
        return reading, False

    @staticmethod
    def _kept(attempt: Attempt, findings: Findings) -> StepStats:
        assert findings.reading is not None
        return replace(attempt.reading, job=findings.reading.job)

    def _overflow_alarm(self, suspect: StepStats) -> Alarm:
        ranks = self.monitor.blame.peek()
        return self._collectives.broadcast(non_finite_alarm(self.loop.step, suspect), ranks[0] if ranks else 0)

    def _settle_mismatch(self, alarm: Alarm, reading: StepStats) -> None:
        """A product missed its checksum in a replay too. No batch can cause that."""
        if alarm.score > BEYOND_ROUND_OFF:
            self.monitor.blame.note_ranks([alarm.rank or 0])
            self._conclude(alarm.step, alarm.reason, Evidence(product_stays_wrong=True))
        assert self.monitor.probes.products is not None
        self.monitor.probes.products.allow(list(reading.mismatches))

    def _ask_others(self, alarm: Alarm) -> Attempt | None:
        assert alarm.rank is not None
        is_stuck, attempt = self._second_opinion.ask(alarm.rank)
        if is_stuck:
            self.monitor.blame.note_ranks([alarm.rank])
            self._conclude(alarm.step, alarm.reason, Evidence(others_disagree=True))
        return attempt

    def _find_start_of_step(self) -> None:
        """An attribute that changed unnoticed is known only at the snapshot. Running from there recovers it."""
        if self._collectives.any(self._attributes.learn_late()):
            self._examine_from(None, self.loop.step, "earlier steps were run again for a replay")

    def _skip(self, alarm: Alarm, reading: StepStats) -> None:
        assert self._journal.current is not None
        labels = [micro_batch.label for micro_batch in self._journal.current.micro_batches]
        if len(labels) == len(reading.losses) and not np.isfinite(reading.losses).all():
            labels = [label for label, loss in zip(labels, reading.losses, strict=True) if not np.isfinite(loss)]
        labels = self._collectives.broadcast(labels, alarm.rank or 0)
        self._skips.append(alarm.step)
        recent = sum(step > alarm.step - SKIP_WINDOW for step in self._skips)
        evidence = Evidence(step_is_finite=False, skips_left=recent <= self._options.max_skips)
        reason = f"{alarm.reason} on {listed(labels)}"
        if not evidence.skips_left:
            reason += f", which makes {recent} such steps in the last {SKIP_WINDOW}, more than `max_skips`"
        self._conclude(alarm.step, reason, evidence)

    def _repair(self, names: list[str]) -> Attempt | None:
        step = self.loop.step
        outcome = self._rollback.run(None, names)
        self.adopt(outcome.own)
        faults = [name for name in names if name not in outcome.own]
        if faults or not self.guard.trusted or outcome.wrong_since is not None:
            alarm = self._located(checksum_alarm(step, faults or names))
            self.sink.alarm(alarm, show=False)
            self._conclude(step, alarm.reason, outcome.evidence, outcome)
        return outcome.attempt

    def _reunite(self, names: list[str]) -> Attempt | None:
        """Checksums cannot say which replica is right, but running the steps again can."""
        replicas = self.council.replicas
        if deliberate := deliberate_edits(self.monitor, self._journal, replicas, names):
            replicas.set_apart(deliberate, meant=True)
            self.monitor.blame.clear()
            return None
        self._rollback.mended += reconcile_edits(self.monitor, self._journal, replicas, names)
        outcome = self._rollback.run(None, names)
        outcome.replicas_disagreed = True
        again = replicas.compare() if self.guard.trusted else {}
        replicas.set_apart(meant := replicas.may_be_meant(again), meant=True)
        faults = [name for name in names if name not in meant]
        # What differs again is no repair. The next meeting finds it, until the rollbacks are too many.
        if not self.guard.trusted or (faults and not any(name in again for name in faults)):
            self.sink.alarm(alarm := self._located(divergence_alarm(self.loop.step, faults)), show=False)
            step = alarm.step if outcome.wrong_since is None else outcome.wrong_since
            reason = alarm.reason if step == alarm.step else f"at step {alarm.step} {alarm.reason}"
            self._conclude(step, reason, outcome.evidence, outcome)
        return outcome.attempt

    def _follow_up(self, alarm: Alarm) -> Attempt | None:
        """Answers an alarm about steps whose updates are already applied."""
        finite = self._collectives.all(
            all(np.isfinite(series.values).all() for series in self.guard.seal.sizes().values())
        )
        finite = finite or alarm.kind != "state_jump" or np.isfinite(alarm.score)
        # With noise, past steps never come out the same. Only an absurd value is evidence enough to go back.
        comparable = not self._noise.is_present or (alarm.kind == "state_jump" and alarm.score > 1e3)
        start = self._unexamined_since() if comparable else None
        self.sink.alarm(alarm, show=start is None and finite)
        outcome = self._examine(alarm) if start else None
        if (outcome and outcome.wrong_since is None) or (not outcome and not finite):
            self._conclude(alarm.step, alarm.reason, Evidence(state_is_finite=bool(finite)), outcome)
        return outcome.attempt if outcome else None

    def _unexamined_since(self) -> Snapshot | None:
        kept, examined = self.snapshots.kept, self._recorder.examined_before
        if not kept or not self._journal.since(examined):
            return None
        return next((snapshot for snapshot in reversed(kept) if snapshot.step <= examined), kept[0])

    def _examine(self, alarm: Alarm) -> Outcome | None:
        """Runs the steps that nobody has checked again, and reports if that finds a fault."""
        if (start := self._unexamined_since()) is None:
            return None
        self._recorder.examined_before = self.loop.step
        outcome = self._examine_from(start, alarm.step, alarm.reason)
        return outcome if outcome.start else None

    def _examine_from(self, start: Snapshot | None, seen_at: int, reason: str) -> Outcome:
        outcome = self._rollback.examine(start)
        if outcome.evidence.state_is_wrong or not self.guard.trusted:
            step = seen_at if outcome.wrong_since is None else outcome.wrong_since
            self._conclude(
                step, reason if step == seen_at else f"at step {seen_at} {reason}", outcome.evidence, outcome
            )
        elif outcome.unexplained is not None:
            self._recorder.cut_off = True
            message = explain.unrepeated(outcome.unexplained, self._unregistered())
            self.sink.event("unrepeated", f"step {self.loop.step}: {message}", first_step=outcome.unexplained)
        return outcome

    def _unregistered(self) -> list[str]:
        return self.rerunner.moved_generators + self._attributes.not_rewound

    def _test_update(self) -> None:
        """The second half of the self-test: the update, with its hooks, must repeat as well."""
        self._attributes.closely = False
        if not self._noise.is_present:
            self._verdicts.start_clock()
            step, outcome = self.loop.step - 1, self._rollback.run(None, [])
            moved = self.rerunner.moved_generators
            if not self.guard.trusted or moved:
                if moved or outcome.evidence.no_two_agree:
                    self._return_to_good_state(outcome)
                    raise self_test_failure("optimizer step", moved)
                self._conclude(step, "the self-test could not repeat it", outcome.evidence, outcome)
            if outcome.evidence.state_is_wrong:
                self._conclude(step, "the self-test gave another result", outcome.evidence, outcome)
        self.sink.event("self_test", None, tolerance=self._noise.tolerance)

    def _snapshot_if_due(self) -> None:
        if self._recorder.is_snapshot_due() and not self.council.damage:
            try:
                self._recorder.snapshot()
            except (OSError, UnsupportedSetup) as error:
                self.council.failure = f"no snapshot could be taken. {error}"
                if self._collectives.is_alone:
                    self.review()

    def _conclude(self, step: int, reason: str, evidence: Evidence, outcome: Outcome | None = None) -> None:
        # A callback's flag is how people make a fault of their own strike once. That is no news after a repair.
        doubtful = decide(evidence)[0] == Verdict.PERSISTENT or (outcome and outcome.unexplained is not None)
        unregistered = self._unregistered() + self._side.iterators() if doubtful else self.rerunner.moved_generators
        incident = self._verdicts.reach(step, reason, evidence, outcome, unregistered)
        self.sink.incident(incident)
        if incident.action == Action.STOP:
            if not evidence.state_is_finite:
                self.guard.trusted = False
                outcome = replace(outcome or Outcome(), start=None)
            self._give_up(incident.message, outcome, persistent=incident.verdict == Verdict.PERSISTENT)

    def _give_up(self, message: str, outcome: Outcome | None, *, persistent: bool = False) -> NoReturn:
        if not self._options.warn_only:
            self._return_to_good_state(outcome)
            self.stop(message, persistent=persistent)
        self._rollback.return_to_present()
        message += ' Going on with detection alone, because `on_unrecoverable` is "warn".'
        self.sink.event("recovery_off", None, cause=message)
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        raise RecoveryAbandoned

    def _return_to_good_state(self, outcome: Outcome | None) -> None:
        """Leaves tensors, counters and the scheduler at the start of a step, ready to be saved."""
        journal = self._journal
        steps = [journal.current] if journal.current else []
        if self.guard.trusted:
            if steps and steps[0].own_values:
                steps[0].own_values.put_back()
        elif snapshot := self._rollback.restore(outcome.start if outcome else None):
            steps = journal.since(snapshot.step) + steps
            # A stuck bit does not take the restored value. Of whole replicas, only rank 0's is saved.
            is_saved = self._collectives.rank == 0 or not self.loop.parallelism.has_whole_replicas
            self.guard.trusted = self._collectives.all(not is_saved or self.snapshots.is_live(snapshot))
        else:
            return
        if steps:
            self._side.restore(steps[0].micro_batches[0].side)
