"""The closed loop: from an alarm to a verdict, and from the verdict to an action."""

import functools
import math
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lightning_llmft.engine.between_steps import Changes
from lightning_llmft.engine.consensus import Findings
from lightning_llmft.engine.events import RecoveryOff, SelfTest, Unrepeated
from lightning_llmft.engine.monitor import Attempt, checksum_alarm, divergence_alarm, non_finite_alarm
from lightning_llmft.engine.policy import AlarmPolicy, StepDown
from lightning_llmft.engine.write_trace import PARAMETER_GROUPS
from lightning_llmft.errors import LLMFTWarning, UnsupportedSetup
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import BEYOND_ROUND_OFF, Action, Alarm, Grade, Verdict
from lightning_llmft.recovery.cross_rank import CrossRankCheck
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.incidents import Incidents, unrepeated
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.state import PythonState
from lightning_llmft.recovery.recomputed import RecomputedRepair
from lightning_llmft.recovery.replay import Replay, self_test_failure
from lightning_llmft.recovery.replica_edits import deliberate_edits, reconcile_edits
from lightning_llmft.recovery.rollback import Outcome, Rollback
from lightning_llmft.recovery.schedule import SnapshotSchedule
from lightning_llmft.recovery.snapshots import Snapshot, Snapshots
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.verdict import Evidence, decide
from lightning_llmft.text import listed

SKIP_WINDOW = 100
# An output that is this many times its size in a replay was struck, whatever the gradients say.
_STRUCK_OUTPUT = 100.0


class RecoveryOptions(NamedTuple):
    """See ``DualRecovery``."""

    audit_every: int | None
    probation: int
    max_skips: int
    warn_only: bool


@dataclass
class _Inquiry:
    """Into one step. A rollback gives a new attempt, which is judged like the first, but for what is done once."""

    step: int
    attempt: Attempt
    findings: Findings
    is_audit: bool
    needs_cross_rank_test: bool
    is_reported: bool = False
    has_asked_others: bool = False
    has_examined_past: bool = False
    found_fault: bool = False


@dataclass(eq=False)
class RecoveryPolicy(AlarmPolicy):
    recovers = True

    _options: RecoveryOptions
    _probes: Probes
    _python_state: PythonState
    _attributes: AttributeWatch
    _log: StepLog
    snapshots: Snapshots
    _schedule: SnapshotSchedule
    _tolerance: ReplayTolerance
    _executor: Executor
    _replay: Replay
    _rollback: Rollback
    _cross_rank: CrossRankCheck
    _incidents: Incidents
    _fallback: Callable[[], AlarmPolicy]

    def __post_init__(self) -> None:
        self._collectives = self._loop.collectives
        self._skips: deque[int] = deque(maxlen=self._options.max_skips + 1)
        self._edits_recur = False
        self._unanswered: list[Findings] = []
        self._sampling, self._probes.operators.repairs = self._monitor.sampling, True
        # Of the current probation: whether it has had a second fault or a wrong operator, and its look-back.
        self._errs_often = self._has_looked_back = self._owes_look_back = False
        self._recomputed = RecomputedRepair(
            self._loop, self._sink, self._probes, self._attribution, self._executor, self._replay
        )

    # The run going forward.

    @property
    def is_cautious(self) -> bool:
        """An edit would keep a fault that was not found before it. A step that follows an edit is no clean one."""
        return self._edits_recur

    def wants_verified_state(self) -> bool:
        return self._schedule.is_due()

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None:
        self._snapshot_if_due()
        self._log.begin_micro_batch(batch, context, label, adds_to_gradients)
        if self._probes.own:
            self._probes.own.thorough, self._probes.own.watches_reduce = self._is_audit_due(), False

    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        self.snapshots.finish_copies()
        self._log.end_micro_batch(ends_step)
        if ends_step:
            self._schedule.end_step()
            self._schedule.cut_off |= not repeatable or self._tolerance.has_just_settled
            self._rollback.end_step()
            if self._attributes.closely and self._tolerance.is_measured and repeatable:
                self._test_update()

    def before_user_code(self, *, thorough: bool) -> None:
        self._log.before_user_code(thorough=thorough)

    def after_user_code(self) -> None:
        self._schedule.cut_off |= self._log.after_user_code()

    def note_changes(self, changes: Changes) -> None:
        (edits, damage), is_alone = changes, self._collectives.is_alone
        self._schedule.cut_off |= bool(edits)
        if edits and (damage or not is_alone or self._log.current is not None):
            self._log.note_edits(edits)
        spoils = any(name in damage for name in edits) or (damage and PARAMETER_GROUPS in edits)
        if spoils or not is_alone:
            self._consensus.damage += damage
            self._refuse_spoilt(edits)
            return
        if damage:
            self._incidents.start_clock()
            self._repair(damage)
        if edits:
            # Now, not at the next step: a checkpoint in between may need a rollback.
            self._snapshot_if_due()

    def note_late_edits(self, edits: list[str]) -> None:
        self._refuse_spoilt(edits)
        self._log.note_late_edits(edits)

    def _refuse_spoilt(self, edits: list[str]) -> None:
        if spoilt := [name for name in edits if name in self._consensus.damage]:
            self._health.damage()
            self._consensus.failure = f"your code edited {listed(spoilt)}, which was damaged."
        elif self._consensus.damage and PARAMETER_GROUPS in edits:  # earlier steps cannot run with the new ones
            self._health.damage()
            damaged = listed(self._consensus.damage)
            self._consensus.failure = f"your code changed {PARAMETER_GROUPS} before the damage to {damaged} was found."

    def _snapshot_if_due(self) -> None:
        if self._schedule.is_due() and not self._consensus.damage:
            try:
                self._schedule.take()
            except (OSError, UnsupportedSetup) as error:
                self._consensus.failure = f"no snapshot could be taken. {error}"
                if self._collectives.is_alone:
                    self.review()

    def _is_audit_due(self) -> bool:
        every = self._options.audit_every
        due = not self._tolerance.is_measured or (every is not None and self._loop.step % every == 0)
        sampling = self._sampling
        # Under noise, a replay shows next to nothing that the operator checks do not.
        due |= (sampling.is_checked and sampling.replays) or (
            sampling.is_on_probation and not self._tolerance.is_present
        )
        return due and not self._tolerance.is_settling

    def close(self) -> None:
        self._probes.operators.repairs, self._sampling.probation_until = False, 0
        self._log.close()
        self.snapshots.close()

    # The verdict on a step.

    def judge(self, attempt: Attempt) -> StepStats | None:
        self._incidents.start_clock()
        self.snapshots.finish_copies()
        self._attributes.learn()
        if self._sampling.is_checked and not self._sampling.replays:
            checks = self._probes.operators
            self._sampling.replays = self._collectives.any(checks.unseen or not checks.is_possible)
        inquiry = _Inquiry(self._loop.step, attempt, Findings(), self._is_audit_due(), not self._tolerance.is_measured)
        while (action := self._inquire(inquiry)) is None or (action is Action.CONTINUE and self._look_back(inquiry)):
            pass
        findings, step = inquiry.findings, self._log.current
        assert step is not None and findings.stats is not None and findings.features is not None
        self._edits_recur = not self._collectives.is_alone and self._consensus.editing_ranks > 0
        step.stats, step.skipped = replace(inquiry.attempt.stats, job=findings.stats.job), action is Action.SKIP
        if step.skipped:
            self._executor.discard(step)
            return None
        self._monitor.accept(inquiry.step, findings.features, step.stats)
        if not inquiry.found_fault:
            self._monitor.calibrate(inquiry.step, findings.features, step.stats, findings.alarm)
        return step.stats

    def _inquire(self, inquiry: _Inquiry) -> Action | None:
        """One round. ``None`` if there is more to judge."""
        findings = inquiry.findings = self._confer(inquiry.attempt)
        inquiry.found_fault |= bool(findings.wrong_results)
        if findings.concern_state:
            inquiry.attempt = self._mend(findings) or inquiry.attempt
            return None
        assert findings.stats is not None
        if self._recomputed.is_due(findings):
            self._repair_recomputed(inquiry)
            return None
        if not (findings.alarm or inquiry.is_audit or findings.stats.is_overflow):
            return Action.CONTINUE
        if self._probes.own:
            self._probes.own.watches_reduce = bool(findings.alarm)
        if findings.alarm and not inquiry.is_reported:
            self._sink.alarm(findings.alarm, show=False)
            inquiry.is_reported = True
        vote = self._replay.vote(inquiry.attempt, self._find_start_of_step)
        inquiry.attempt = vote.attempt
        if vote.attempt.changed:
            return None
        if vote.is_doubtful and self._options.probation and not self._tolerance.has_seen_round_off:
            self._start_probation()
        is_faulty = self._count_votes(inquiry, vote.evidence)
        inquiry.found_fault |= is_faulty
        if inquiry.needs_cross_rank_test and self._tolerance.is_measured:
            inquiry.needs_cross_rank_test, inquiry.attempt = False, self._cross_rank.self_test() or inquiry.attempt
        if inquiry.attempt.changed:
            return None
        if self._recomputed.is_due(inquiry.findings):
            return None
        if (alarm := inquiry.findings.alarm) is None:
            return Action.CONTINUE
        action = self._explain_repeated(inquiry, alarm)
        if action is Action.CONTINUE and not is_faulty and alarm.kind != "matmul":
            self._conclude(inquiry.step, alarm.reason, vote.evidence)
        return action

    def _repair_recomputed(self, inquiry: _Inquiry) -> None:
        findings = inquiry.findings
        inquiry.attempt, evidence = self._recomputed.run(inquiry.attempt, findings, self._find_start_of_step)
        if evidence and findings.alarm:
            inquiry.found_fault = True
            self._sink.alarm(findings.alarm, show=False)
            self._conclude(inquiry.step, findings.alarm.reason, evidence)

    def _count_votes(self, inquiry: _Inquiry, evidence: Evidence) -> bool:
        """Returns whether an attempt was faulty. The findings are then those of the attempt that is kept."""
        suspect, alarm = inquiry.findings.stats, inquiry.findings.alarm
        assert suspect is not None
        if is_faulty := evidence.no_two_agree or evidence.one_differs:
            if not alarm and not suspect.is_finite:  # it looked like a routine overflow
                ranks = self._attribution.peek()
                alarm = self._collectives.broadcast(non_finite_alarm(inquiry.step, suspect), ranks[0] if ranks else 0)
                self._sink.alarm(alarm, show=False)
            self._conclude(inquiry.step, alarm.reason if alarm else "a routine replay gave another result", evidence)
        elif alarm and alarm.kind == "matmul":
            # A wrong product need not reach the gradients: its token may have no label.
            if is_faulty := not self._collectives.any(inquiry.attempt.stats.mismatches):
                self._attribution.note_ranks([alarm.rank or 0])
                self._conclude(inquiry.step, alarm.reason, Evidence(one_differs=True, is_proof=True))
        elif alarm and (ranks := self._ranks_with_struck_output(suspect, inquiry.attempt.stats)):
            is_faulty = True
            self._attribution.note_ranks(ranks if len(ranks) == 1 else [])
            self._conclude(inquiry.step, alarm.reason, Evidence(one_differs=True))
        else:
            return False
        inquiry.findings = self._confer(inquiry.attempt)
        return is_faulty

    def _ranks_with_struck_output(self, first: StepStats, kept: StepStats) -> list[int]:
        """A padded token passes nothing on to the gradients."""
        theirs = kept.sizes["output_max"].by_name()
        peaks = [(peak, theirs.get(name, 0.0)) for name, peak in first.sizes["output_max"].by_name().items()]
        is_struck = any(0 < usual < math.inf and not peak <= _STRUCK_OUTPUT * usual for peak, usual in peaks)
        return self._collectives.union([self._collectives.rank] * is_struck)

    def _explain_repeated(self, inquiry: _Inquiry, alarm: Alarm) -> Action | None:
        """An alarm that a replay raises too comes from the data, or from a stuck fault."""
        if alarm.kind == "matmul":
            self._settle_mismatch(alarm, inquiry.attempt.stats)
            return Action.CONTINUE
        if self._probes.own and self._link_is_wrong(inquiry):
            self._attribution.clear()
            self._conclude(alarm.step, alarm.reason, Evidence(link_is_wrong=True))
        if alarm.severe and alarm.rank is not None and not inquiry.has_asked_others:
            inquiry.has_asked_others, inquiry.attempt = True, self._ask_others(alarm) or inquiry.attempt
            if inquiry.attempt.changed:
                return None
        is_extreme = alarm.kind == "non_finite" or inquiry.findings.is_extreme
        if is_extreme and not inquiry.has_examined_past and not self._tolerance.is_present:
            # A stuck fault also spoils steps that were healthy.
            inquiry.has_examined_past = True
            if (outcome := self._examine(alarm)) and outcome.attempt:
                inquiry.attempt = outcome.attempt
                return None
        if alarm.kind == "non_finite":
            self._skip(alarm, inquiry.attempt.stats)
            return Action.SKIP
        return Action.CONTINUE

    def _link_is_wrong(self, inquiry: _Inquiry) -> bool:
        stats = inquiry.findings.stats
        assert stats is not None and stats.job is not None and self._probes.own is not None
        bound = stats.job.gradient_bound * (stats.loss_scale or 1.0) * max(len(stats.losses), 1)
        return self._collectives.any(stats.loss_is_finite and self._probes.own.reduce_exceeded(bound))

    def _settle_mismatch(self, alarm: Alarm, stats: StepStats) -> None:
        """A product missed its checksum in a replay too. No batch can cause that."""
        if alarm.score > BEYOND_ROUND_OFF:
            self._attribution.note_ranks([alarm.rank or 0])
            self._conclude(alarm.step, alarm.reason, Evidence(product_stays_wrong=True))
        assert self._probes.products is not None
        self._probes.products.allow(list(stats.mismatches))

    def _ask_others(self, alarm: Alarm) -> Attempt | None:
        assert alarm.rank is not None
        is_stuck, attempt = self._cross_rank.ask(alarm.rank)
        if is_stuck:
            self._attribution.note_ranks([alarm.rank])
            self._conclude(alarm.step, alarm.reason, Evidence(others_disagree=True))
        return attempt

    def _find_start_of_step(self) -> None:
        """An attribute that changed unnoticed is known only at the snapshot. Running from there recovers it."""
        if self._collectives.any(self._attributes.learn_late()):
            self._examine_from(None, self._loop.step, "earlier steps were run again for a replay")

    def _skip(self, alarm: Alarm, stats: StepStats) -> None:
        assert self._log.current is not None
        labels = [micro_batch.label for micro_batch in self._log.current.micro_batches]
        if len(labels) == len(stats.losses) and not np.isfinite(stats.losses).all():
            labels = [label for label, loss in zip(labels, stats.losses, strict=True) if not np.isfinite(loss)]
        labels = self._collectives.broadcast(labels, alarm.rank or 0)
        self._skips.append(alarm.step)
        recent = sum(step > alarm.step - SKIP_WINDOW for step in self._skips)
        evidence = Evidence(step_is_finite=False, skips_left=recent <= self._options.max_skips)
        reason = f"{alarm.reason} on {listed(labels)}"
        if not evidence.skips_left:
            reason += f", which makes {recent} such steps in the last {SKIP_WINDOW}, more than `max_skips`"
        self._conclude(alarm.step, reason, evidence)

    # Findings about the state.

    def review(self) -> None:
        self._incidents.start_clock()
        while (findings := self._confer(None)).concern_state:
            self._mend(findings)

    def _confer(self, attempt: Attempt | None) -> Findings:
        schedule = self._schedule
        findings = self._consensus.confer(attempt, snapshot=schedule.is_unconfirmed, cut_off=schedule.cuts_off)
        schedule.settle(findings)
        self._unanswered += [findings] * bool(findings.wrong_results)
        while self._unanswered and not findings.concern_state:  # or a stop might save a state that is wrong
            self._answer_wrong_results(self._unanswered.pop(0))
        return findings

    def _answer_wrong_results(self, findings: Findings) -> None:
        """The pass has gone on with the majority's result, where there was one."""
        for rank, alarm in self._operator_alarms(findings).items():
            self._sink.alarm(alarm, show=False)
            stays_wrong = not all(result.is_settled for result in findings.wrong_results[rank])
            evidence = Evidence(one_differs=True, is_proof=True, operator_stays_wrong=stays_wrong)
            self._conclude(alarm.step, alarm.reason, evidence, ranks=[rank])

    def _mend(self, findings: Findings) -> Attempt | None:
        """Answers the gravest finding about the state. The next meeting brings up what is left."""
        if findings.failure:
            if not self._collectives.all(self._health.is_good) or findings.changed or findings.diverged:
                self._health.damage()
            self._give_up(f"step {self._loop.step}: {findings.failure}", None)
        if findings.changed:
            return self._repair(findings.changed)
        if findings.diverged:
            return self._reunite(findings.diverged)
        assert findings.late is not None
        self._monitor.dismiss(findings.late)
        return self._follow_up(findings.late)

    def _repair(self, names: list[str]) -> Attempt | None:
        step = self._loop.step
        outcome = self._rollback.run(None, names)
        self._adopt(outcome.own)
        faults = [name for name in names if name not in outcome.own]
        if faults or not self._health.is_good or outcome.wrong_since is not None:
            alarm = self._located(checksum_alarm(step, faults or names))
            self._sink.alarm(alarm, show=False)
            self._conclude(step, alarm.reason, replace(outcome.evidence, is_proof=bool(faults)), outcome)
        return outcome.attempt

    def _reunite(self, names: list[str]) -> Attempt | None:
        """Checksums cannot say which replica is right, but running the steps again can."""
        replicas = self._consensus.replicas
        if deliberate := deliberate_edits(self._loop, self._log, replicas, names):
            replicas.set_apart(deliberate, meant=True)
            self._attribution.clear()
            return None
        self._rollback.mended += reconcile_edits(self._loop, self._attribution, self._log, replicas, names)
        outcome = self._rollback.run(None, names)
        outcome.replicas_disagreed = True
        again = replicas.compare() if self._health.is_good else {}
        replicas.set_apart(meant := replicas.may_be_meant(again), meant=True)
        faults = [name for name in names if name not in meant]
        # What differs again is no repair. The next meeting finds it, until the rollbacks are too many.
        if not self._health.is_good or (faults and not any(name in again for name in faults)):
            self._sink.alarm(alarm := self._located(divergence_alarm(self._loop.step, faults)), show=False)
            step = alarm.step if outcome.wrong_since is None else outcome.wrong_since
            reason = alarm.reason if step == alarm.step else f"at step {alarm.step} {alarm.reason}"
            self._conclude(step, reason, replace(outcome.evidence, is_proof=True), outcome)
        return outcome.attempt

    def _follow_up(self, alarm: Alarm) -> Attempt | None:
        """Answers an alarm about steps whose updates are already applied."""
        if alarm.kind == "update":
            return self._redo_update(alarm)
        finite = self._collectives.all(
            all(np.isfinite(series.values).all() for series in self._verifier.accepted.sizes.result().values())
        )
        finite = finite or alarm.kind != "state_jump" or np.isfinite(alarm.score)
        # With noise, past steps never come out the same. Only a jump can be told from that.
        comparable = not self._tolerance.is_present or alarm.kind == "state_jump"
        start = self._unexamined_since() if comparable else None
        self._sink.alarm(alarm, show=start is None and finite)
        outcome = self._examine(alarm) if start else None
        if (outcome and outcome.wrong_since is None) or (not outcome and not finite):
            self._conclude(alarm.step, alarm.reason, Evidence(state_is_finite=bool(finite)), outcome)
        return outcome.attempt if outcome else None

    def _redo_update(self, alarm: Alarm) -> Attempt | None:
        examine = functools.partial(self._examine_from, seen_at=alarm.step, reason=alarm.reason)
        outcome = self._rollback.updates.follow_up(alarm, self.snapshots, examine)
        return outcome.attempt if outcome else None

    def _unexamined_since(self) -> Snapshot | None:
        kept, examined = self.snapshots.kept, self._schedule.examined_before
        if not kept or not self._log.since(examined):
            return None
        return next((snapshot for snapshot in reversed(kept) if snapshot.step <= examined), kept[0])

    def _examine(self, alarm: Alarm) -> Outcome | None:
        """Runs the steps that nobody has checked again, and reports if that finds a fault."""
        if (start := self._unexamined_since()) is None:
            return None
        self._schedule.examined_before = self._loop.step
        outcome = self._examine_from(start, alarm.step, alarm.reason)
        return outcome if outcome.start else None

    def _examine_from(self, start: Snapshot | None, seen_at: int, reason: str) -> Outcome:
        return self._report_examination(self._rollback.examine(start), seen_at, reason)

    def _report_examination(self, outcome: Outcome, seen_at: int, reason: str) -> Outcome:
        if outcome.evidence.state_is_wrong or not self._health.is_good:
            step = seen_at if outcome.wrong_since is None else outcome.wrong_since
            self._conclude(
                step, reason if step == seen_at else f"at step {seen_at} {reason}", outcome.evidence, outcome
            )
        elif outcome.unexplained is not None:
            self._schedule.cut_off = True
            message = unrepeated(outcome.unexplained, self._unregistered())
            self._sink.event(Unrepeated(outcome.unexplained, message=f"step {self._loop.step}: {message}"))
        return outcome

    def _unregistered(self) -> list[str]:
        return self._executor.moved_generators + self._attributes.not_rewound

    def _test_update(self) -> None:
        """The second half of the self-test: the update, with its hooks, must repeat as well."""
        self._attributes.closely = False
        if not self._tolerance.is_present:
            self._incidents.start_clock()
            self._probes.operators.is_on = self._sampling.is_on_probation
            step, outcome = self._loop.step - 1, self._rollback.run(None, [])
            moved = self._executor.moved_generators
            if not self._health.is_good or moved:
                if moved or outcome.evidence.no_two_agree:
                    self._return_to_good_state(outcome)
                    raise self_test_failure("optimizer step", moved)
                self._conclude(step, "the self-test could not repeat it", outcome.evidence, outcome)
            if outcome.evidence.state_is_wrong:
                self._conclude(step, "the self-test gave another result", outcome.evidence, outcome)
        self._sink.event(SelfTest(self._tolerance.value))

    # Probation.

    def _start_probation(self) -> bool:
        if is_new := not self._sampling.is_on_probation:
            self._errs_often = self._has_looked_back = False
        self._sampling.start_probation(self._options.probation)
        return is_new

    def _look_back(self, inquiry: _Inquiry) -> bool:
        """Bad devices repeat, so earlier faults may have gone unseen. Returns whether there is a new attempt."""
        is_due, self._owes_look_back = self._owes_look_back, False
        if not is_due or (start := self._unexamined_since()) is None:
            return False
        if (outcome := self._rollback.look_back(start, errs_often=self._errs_often)) is None:
            return False
        step, was_cut_off = self._loop.step, self._schedule.cut_off
        self._has_looked_back = outcome.unexplained is None or self._errs_often
        self._report_examination(outcome, step, "a look-back found an earlier fault")
        if self._has_looked_back:
            self._schedule.examined_before = step
        else:  # a second fault will settle it
            self._schedule.cut_off = was_cut_off
        inquiry.attempt, inquiry.is_audit = outcome.attempt or inquiry.attempt, True
        return outcome.attempt is not None

    # Incidents and stops.

    def _conclude(
        self, step: int, reason: str, evidence: Evidence, outcome: Outcome | None = None, ranks: list[int] | None = None
    ) -> None:
        """``ranks`` are at fault, if that is known apart from the other evidence."""
        # A callback's flag is how people make a fault of their own strike once. That is no news after a repair.
        doubtful = decide(evidence)[0] == Verdict.PERSISTENT or (outcome and outcome.unexplained is not None)
        unregistered = (
            self._unregistered() + self._python_state.iterators() if doubtful else self._executor.moved_generators
        )
        incident = self._incidents.reach(
            step,
            reason,
            evidence,
            outcome,
            unregistered,
            ranks,
            0 if self._sampling.is_on_probation else self._options.probation,
        )
        self._sink.incident(incident)
        if incident.action == Action.STOP:
            if not evidence.state_is_finite:
                self._health.damage()
                outcome = replace(outcome or Outcome(), start=None)
            self._give_up(incident.message, outcome, persistent=incident.verdict == Verdict.PERSISTENT)
        if incident.evidence != Grade.NONE and self._options.probation:
            is_new = self._start_probation()
            self._errs_often |= not is_new or ranks is not None
            self._owes_look_back = not self._has_looked_back

    def _give_up(self, message: str, outcome: Outcome | None, *, persistent: bool = False) -> NoReturn:
        if not self._options.warn_only:
            self._return_to_good_state(outcome)
            self._stop(message, persistent=persistent)
        self._rollback.return_to_present()
        message += ' Going on with detection alone, because `on_unrecoverable` is "warn".'
        self._sink.event(RecoveryOff(message))
        warnings.warn(message, LLMFTWarning, stacklevel=2)
        raise StepDown(self._fallback())

    def _return_to_good_state(self, outcome: Outcome | None) -> None:
        """Leaves tensors, counters and the scheduler at the start of a step, ready to be saved."""
        log = self._log
        steps = [log.current] if log.current else []
        if self._health.is_good:
            if steps and steps[0].own_values:
                steps[0].own_values.put_back()
        elif snapshot := self._rollback.restore(outcome.start if outcome else None):
            steps = log.since(snapshot.step) + steps
            # A stuck bit does not take the restored value. Of whole replicas, only rank 0's is saved.
            is_saved = self._collectives.rank == 0 or not self._loop.parallelism.has_whole_replicas
            is_whole = self._collectives.all(not is_saved or self.snapshots.is_live(snapshot))
            self._health.arrive() if is_whole else self._health.damage()
        else:
            return
        if steps:
            self._python_state.restore(steps[0].micro_batches[0].python_state)
