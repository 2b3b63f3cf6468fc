"""What a campaign will do: the keys of docs/campaigns.md, with their types and defaults."""

import json
import pydoc
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StrictBool, WrapValidator, field_validator
from pydantic_core import PydanticUseDefault

from lightning_llmft.arguments import not_among, suggestion
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.fault import (
    CAMPAIGN_SITES,
    CORRUPTIONS,
    KINDS,
    MODULE_SITES,
    MOST_BITS,
    PARAMETER_SITES,
    REGIONS,
)
from lightning_llmft.pytorch.bits import BIT_FIELDS

PLAN_VERSION = 1
METRIC = "val_loss"
PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "64-true")
# A step trial ends before the update, and has no earlier pass from which to draw an operator.
STEP_SITES = ("activation", "activation_grad", "weight_grad", "weight", "matmul")
# They belong to no layer.
WHOLE_MODEL_SITES = ("loss", "operator")
# Step trials strike in this many steps from each phase on, and so meet different batches.
STEP_SPREAD = 10


class _Section(BaseModel, extra="forbid", frozen=True):
    @field_validator("*", mode="before")
    @classmethod
    def _default_for_null(cls, value: Any) -> Any:
        if value is None:
            raise PydanticUseDefault
        return value


def _given_keys_of(section: type[_Section]) -> BeforeValidator:
    """For a section that is passed on as keyword arguments."""
    return BeforeValidator(lambda given: section.model_validate(given).model_dump(exclude_none=True))


def _one_of(allowed: Sequence[str], unless: Callable[[Any], object] = lambda value: False) -> WrapValidator:
    """What ``unless`` exempts is left to the field's type."""

    def check(value: Any, by_type: Callable[[Any], Any]) -> Any:
        if value not in allowed and not unless(value):
            raise ValueError(not_among(value, allowed))
        return value if value in allowed else by_type(value)

    return WrapValidator(check)


def _rate(value: Any, by_type: Callable[[Any], Any]) -> Any:
    if isinstance(value, str) and value != "once":
        raise ValueError(f"must be once, or a chance such as 0.3, got {value!r}")
    return value if value == "once" else by_type(value)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _weighted(given: Any) -> list[tuple[Any, Any]]:
    """From one value, a list of equally likely ones, or a mapping from values to weights."""
    return list(given.items()) if isinstance(given, dict) else [(value, 1) for value in _listed(given)]


def _is_import_path(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\w+(\.\w+)+", value))


class Call(_Section, frozen=True):
    class_path: Any = None
    init_args: dict[Any, Any] = {}


def _spec(given: Any) -> dict[str, Any]:
    call = Call.model_validate(given if isinstance(given, dict) else {"class_path": given})
    if not _is_import_path(call.class_path):
        raise ValueError(f"needs a `class_path` such as my_module.MyClass, got {call.class_path!r}")
    if json.loads(json.dumps(call.init_args, skipkeys=True)) != call.init_args:
        raise ValueError("has keys within its `init_args` that are not text")
    return dict(call)


def _devices(devices: list[str]) -> list[str]:
    if devices != ["cpu"] and not (devices and all(re.fullmatch(r"cuda(:\d+)?", device) for device in devices)):
        raise ValueError(f"must be cpu, or a list of GPUs such as [cuda:0, cuda:1], got {devices}")
    return devices


def _pairing(given: Any) -> Any:
    if not isinstance(given, bool) and given != "damaged":
        raise ValueError(f"must be True or False, or damaged, got {given!r}")
    return given


def _sbatch(given: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in given.items() if value is not None}
    for key, value in options.items():
        if not (re.fullmatch(r"[a-z][a-z_-]*", key) and isinstance(value, str | int) and str(value).isprintable()):
            raise ValueError(f"must hold options of sbatch, each with one line as its value, got {key}: {value!r}")
    return options


_Value = TypeVar("_Value")
_Natural = Annotated[int, Field(strict=True, ge=0), BeforeValidator(_whole)]
_Count = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_whole)]
_Positive = Annotated[float, Field(strict=True, gt=0)]
_Names = Annotated[list[str], BeforeValidator(_listed)]
_Weight = Annotated[_Count, Field(le=1000)]
Choices = Annotated[list[tuple[_Value, _Weight]], Field(min_length=1), BeforeValidator(_weighted)]
# `class_path` and `init_args`, as LightningCLI has them.
Spec = Annotated[dict[str, Any], BeforeValidator(_spec)]
_Bit = Annotated[_Natural, Field(le=63), _one_of(BIT_FIELDS, unless=lambda value: not isinstance(value, str))]
_Rate = Annotated[_Positive, Field(le=1), WrapValidator(_rate)]


class FaultSpace(_Section, frozen=True):
    sites: Choices[Annotated[str, _one_of(CAMPAIGN_SITES)]] = _weighted([*MODULE_SITES, *PARAMETER_SITES])
    modules: _Names = []
    bits: Choices[_Bit] = _weighted("any")
    bit_counts: Choices[Annotated[_Count, Field(le=MOST_BITS)]] = [(1, 1)]
    counts: Choices[_Count] = [(1, 1)]
    regions: Choices[Annotated[str, _one_of(REGIONS)]] = [("element", 1)]
    corruptions: Choices[Annotated[str, _one_of(CORRUPTIONS, unless=_is_import_path)]] = [("flip", 1)]
    kinds: Choices[Annotated[str, _one_of(KINDS)]] = [("transient", 1)]
    rates: Choices[_Rate] = _weighted("once")
    phases: Choices[_Natural] = [(30, 1)]
    precisions: Choices[Annotated[str, _one_of(PRECISIONS)]] = [("32-true", 1)]


class TrainerOptions(_Section, frozen=True):
    accumulate_grad_batches: _Count | None = None
    callbacks: Annotated[list[Spec], BeforeValidator(_listed)] | None = None
    deterministic: StrictBool | None = None
    gradient_clip_algorithm: Annotated[str, _one_of(("norm", "value"))] | None = None
    gradient_clip_val: _Positive | None = None
    limit_val_batches: _Count | None = None
    max_epochs: _Count | None = None
    max_steps: _Count | None = None


OF_DETECTOR = ("false_alarm_rate", "model", "self_updating")


class ProtectionOptions(_Section, frozen=True):
    """The callbacks check the values that they get."""

    recovery: StrictBool | None = None
    check_matmuls: StrictBool | None = None
    check_operators: StrictBool | None = None
    false_alarm_rate: Any = None
    model: Any = None
    self_updating: Any = None
    audit_every: Any = None
    max_host_gb: Any = None
    max_skips: Any = None
    observers: Any = None
    probation: Any = None
    snapshot_dir: Any = None
    snapshot_every: Any = None
    track: Any = None


class SlurmOptions(_Section, frozen=True):
    tasks: _Count = 16
    sbatch: Annotated[dict[str, Any], AfterValidator(_sbatch)] = {}
    setup: _Names = []


class Plan(_Section, frozen=True):
    version: int = Field(default=PLAN_VERSION, exclude=True)
    seed: _Natural = 0
    model: Spec = {}
    data: Spec | None = None
    optimizer: Spec | None = None
    loss: Spec | None = None
    checkpoint: str | None = None
    metric: Annotated[str | None, AfterValidator(lambda name: None if name == METRIC else name)] = None
    higher_is_better: StrictBool = False
    trainer: Annotated[dict[str, Any], _given_keys_of(TrainerOptions)] = {}
    devices: Annotated[_Names, AfterValidator(_devices)] = ["cpu"]
    threads: _Count = 1
    step_trials: _Natural = 0
    full_trials: _Natural = 0
    horizon: Annotated[_Count, Field(ge=10)] = 100
    paired: Annotated[bool | str, BeforeValidator(_pairing)] = False
    protection: Annotated[dict[str, Any], _given_keys_of(ProtectionOptions)] = {}
    clean_runs: Annotated[_Count, Field(ge=2)] = 5
    timeout: _Positive | None = None
    slurm: Annotated[dict[str, Any], _given_keys_of(SlurmOptions)] | None = None
    faults: FaultSpace = FaultSpace()

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", warnings=False)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        """Of a plan that was checked before. A missing key raises ``KeyError``."""
        known = {key: fields[key] for key in cls().to_json()}
        faults = {"rates": [["once", 1]]} | known["faults"]  # release 0.2.0 had none
        known["faults"] = FaultSpace.model_construct(**{key: faults[key] for key in FaultSpace.model_fields})
        return cls.model_construct(**known)

    @property
    def last_step(self) -> int:
        """No run of the campaign goes beyond it."""
        return max(values_of(self.faults.phases)) + max(STEP_SPREAD, self.horizon if self.full_trials else 0)

    def differences(self, other: "Plan") -> list[str]:
        """The keys that differ and would change a result. Where and how long trials may run does not."""
        mine, theirs = self._decisive(), other._decisive()
        return [key for key in mine if mine[key] != theirs[key]]

    def _decisive(self) -> dict[str, Any]:
        fields = self.to_json()
        fields.update(timeout=None, slurm=None, devices=self.devices[0].partition(":")[0])
        faults = fields.pop("faults")
        return fields | {f"faults.{key}": value for key, value in faults.items()}


def values_of(choices: Choices[Any]) -> list[Any]:
    return [value for value, _ in choices]


def resolve(path: str) -> Any:
    owner_path, _, name = path.rpartition(".")
    if path.startswith("__main__."):
        raise ConfigurationError(f"workers cannot import {path} from the running script; move it into a module")
    # pkgutil.resolve_name would hide why a submodule fails to import.
    if not owner_path or (owner := pydoc.locate(owner_path)) is None:
        raise ConfigurationError(f"there is no module {owner_path or name}")
    if not hasattr(owner, name):
        raise ConfigurationError(f"{owner_path} has no {name}{suggestion(name, dir(owner))}")
    return getattr(owner, name)


def build(spec: Spec, *arguments: Any) -> Any:
    return resolve(spec["class_path"])(*arguments, **_built(spec.get("init_args") or {}))


def _built(value: Any) -> Any:
    if isinstance(value, dict):
        return build(value) if "class_path" in value else {key: _built(inner) for key, inner in value.items()}
    return [_built(inner) for inner in value] if isinstance(value, list) else value
