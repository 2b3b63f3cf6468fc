"""What the callbacks report: alarms, verdicts and actions."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

# Against one device. One or two may be cosmic rays.
PROOFS_TO_EXCLUDE = 3


class Verdict(StrEnum):
    """What re-execution showed."""

    PERSISTENT = "persistent"
    CORRUPT_STATE = "corrupt_state"
    TRANSIENT = "transient"
    REPRODUCIBLE = "reproducible"


class Action(StrEnum):
    """What was done about it."""

    STOP = "stop"
    ROLLBACK = "rollback"
    REPLAY = "replay"
    CONTINUE = "continue"
    SKIP = "skip"


class Grade(StrEnum):
    """How strongly the evidence points to the hardware."""

    PROOF = "proof"
    SUSPICION = "suspicion"
    NONE = "none"


class Mismatch(NamedTuple):
    """A matrix product that missed its checksum, by ``excess`` times what round-off explains."""

    layer: str
    product: str
    scheme: str
    excess: float


# The callbacks' lists go into every checkpoint. The event log has all the records.
MOST_RECORDS = 10_000
# A mismatch that repeats is round-off that was not foreseen, unless its excess is above this.
BEYOND_ROUND_OFF = 100.0


@dataclass(frozen=True, kw_only=True)
class Alarm:
    """A suspicion.

    Attributes:
        step: ``trainer.global_step`` before that step's update.
        score: How far the evidence is past the threshold, which lies at 1. Infinite for hard evidence.
        reason: The evidence, in words.
        kind: ``non_finite``, ``checksum``, ``operator``, ``recompute``, ``update``, ``matmul``, ``statistics``,
            ``state_jump`` or ``sustained_rise``.
        severe: Whether healthy runs almost never look like this.
        drivers: For ``statistics``, the features that raised the score most, with their SHAP values.
        rank: In a job of several ranks, the one that saw it. That need not be the one at fault.
    """

    step: int
    score: float
    reason: str
    kind: str
    severe: bool
    drivers: dict[str, float] = field(default_factory=dict, hash=False)
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class Incident:
    """A verdict and the action that followed.

    Attributes:
        step: ``trainer.global_step`` before that step's update.
        rank: The rank at fault, or ``None`` where the evidence does not say.
        message: The line that was printed.
        seconds: Time spent on the verdict and the repair.
        host: Where ``rank`` runs.
        device: The one that erred: a GPU's UUID, or ``cpu`` with its number among the host's ranks. Where the
            evidence does not say which of a process's devices that was, all of them, with ``|`` between.
        evidence: ``proof``, ``suspicion`` or ``none``; ``None`` in the records of release 0.2.0.
    """

    step: int
    verdict: Verdict
    action: Action
    rank: int | None
    message: str
    seconds: float
    host: str | None = None
    device: str | None = None
    evidence: str | None = None
