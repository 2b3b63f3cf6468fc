"""What a campaign will do."""

from dataclasses import asdict, dataclass, replace
from typing import Any

PLAN_VERSION = 1
METRIC = "val_loss"
PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "64-true")
# A step trial ends before the update, so it cannot show what the other sites do.
STEP_SITES = ("activation", "activation_grad", "weight_grad", "weight")
# Step trials strike in this many steps from each phase on, and so meet different batches.
STEP_SPREAD = 10

# Values with their weights, as lists of two.
Choices = list[list[Any]]
# `class_path` and `init_args`, as LightningCLI has them.
Spec = dict[str, Any]


def values_of(choices: Choices) -> list[Any]:
    return [value for value, _ in choices]


@dataclass(frozen=True, kw_only=True)
class FaultSpace:
    sites: Choices
    modules: list[str]
    bits: Choices
    bit_counts: Choices
    counts: Choices
    regions: Choices
    corruptions: Choices
    kinds: Choices
    phases: Choices
    precisions: Choices


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The keys of docs/campaigns.md, checked and with their defaults."""

    seed: int
    model: Spec
    data: Spec | None
    optimizer: Spec | None
    loss: Spec | None
    checkpoint: str | None
    metric: str | None
    higher_is_better: bool
    trainer: dict[str, Any]
    devices: list[str]
    threads: int
    step_trials: int
    full_trials: int
    horizon: int
    paired: bool
    protection: dict[str, Any]
    clean_runs: int
    timeout: float | None
    slurm: dict[str, Any] | None
    faults: FaultSpace

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        return replace(cls(**fields), faults=FaultSpace(**fields["faults"]))

    @property
    def last_step(self) -> int:
        """No run of the campaign goes beyond it."""
        return max(values_of(self.faults.phases)) + max(STEP_SPREAD, self.horizon if self.full_trials else 0)

    def differences(self, other: "Plan") -> list[str]:
        """The keys that differ and would change a result. Where and how long trials may run does not."""
        mine, theirs = self._essence(), other._essence()
        return [key for key in mine if mine[key] != theirs[key]]

    def _essence(self) -> dict[str, Any]:
        fields = asdict(self)
        fields.update(timeout=None, slurm=None, devices=self.devices[0].partition(":")[0])
        faults = fields.pop("faults")
        return fields | {f"faults.{key}": value for key, value in faults.items()}
