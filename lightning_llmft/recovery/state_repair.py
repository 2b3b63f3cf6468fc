"""Answering what is found about the state and about past steps, by running those again."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from lightning_llmft.engine.consensus import Findings
from lightning_llmft.engine.events import Unrepeated
from lightning_llmft.engine.monitor import Attempt, checksum_alarm, divergence_alarm
from lightning_llmft.records import Alarm
from lightning_llmft.recovery.conclusions import Conclusions
from lightning_llmft.recovery.incidents import unrepeated
from lightning_llmft.recovery.replica_edits import deliberate_edits, reconcile_edits
from lightning_llmft.recovery.rollback import Outcome
from lightning_llmft.recovery.schedule import SnapshotSchedule
from lightning_llmft.recovery.snapshots import Snapshot
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.verdict import Evidence


@dataclass(eq=False)
class StateRepair(Conclusions):
    _schedule: SnapshotSchedule
    _tolerance: ReplayTolerance

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unanswered: list[Findings] = []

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
        with self._attribution.repairing():
            if findings.changed:
                return self._repair(findings.changed)
            if findings.diverged:
                return self._reunite(findings.diverged)
            assert findings.late is not None
            self._monitor.dismiss(findings.late)
            return self._follow_up(findings.late)

    def _repair(self, names: list[str]) -> Attempt | None:
        step = self._loop.step
        # Logged first, in case the repair fails. What the first step changes is nearly always the recipe's doing.
        early = self._located(checksum_alarm(step, names)) if self._log.past else None
        if early:
            self._sink.alarm(early, show=False)
        self._repairing, put_back_generators = checksum_alarm(step, names).reason, self._executor.note_generators()
        outcome = self._rollback.run(None, names)
        self._repairing = ""
        if early and outcome.own:
            self._sink.withdraw(early)
        self._tell_adopted(outcome.own)
        is_comparable = self._health.is_good and not (self._tolerance.is_present or self._executor.moved_generators)
        if is_comparable and self._collectives.any(self._executor.has_drawn_from_variable):
            self._refuse_if_recipe_varies(outcome)  # nothing else compares the new pass over the open window
        faults = [name for name in names if name not in outcome.own]
        if faults or not self._health.is_good or outcome.wrong_since is not None:
            alarm = self._located(checksum_alarm(step, faults or names))
            if outcome.own or not early:
                self._sink.alarm(alarm, show=False)
            self._conclude(step, alarm.reason, replace(outcome.evidence, is_proof=bool(faults)), outcome)
        else:
            put_back_generators()  # the first pass was right, and may have filled a cache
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

    def _look_back(self) -> Attempt | None:
        """Bad devices repeat, so earlier faults may have gone unseen. Returns the new attempt at the open window."""
        is_due, self._owes_look_back = self._owes_look_back, False
        if not is_due or (since := self._unexamined_since()) is None:
            return None
        step, attempt = self._loop.step, None
        # A fault in the very first step looks like state that is not rewound, so the newer snapshot gets a try too.
        for start in [snapshot for snapshot in self.snapshots.kept if since.step <= snapshot.step < step]:
            if (outcome := self._rollback.look_back(start, errs_often=self._errs_often)) is None:
                break
            self._has_looked_back, self._schedule.examined_before = True, step
            self._report_examination(outcome, step, "a look-back found an earlier fault")
            attempt = outcome.attempt
            if outcome.unexplained is None or outcome.wrong_since is not None:
                break
        return attempt
