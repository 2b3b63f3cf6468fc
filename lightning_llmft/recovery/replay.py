"""Running the open window again until two attempts agree."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.ports import Loop
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.fingerprint import Fingerprint
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, Evidence
from lightning_llmft.text import listed


@dataclass(frozen=True)
class Vote:
    """``attempt`` is the last one, whose gradients the model holds. If it damaged state, nothing was decided."""

    attempt: Attempt
    evidence: Evidence


@dataclass(eq=False)
class Replay:
    _loop: Loop
    _health: Health
    _monitor: Monitor
    _attribution: FaultAttribution
    _log: StepLog
    _snapshots: Snapshots
    _executor: Executor
    _tolerance: ReplayTolerance

    def __post_init__(self) -> None:
        self._collectives = self._loop.collectives

    def vote(self, first: Attempt, prepare: Callable[[], None]) -> Vote:
        """The first vote on a finite step is also the self-test. ``prepare`` may overwrite the gradients."""
        fingerprints = [self._fingerprint(first)]
        prepare()
        with self._executor.excursion():
            vote = self._collect(fingerprints, [first])
        if not (vote.attempt.changed or self._tolerance.is_measured or self._tolerance.is_settling):
            self._conclude_self_test(vote, fingerprints)
        return vote

    def _collect(self, fingerprints: list[Fingerprint], attempts: list[Attempt]) -> Vote:
        most = MOST_ATTEMPTS
        while len(fingerprints) < most:
            attempt = self.run_again()
            if attempt.changed:
                return Vote(attempt, Evidence())
            attempts.append(attempt)
            fingerprints.append(self._fingerprint(attempt))
            agree = self._agreements(fingerprints)
            if not any(agree) and len(fingerprints) == MOST_ATTEMPTS and self._tolerance.explains(fingerprints):
                agree = self._agreements(fingerprints)
                most += 1  # in case the last attempt was the faulty one
            if any(agree):
                break
        if not all(agree):
            odd, tolerance = agree.index(False), self._tolerance.value
            differ = not fingerprints[-1].agrees(fingerprints[odd], tolerance)
            self._attribution.compare(attempt.stats, attempts[odd].stats, tolerance, gradients_differ=differ)
        return Vote(attempt, Evidence(one_differs=any(agree) and not all(agree), no_two_agree=not any(agree)))

    def _agreements(self, fingerprints: list[Fingerprint]) -> list[bool]:
        """Whether the last attempt agrees with each earlier one, on every rank."""
        *earlier, last = fingerprints
        dissent = self._collectives.sums([not last.agrees(other, self._tolerance.value) for other in earlier])
        return [not count for count in dissent]

    def run_again(self) -> Attempt:
        step = self._log.current
        assert step is not None and step.own_values is not None
        if not self._collectives.any(step.has_edits_within):
            step.own_values.put_back()
            return self._executor.window(rewind=True)
        # The values from before the edits exist only in a snapshot.
        snapshot = self._snapshots.kept[-1]
        if damaged := self._snapshots.restore(snapshot):
            return Attempt(self._monitor.observe().stats, damaged)
        self._health.rewind()
        steps = self._log.since(snapshot.step)
        trace = self._executor.past(steps, to_the_end=True)
        attempt = self._executor.window(rewind=not steps)
        self._health.arrive()
        return Attempt(attempt.stats, trace.damaged + attempt.changed)

    def _fingerprint(self, attempt: Attempt) -> Fingerprint:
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
