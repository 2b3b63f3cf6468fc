"""What the event log holds beside alarms and incidents. A class's fields are its record's."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    """With a ``message``, it also goes to the user."""

    message: str | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", type(self).__name__).lower()

    def fields(self) -> dict[str, object]:
        own = {key: value for key, value in vars(self).items() if key != "message"}
        return own | ({"message": self.message} if self.message else {})


@dataclass(frozen=True)
class Start(Event):
    gradients: int
    layers: int
    recovery: bool
    snapshot_bytes: int
    ranks: int
    bound: int | None
    drill: bool
    places: list[dict[str, str]]
    platform: dict[str, str | None]
    watched: int


@dataclass(frozen=True)
class Sampled(Event):
    name = "sampling"
    interval: int
    bound: int


@dataclass(frozen=True)
class Unchecked(Event):
    operators: list[str]


@dataclass(frozen=True)
class Progress(Event):
    first_step: int
    losses: list[float | str | None]
    steps: int
    checked: int
    seconds: float
    blocks: list[str]
    sizes: list[tuple[int, int, list[int]]]
    undone_since: int | None


@dataclass(frozen=True)
class ProbationOver(Event):
    pass


@dataclass(frozen=True)
class Outvoted(Event):
    pass


@dataclass(frozen=True)
class CentredLoss(Event):
    pass


@dataclass(frozen=True)
class SelfTest(Event):
    tolerance: float


@dataclass(frozen=True)
class Noise(Event):
    noise: float
    tolerance: float


@dataclass(frozen=True)
class Edit(Event):
    tensors: list[str]
    count: int


@dataclass(frozen=True)
class EditOnOtherRanks(Edit):
    name = "edit"
    ranks: int


@dataclass(frozen=True)
class ReplicasApart(Event):
    tensors: list[str]


@dataclass(frozen=True)
class NoSecondOpinion(Event):
    pass


@dataclass(frozen=True)
class SelfUpdating(Event):
    tensors: list[str]


@dataclass(frozen=True)
class UpdateUnchecked(Event):
    tensors: list[str]
    count: int


@dataclass(frozen=True)
class UntracedWrites(Event):
    pass


@dataclass(frozen=True)
class EarlySnapshots(Event):
    pass


@dataclass(frozen=True)
class Rewinds(Event):
    attributes: list[str]


@dataclass(frozen=True)
class NotRewound(Event):
    variables: list[str]


@dataclass(frozen=True)
class NotReplayed(Event):
    pass


@dataclass(frozen=True)
class Retried(Event):
    error: str


@dataclass(frozen=True)
class NothingLearnt(Event):
    steps: int


@dataclass(frozen=True)
class Sanitized(Event):
    pass


@dataclass(frozen=True)
class Unrepeated(Event):
    first_step: int


@dataclass(frozen=True)
class UnrepeatableRegions(Event):
    regions: list[str]


@dataclass(frozen=True)
class NoisyRegions(Event):
    regions: list[str]


@dataclass(frozen=True)
class RecomputedAgain(Event):
    regions: list[str]


@dataclass(frozen=True)
class SnapshotDamaged(Event):
    snapshot: int
    tensors: list[str]


@dataclass(frozen=True)
class CheckpointWrong(Event):
    checkpoint: str


@dataclass(frozen=True)
class Stop(Event):
    cause: str
    checkpoint: str | None


@dataclass(frozen=True)
class RecoveryOff(Event):
    cause: str
