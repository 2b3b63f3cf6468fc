"""The verdict on the open step: replays, until its gradients can be trusted or it is skipped."""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from lightning_llmft.engine.consensus import Findings
from lightning_llmft.engine.events import NotReplayed
from lightning_llmft.engine.monitor import Attempt, non_finite_alarm
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.records import BEYOND_ROUND_OFF, Action, Alarm
from lightning_llmft.recovery.cross_rank import CrossRankCheck
from lightning_llmft.recovery.recomputed import RecomputedRepair
from lightning_llmft.recovery.replay import Replay, Vote
from lightning_llmft.recovery.rollback import Outcome
from lightning_llmft.recovery.state_repair import StateRepair
from lightning_llmft.recovery.verdict import Evidence
from lightning_llmft.text import listed

SKIP_WINDOW = 100
# An output that is this many times its size in a replay was struck, whatever the gradients say.
_STRUCK_OUTPUT = 100.0


@dataclass
class Inquiry:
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
class StepInquiry(StateRepair):
    _probes: Probes
    _replay: Replay
    _cross_rank: CrossRankCheck

    def __post_init__(self) -> None:
        super().__post_init__()
        self._skips: deque[int] = deque(maxlen=self._options.max_skips + 1)
        self._edits_recur, self._probes.operators.repairs = False, True
        # For ``Stagewise``: an inquiry that was interrupted, whether the next one must replay, and how far the
        # last step advanced the loop's counter.
        self._paused: Inquiry | None = None
        self._is_disputed, self._stride = False, 1
        self._sampling.allow_near_misses()
        self._recomputed = RecomputedRepair(
            self._loop, self._sink, self._probes, self._attribution, self._executor, self._replay, self._tolerance
        )

    def _open_inquiry(self, attempt: Attempt) -> Inquiry:
        self._incidents.start_clock()
        self.snapshots.finish_copies()
        self._attributes.learn()
        if 0.0 in attempt.stats.losses:
            self._log.note_zero_losses(attempt.stats)
        if self._sampling.is_checked and not self._sampling.replays:
            checks = self._probes.operators
            self._sampling.replays = self._collectives.any(checks.unseen or not checks.is_possible)
        is_audit = self._is_disputed or self._is_audit_due()
        return Inquiry(self._loop.step, attempt, Findings(), is_audit, not self._tolerance.is_measured)

    def judge(self, attempt: Attempt) -> StepStats | None:
        inquiry = self._paused or self._open_inquiry(attempt)
        while True:
            if (action := self._inquire(inquiry)) is None:
                continue
            if action is Action.SKIP or not self._owes_look_back or self.has_updated:  # then the next step looks back
                break
            self._make_way(inquiry)
            if (redone := self._look_back()) is None:
                break
            inquiry.attempt, inquiry.is_audit = redone, True
        findings, step = inquiry.findings, self._log.current
        assert step is not None and findings.stats is not None and findings.features is not None
        self._edits_recur = not self._collectives.is_alone and self._consensus.editing_ranks > 0
        step.stats, step.skipped = replace(inquiry.attempt.stats, job=findings.stats.job), action is Action.SKIP
        if step.skipped:
            # It skips the update in a bare run too, and lowers its scale.
            has_scaler = step.stats.loss_scale is not None
            step.is_left_to_scaler = has_scaler and self._collectives.all(step.stats.applied.non_finite())
            self._executor.discard(step)
            return step.stats if step.is_left_to_scaler else None
        self._monitor.accept(inquiry.step, findings.features, step.stats)
        if not inquiry.found_fault:
            self._monitor.calibrate(inquiry.step, findings.features, step.stats, findings.alarm)
        return step.stats

    def _inquire(self, inquiry: Inquiry) -> Action | None:
        """One round. ``None`` if there is more to judge."""
        findings = inquiry.findings = inquiry.findings if self._paused else self._confer(inquiry.attempt)
        self._paused = None
        inquiry.found_fault |= bool(findings.wrong_results)
        if findings.concern_state:
            self._make_way(inquiry)
            inquiry.attempt = self._mend(findings) or inquiry.attempt
            return None
        assert findings.stats is not None
        if self._recomputed.is_due(findings):
            self._make_way(inquiry)
            self._repair_recomputed(inquiry)
            return None
        is_near_miss = findings.is_near_miss and not self.has_updated  # or it would cost a rollback
        if is_near_miss and not (findings.alarm or inquiry.is_audit or self._tolerance.is_settling):
            self._sampling.near_misses_left -= 1
            inquiry.is_audit = True
        if not (findings.alarm or inquiry.is_audit or findings.stats.is_overflow):
            return Action.CONTINUE
        if self._keeps_first_attempt(inquiry):
            return Action.CONTINUE
        self._make_way(inquiry)
        if self._probes.own:
            self._probes.own.watches_reduce = bool(findings.alarm)
        if findings.alarm and not inquiry.is_reported:
            self._sink.alarm(findings.alarm, show=False)
            inquiry.is_reported = True
        if self._replace_incomparable(inquiry):
            return None
        vote = self._replay.vote(inquiry.attempt, self._find_start_of_step)
        if is_confirmed := self._winner_is_in_doubt(inquiry, vote):
            vote = self._replay.confirm(vote)
        inquiry.attempt = vote.attempt
        if vote.attempt.changed:
            return None
        if vote.is_doubtful and self._options.probation and not self._tolerance.has_seen_round_off:
            self._start_probation()
        is_faulty = self._count_votes(inquiry, vote.evidence)
        if is_faulty and not is_confirmed and self._looks_wrong(inquiry.findings):  # as the loser did
            vote = self._replay.confirm(replace(vote, attempt=inquiry.attempt, evidence=Evidence()))
            inquiry.attempt = vote.attempt
            if vote.attempt.changed:
                return None
            self._count_votes(inquiry, vote.evidence)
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

    def _looks_wrong(self, findings: Findings) -> bool:
        """Noise may tip a gradient over the loss scaler's brink, and back, so then an overflow does not count."""
        assert findings.stats is not None
        overflows = findings.stats.is_overflow and not self._tolerance.is_present
        return self._tolerance.is_measured and (bool(findings.alarm) or overflows)

    def _winner_is_in_doubt(self, inquiry: Inquiry, vote: Vote) -> bool:
        alarm, stats, looks_wrong = inquiry.findings.alarm, inquiry.findings.stats, self._looks_wrong(inquiry.findings)
        assert stats is not None
        if vote.attempt.changed or vote.evidence.no_two_agree or not self._tolerance.is_measured:
            return False
        if vote.wrong:  # then only an alarm can tell which result is the wrong one
            may_be_at_brink = self._tolerance.is_present and stats.loss_scale is not None
            return 0 not in vote.wrong if looks_wrong else not may_be_at_brink
        if not looks_wrong or inquiry.has_examined_past:
            return False
        # Some recipes give NaN every few steps, and would pay for each.
        is_first_skip = not stats.is_finite and not self._recent_skips(inquiry.step)
        is_grave = alarm is not None and alarm.severe and (alarm.kind == "statistics" or is_first_skip)
        return is_grave or self._sampling.is_on_probation

    def _make_way(self, inquiry: Inquiry) -> None:
        """Before anything runs again."""

    def _replace_incomparable(self, inquiry: Inquiry) -> bool:
        """Returns whether a new attempt has taken the place of one that no replay can be compared with."""
        return False

    @property
    def has_updated(self) -> bool:
        """Whether any run of the open window has."""
        return self._log.current is not None and self._log.current.has_updated

    def _keeps_first_attempt(self, inquiry: Inquiry) -> bool:
        """A replay that cannot come out the same would change a healthy run. Only a grave alarm is worth that."""
        findings, step = inquiry.findings, self._log.current
        assert step is not None and findings.stats is not None
        if findings.alarm and findings.alarm.severe:
            return False
        if step.ran_short:
            cause = "the recipe caught a lack of memory in it"
        elif uncopied := self._attributes.uncopied_changes():
            cause = f"no copy was kept of the large tensors in {listed(uncopied)}, which steps have begun to change"
        else:
            cause = ""
        if not self._collectives.any(cause):
            return False
        cause = next(filter(None, self._collectives.gather(cause)))
        if findings.alarm and not inquiry.is_reported:
            self._sink.alarm(findings.alarm, show=False)
        self._schedule.cut_off, self._owes_look_back = True, False
        self._sink.event(NotReplayed(message=f"step {inquiry.step} is kept without a replay, since {cause}."))
        return True

    def _repair_recomputed(self, inquiry: Inquiry) -> None:
        findings = inquiry.findings
        inquiry.attempt, evidence = self._recomputed.run(inquiry.attempt, findings, self._find_start_of_step)
        if evidence and findings.alarm:
            inquiry.found_fault = True
            self._sink.alarm(findings.alarm, show=False)
            self._conclude(inquiry.step, findings.alarm.reason, evidence)

    def _count_votes(self, inquiry: Inquiry, evidence: Evidence) -> bool:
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
            assert self._log.current is not None
            if self._collectives.any(self._log.current.forget_drops()):  # it is what the recipe dropped the batch for
                with self._executor.excursion():
                    inquiry.attempt = self._replay.run_again()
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

    def _explain_repeated(self, inquiry: Inquiry, alarm: Alarm) -> Action | None:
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
                if self._has_turned_finite(inquiry, outcome):
                    inquiry.found_fault = True
                    self._attribution.note_ranks([] if alarm.rank is None else [alarm.rank])
                    self._conclude(inquiry.step, alarm.reason, Evidence(one_differs=True))
                return None
        assert inquiry.findings.stats is not None
        if alarm.kind == "non_finite" and inquiry.findings.stats.is_finite:  # the recipe has dealt with it
            self._stop_if_idle(alarm)
        elif alarm.kind == "non_finite":
            self._skip(alarm, inquiry.attempt.stats)
            return Action.SKIP
        return Action.CONTINUE

    def _has_turned_finite(self, inquiry: Inquiry, outcome: Outcome) -> bool:
        """Whether the step is finite now, although the steps before it came out as they had."""
        assert inquiry.findings.stats is not None
        if inquiry.findings.stats.is_finite or outcome.evidence.state_is_wrong or outcome.unexplained is not None:
            return False
        return not inquiry.attempt.changed and self._collectives.all(inquiry.attempt.stats.is_finite)

    def _link_is_wrong(self, inquiry: Inquiry) -> bool:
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

    def _stop_if_idle(self, alarm: Alarm) -> None:
        if (steps := self._monitor.idle_in_a_row) > self._options.max_skips:
            reason = f"{alarm.reason}, after {steps} steps without a gradient, more than `max_skips`"
            self._conclude(alarm.step, reason, Evidence(step_is_finite=False, skips_left=False))

    def _recent_skips(self, step: int) -> int:
        return sum(skipped > step - SKIP_WINDOW for skipped in self._skips)

    def _skip(self, alarm: Alarm, stats: StepStats) -> None:
        assert self._log.current is not None
        labels = [micro_batch.label for micro_batch in self._log.current.micro_batches]
        if len(labels) == len(stats.losses) and not np.isfinite(stats.losses).all():
            labels = [label for label, loss in zip(labels, stats.losses, strict=True) if not np.isfinite(loss)]
        labels = self._collectives.broadcast(labels, alarm.rank or 0)
        self._skips.append(alarm.step)
        recent = self._recent_skips(alarm.step)
        evidence = Evidence(step_is_finite=False, skips_left=recent <= self._options.max_skips)
        reason = f"{alarm.reason} on {listed(labels)}"
        if not evidence.skips_left:
            reason += f", which makes {recent} such steps in the last {SKIP_WINDOW}, more than `max_skips`"
        self._conclude(alarm.step, reason, evidence)

    def _is_audit_due(self) -> bool:
        every = self._options.audit_every
        due = not self._tolerance.is_measured or (every is not None and self._loop.step % every < self._stride)
        sampling = self._sampling
        # Under noise, a replay shows next to nothing that the operator checks do not.
        due |= sampling.is_on_probation and not self._tolerance.is_present
        due |= sampling.is_checked and sampling.replays
        return due and not self._tolerance.is_settling
