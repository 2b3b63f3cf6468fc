"""Running the open window again until two attempts agree."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_llmft.engine.journal import Journal
from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.noise import Noise
from lightning_llmft.engine.rerun import Rerunner
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.recovery.fingerprint import Fingerprint
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, Evidence
from lightning_llmft.text import listed


@dataclass(frozen=True)
class Vote:
    """``attempt`` is the last one, whose gradients the model holds. If it damaged state, nothing was decided."""

    attempt: Attempt
    evidence: Evidence


class Replay:
    def __init__(
        self, monitor: Monitor, journal: Journal, snapshots: Snapshots, rerunner: Rerunner, noise: Noise
    ) -> None:
        self._monitor, self._collectives = monitor, monitor.loop.collectives
        self._journal = journal
        self._snapshots = snapshots
        self._rerunner = rerunner
        self._noise = noise

    def vote(self, first: Attempt, prepare: Callable[[], None]) -> Vote:
        """The first vote on a finite step is also the self-test. ``prepare`` may overwrite the gradients."""
        fingerprints = [self._fingerprint(first)]
        prepare()
        with self._rerunner.excursion():
            vote = self._collect(fingerprints, [first])
        if not (vote.attempt.changed or self._noise.is_measured or self._noise.is_settling):
            self._conclude_self_test(vote, fingerprints)
        return vote

    def _collect(self, fingerprints: list[Fingerprint], attempts: list[Attempt]) -> Vote:
        most = MOST_ATTEMPTS
        while len(fingerprints) < most:
            attempt = self._run_again()
            if attempt.changed:
                return Vote(attempt, Evidence())
            attempts.append(attempt)
            fingerprints.append(self._fingerprint(attempt))
            agree = self._agreements(fingerprints)
            if not any(agree) and len(fingerprints) == MOST_ATTEMPTS and self._noise.explains(fingerprints):
                agree = self._agreements(fingerprints)
                most += 1  # in case the last attempt was the faulty one
            if any(agree):
                break
        if not all(agree):
            odd, tolerance = agree.index(False), self._noise.tolerance
            differ = not fingerprints[-1].agrees(fingerprints[odd], tolerance)
            self._monitor.blame.compare(attempt.reading, attempts[odd].reading, tolerance, gradients_differ=differ)
        return Vote(attempt, Evidence(one_differs=any(agree) and not all(agree), no_two_agree=not any(agree)))

    def _agreements(self, fingerprints: list[Fingerprint]) -> list[bool]:
        """Whether the last attempt agrees with each earlier one, on every rank."""
        *earlier, last = fingerprints
        dissent = self._collectives.sums([not last.agrees(other, self._noise.tolerance) for other in earlier])
        return [not count for count in dissent]

    def _run_again(self) -> Attempt:
        step = self._journal.current
        assert step is not None and step.own_values is not None
        if not self._collectives.any(step.has_edits_within):
            step.own_values.put_back()
            return self._rerunner.window(rewind=True)
        # The values from before the edits exist only in a snapshot.
        guard, snapshot = self._monitor.guard, self._snapshots.kept[-1]
        if damaged := self._snapshots.restore(snapshot):
            return Attempt(self._monitor.observe().reading, damaged)
        guard.trusted = False
        steps = self._journal.since(snapshot.step)
        trace = self._rerunner.past(steps, to_the_end=True)
        attempt = self._rerunner.window(rewind=not steps)
        guard.trusted = True
        return Attempt(attempt.reading, trace.damaged + attempt.changed)

    def _fingerprint(self, attempt: Attempt) -> Fingerprint:
        return Fingerprint.of(attempt.reading.losses, self._monitor.loop.state.gradients())

    def _conclude_self_test(self, vote: Vote, fingerprints: list[Fingerprint]) -> None:
        moved = self._rerunner.moved_generators
        # A generator that leaves the loss alone and moves the gradient by round-off is as good as noise.
        is_noise = self._noise.is_present and self._collectives.all(fingerprints[-1].has_same_losses(fingerprints[-2]))
        if vote.evidence.no_two_agree or (moved and not is_noise):
            raise self_test_failure("forward and backward pass", moved)
        reading = vote.attempt.reading
        self._noise.is_measured = self._collectives.all(reading.is_finite) and self._collectives.any(
            reading.sizes["grad_max"].names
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
