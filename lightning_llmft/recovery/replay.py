"""Running the open window again until two attempts agree."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.events import Outvoted
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.fingerprint import Fingerprint
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, Evidence
from lightning_llmft.text import listed

# A wrong result that comes in every second pass outlasts this many further votes in at most 1 case of 16.
_CONFIRMATIONS = 6
# Faults make NaN far more often than they cure it, so a NaN that has beaten another result needs more.
_CONFIRMATIONS_OF_NAN = 20


@dataclass(frozen=True)
class Vote:
    """``attempt`` is the last one, whose gradients the model holds. If it damaged state, nothing was decided.

    ``is_doubtful`` if an attempt was outvoted, and it is not known whether by a fault or by the echo of noise.
    ``wrong`` has the attempts that lost and are blamed on a fault, by their number.
    """

    attempt: Attempt
    evidence: Evidence
    is_doubtful: bool = False
    wrong: dict[int, Fingerprint] = field(default_factory=dict)


@dataclass(eq=False)
class Replay:
    _loop: Loop
    _sink: Sink
    _health: Health
    _monitor: Monitor
    _attribution: FaultAttribution
    _log: StepLog
    _snapshots: Snapshots
    _executor: Executor
    _tolerance: ReplayTolerance
    _checks: OperatorChecks

    def __post_init__(self) -> None:
        self._collectives = self._loop.collectives
        self._has_told_of_round_off = False

    def vote(self, first: Attempt, prepare: Callable[[], None], *, confirms: bool = False) -> Vote:
        """The first vote on a finite step is also the self-test. ``prepare`` may overwrite the gradients."""
        fingerprints, put_back_generators = [self._fingerprint(first)], self._executor.note_generators()
        prepare()
        with self._executor.excursion():
            vote = self._collect(fingerprints, [first], confirms)
        if len(fingerprints) == 2 and not self._tolerance.is_present:  # a cache may have spared the replay a draw
            put_back_generators()
        if not (vote.attempt.changed or self._tolerance.is_measured or self._tolerance.is_settling):
            self._conclude_self_test(vote, fingerprints)
        return vote

    def confirm(self, won: Vote) -> Vote:
        """A fault that comes and goes can give one wrong result twice, and so win a vote. More votes show that."""
        attempt, losers, has_faults = won.attempt, list(won.wrong.values()), won.evidence.one_differs
        is_finite = self._collectives.all(attempt.stats.is_finite)
        for count in range(_CONFIRMATIONS_OF_NAN):
            if count >= _CONFIRMATIONS and (is_finite or not losers):
                break
            vote = self.vote(attempt, lambda: None, confirms=True)
            if vote.attempt.changed or vote.evidence.no_two_agree:
                return vote
            attempt, has_faults = vote.attempt, has_faults or bool(vote.wrong)
            if 0 in vote.wrong or any(self._has_lost_before(one, losers) for one in vote.wrong.values()):
                return Vote(attempt, Evidence(one_differs=True, two_results_repeat=True))
            losers += vote.wrong.values()
        return replace(won, attempt=attempt, evidence=Evidence(one_differs=has_faults))

    def _has_lost_before(self, result: Fingerprint, losers: list[Fingerprint]) -> bool:
        """Unrelated faults all look alike once they give NaN, so that does not count."""
        is_comparable = bool(losers) and self._collectives.all(result.is_finite)
        return is_comparable and any(self._tolerance.agreements(result, losers))

    def _collect(self, fingerprints: list[Fingerprint], attempts: list[Attempt], confirms: bool) -> Vote:
        checks, tolerance, most = self._checks, self._tolerance, MOST_ATTEMPTS
        was_checked = checks.is_on
        while len(fingerprints) < most:
            # A replay that gives the same bits needs no check of its own. Under noise it would not show a mild fault.
            is_first_look = not (was_checked or tolerance.is_measured)
            checks.is_on = len(attempts) > 1 or (was_checked and tolerance.value > 0) or is_first_look
            attempt = self.run_again()
            checks.is_on = was_checked
            if attempt.changed:
                return Vote(attempt, Evidence())
            attempts.append(attempt)
            fingerprints.append(self._fingerprint(attempt))
            agree = tolerance.agreements(fingerprints[-1], fingerprints[:-1])
            if not any(agree) and len(fingerprints) == MOST_ATTEMPTS and tolerance.explains(fingerprints):
                agree = tolerance.agreements(fingerprints[-1], fingerprints[:-1])
                most += 1  # in case the last attempt was the faulty one
            if any(agree):
                break
        last, odd = fingerprints[-1], [number for number, agrees in enumerate(agree) if not agrees]
        if any(agree):
            # A recipe may drop a batch for reasons of its own.
            odd = [one for one in odd if not self._differ_in_drops(attempt.stats, attempts[one].stats)]
            beyond = [number for number in odd if not tolerance.is_round_off(last, fingerprints[number])]
            if confirms and tolerance.is_present:  # each further vote is one more chance for the tail of the noise
                beyond = [number for number in beyond if self._collectives.any(last.is_far_from(fingerprints[number]))]
            if not (blamed := [number for number in beyond if not tolerance.may_be_echo([last, fingerprints[number]])]):
                if odd:
                    self._tell_outvoted(is_round_off=not beyond)
                return Vote(attempt, Evidence(), is_doubtful=bool(beyond))
            odd = blamed
        differ = not last.agrees(fingerprints[odd[0]], tolerance.value)
        self._attribution.compare(attempt.stats, attempts[odd[0]].stats, tolerance.value, gradients_differ=differ)
        evidence = Evidence(one_differs=any(agree), no_two_agree=not any(agree))
        return Vote(attempt, evidence, wrong={number: fingerprints[number] for number in odd})

    def _differ_in_drops(self, one: StepStats, other: StepStats) -> bool:
        return self._collectives.any(len(one.losses) != len(other.losses) and not (one.hidden or other.hidden))

    def _tell_outvoted(self, *, is_round_off: bool) -> None:
        how = "by no more than round-off" if is_round_off else "as if round-off had sent a token to another expert"
        message = f"step {self._loop.step}: an attempt differed {how}. The majority is kept, and no device is blamed."
        message += "" if is_round_off else " Unless noise has been seen, a probation follows."
        self._sink.event(Outvoted(message=None if self._has_told_of_round_off else message))
        self._has_told_of_round_off = True

    def run_again(self, run: Callable[..., Attempt] | None = None) -> Attempt:
        """``run`` takes the place of ``Executor.window``."""
        step, run = self._log.current, run or self._executor.window
        assert step is not None and step.own_values is not None
        if not self._collectives.any(step.has_edits_within):
            step.own_values.put_back()
            return run(rewind=True)
        # The values from before the edits exist only in a snapshot.
        snapshot = self._snapshots.kept[-1]
        if damaged := self._snapshots.restore(snapshot):
            return Attempt(self._monitor.observe().stats, damaged)
        self._health.rewind()
        steps = self._log.since(snapshot.step)
        trace = self._executor.past(steps, to_the_end=True)
        attempt = run(rewind=not steps)
        self._health.arrive()
        return Attempt(attempt.stats, trace.damaged + attempt.changed)

    def _fingerprint(self, attempt: Attempt) -> Fingerprint:
        if self._log.current and self._log.current.fingerprint:
            return self._log.current.fingerprint
        return Fingerprint.of(attempt.stats.losses, self._loop.state.gradients())

    def _conclude_self_test(self, vote: Vote, fingerprints: list[Fingerprint]) -> None:
        moved = self._executor.moved_generators
        # A generator that leaves the loss alone and moves the gradient by round-off is as good as noise.
        is_noise = self._tolerance.is_present and self._collectives.all(
            fingerprints[-1].has_same_losses(fingerprints[-2])
        )
        if vote.evidence.no_two_agree or (moved and not is_noise):
            raise self_test_failure("forward and backward pass", moved)
        stats = vote.attempt.stats
        self._tolerance.is_measured = self._collectives.all(stats.is_finite) and self._collectives.any(
            stats.sizes["grad_max"].names
        )


def self_test_failure(part: str, generators: list[str]) -> UnsupportedSetup:
    if generators:
        cause = (
            f"it draws from a private generator, {listed(generators)}. Register it with "
            "DualRecovery(track=[...]), as the object or by its attribute's name on the module"
        )
    else:
        cause = (
            "the likely cause is unregistered state that the step reads, such as a private generator, an "
            "iterator or a global. Register it with DualRecovery(track=[...]). If there is none, this device "
            "is already faulty"
        )
    return UnsupportedSetup(
        f"DualRecovery's self-test failed: the {part} cannot be repeated; {cause}. FaultDetector alone needs no replay."
    )
