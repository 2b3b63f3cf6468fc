"""The answer to a region whose two forward passes differed: the window runs again until they agree.

The passes are compared with each other, not with another attempt's, so noise in the backward pass has no say.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch.utils.checkpoint import CheckpointError

from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.consensus import Findings
from lightning_llmft.engine.events import RecomputedAgain
from lightning_llmft.engine.monitor import Attempt
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.measure.probes import Probes
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.replay import Replay
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, Evidence
from lightning_llmft.text import listed


@dataclass(eq=False)
class RecomputedRepair:
    _loop: Loop
    _sink: Sink
    _probes: Probes
    _attribution: FaultAttribution
    _executor: Executor
    _replay: Replay
    _tolerance: ReplayTolerance

    def __post_init__(self) -> None:
        self._recipes_generators: set[str] = set()
        assert self._probes.recomputation is not None
        self._check = self._probes.recomputation
        self._check.can_run_again = True

    def close(self) -> None:
        self._check.can_run_again = False

    @staticmethod
    def is_due(findings: Findings) -> bool:
        """Another severe alarm has an answer of its own, which also begins with a replay."""
        alarm = findings.alarm
        return findings.passes_differ and not (alarm and alarm.severe and alarm.kind != "recompute")

    def run(self, first: Attempt, findings: Findings, prepare: Callable[[], None]) -> tuple[Attempt, Evidence | None]:
        """Returns the last attempt, and the evidence against the device behind ``findings.alarm``, if there is any."""
        collectives, check = self._loop.collectives, self._check
        # The self-test lets a private generator pass only if it leaves the forward pass alone.
        attempts, harmless = [first], set(self._executor.moved_generators) - self._recipes_generators
        prepare()
        with self._executor.excursion():
            while len(attempts) < MOST_ATTEMPTS:
                attempts.append(last := self._replay.run_again())
                if last.changed or not collectives.any(last.stats.differences):
                    break
        if errors := collectives.union(filter(None, [last.stats.checkpoint_error])):
            raise CheckpointError(errors[0])
        differences = first.stats.differences
        if moved := set(self._executor.moved_generators) - harmless:  # the replays drew other numbers
            self._recipes_generators |= moved
            check.stop_comparing({one.region for attempt in attempts for one in attempt.stats.differences})
        gone = [one for one in differences if one.error or check.is_compared(one.region)]
        if last.changed:
            return last, None
        alarm = findings.alarm if findings.alarm and findings.alarm.kind == "recompute" else None
        is_wrong = [any(one.is_beyond_round_off for one in attempt.stats.differences) for attempt in attempts]
        # Padding from `torch.empty` differs too, and agrees by chance, but it reaches no loss or gradient.
        has_mattered = is_wrong[-1] or not self._tolerance.are_same_results(first.stats, last.stats)
        is_faulty = has_mattered and any(one.is_beyond_round_off for one in gone)
        is_faulty, never_agrees = collectives.broadcast((is_faulty, all(is_wrong)), (alarm and alarm.rank) or 0)
        if not (alarm and is_faulty):
            self._say_repeated(collectives.union(one.region for one in gone))
            return last, None
        # Tensor-parallel ranks pass a fault on within the region, so only a rank that saw it alone is named.
        ranks = [rank for rank, wrong in enumerate(collectives.gather(is_wrong[0])) if wrong]
        self._attribution.note_ranks(ranks if len(ranks) == 1 else [])
        stays = never_agrees and len(attempts) == MOST_ATTEMPTS
        return last, Evidence(one_differs=not stays, no_two_agree=stays, is_proof=not stays)

    def _say_repeated(self, regions: list[str]) -> None:
        if regions:
            message = (
                f"step {self._loop.step}: the two forward passes of {listed(regions)} differed, as round-off or the "
                "recipe could make them. The step was run again, and no device is blamed."
            )
            self._sink.event(RecomputedAgain(regions, message=message))
