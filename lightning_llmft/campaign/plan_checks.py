"""From what the user wrote to a ``Plan``, or to a list of all that is wrong with it."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

from lightning_llmft.arguments import Problems, suggestion, user_path
from lightning_llmft.campaign.imports import check_imports
from lightning_llmft.campaign.plain_values import plain_values
from lightning_llmft.campaign.plan import (
    METRIC,
    PLAN_VERSION,
    PRECISIONS,
    STEP_SITES,
    Choices,
    FaultSpace,
    Plan,
    Spec,
    values_of,
)
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.fault import CAMPAIGN_SITES, CORRUPTIONS, KINDS, MOST_BITS, REGIONS
from lightning_llmft.pytorch.bits import BIT_FIELDS

_TRAINER_KEYS = (
    "accumulate_grad_batches",
    "callbacks",
    "deterministic",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_val_batches",
    "max_epochs",
    "max_steps",
)
_PROTECTION_KEYS = ("audit_every", "max_host_gb", "max_skips", "observers", "snapshot_dir", "snapshot_every", "track")
_IMPORT_PATH = re.compile(r"\w+(\.\w+)+")
_LARGEST_WEIGHT = 1000


def refusal(problems: Iterable[str]) -> ConfigurationError:
    return ConfigurationError("The plan cannot run:" + "".join(f"\n  - {problem}" for problem in problems))


def checked_plan(written: Any) -> Plan:
    if not isinstance(given := plain_values(written), dict):
        raise refusal(["it must be a mapping with keys such as `model`, `data` and `full_trials`"])
    problems = Problems("The plan")
    top = _Section(problems, "", given, ["version", *(field.name for field in fields(Plan))])
    if (version := top.get("version", PLAN_VERSION)) != PLAN_VERSION:
        raise refusal([f"`version` is {version!r}, and this release reads plans of version {PLAN_VERSION}"])
    problems.require(top.get("model") is not None, "`model` is missing")
    plan = Plan(
        seed=top.integer("seed", 0, 0),
        model=top.spec("model") or {},
        data=top.spec("data"),
        optimizer=top.spec("optimizer"),
        loss=top.spec("loss"),
        checkpoint=top.text("checkpoint"),
        metric=None if top.get("metric") == METRIC else top.text("metric"),
        higher_is_better=top.flag("higher_is_better"),
        trainer=_trainer(top.section("trainer", _TRAINER_KEYS)),
        devices=_devices(top),
        threads=top.integer("threads", 1, 1),
        step_trials=top.integer("step_trials", 0, 0),
        full_trials=top.integer("full_trials", 0, 0),
        horizon=top.integer("horizon", 100, 10),
        paired=top.flag("paired"),
        protection=top.section("protection", _PROTECTION_KEYS).values,
        clean_runs=top.integer("clean_runs", 5, 2),
        timeout=top.get("timeout"),
        slurm=_slurm(top),
        faults=_fault_space(top.section("faults", [field.name for field in fields(FaultSpace)])),
    )
    problems.positive("timeout", plan.timeout, optional=True)
    problems.require(top.get("step_trials") or top.get("full_trials"), "give `step_trials`, `full_trials` or both")
    problems.require(top.get("full_trials") or not plan.paired, "`paired` needs `full_trials`")
    _check_together(plan, problems)
    if problems.found:
        # Imports take seconds, so a plan that looks right leaves them to its first worker.
        check_imports(plan, problems)
        raise refusal(problems.found)
    return plan


class _Section:
    """A mapping of the plan. A wrong value is noted and replaced by its default, so that checking can go on."""

    def __init__(self, problems: Problems, prefix: str, values: dict[Any, Any], known: Iterable[str] | None) -> None:
        self.problems, self.prefix = problems, prefix
        allowed = list(values if known is None else known)
        for key in values:
            if key not in allowed:
                problems.found.append(f"`{prefix}{key}` is not a key{suggestion(key, allowed) or _among(allowed)}")
        self.values = {key: value for key, value in values.items() if key in allowed and value is not None}

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def _checked(self, key: str, default: Any, check: Callable[[str, Any], None]) -> Any:
        before, value = len(self.problems.found), _whole(self.get(key, default))
        if key in self.values:
            check(self.prefix + key, value)
        return value if len(self.problems.found) == before else default

    def integer(self, key: str, default: int, minimum: int) -> int:
        return self._checked(key, default, lambda name, value: self.problems.integer(name, value, minimum))

    def flag(self, key: str) -> bool:
        return self._checked(key, False, self.problems.flag)

    def text(self, key: str) -> str | None:
        return self._checked(key, None, self._expects(str, "text"))

    def texts(self, key: str, default: list[str]) -> list[str]:
        if isinstance(self.get(key), str):
            return [self.get(key)]
        return self._checked(key, default, lambda name, value: self.problems.list_of(name, value, str, "names"))

    def section(self, key: str, known: Iterable[str] | None) -> "_Section":
        values = self._checked(key, {}, self._expects(dict, "a mapping"))
        return _Section(self.problems, f"{self.prefix}{key}.", values, known)

    def _expects(self, kind: type, described: str) -> Callable[[str, Any], None]:
        return lambda name, value: self.problems.require(
            isinstance(value, kind), f"`{name}` must be {described}, got {value!r}"
        )

    def spec(self, key: str) -> Spec | None:
        if (value := self.get(key)) is None:
            return None
        name, given = self.prefix + key, value if isinstance(value, dict) else {"class_path": value}
        inner = _Section(self.problems, f"{name}.", given, ("class_path", "init_args"))
        path, arguments = inner.get("class_path"), inner.section("init_args", None)
        if not isinstance(path, str) or not _IMPORT_PATH.fullmatch(path):
            self.problems.found.append(f"`{name}` needs a `class_path` such as my_module.MyClass, got {path!r}")
            return None
        # The section drops nulls, which are values like any other to the user's class.
        values = given["init_args"] if isinstance(given.get("init_args"), dict) else arguments.values
        self.problems.require(_survives_json(values), f"the keys within `{name}.init_args` must be text")
        return {"class_path": path, "init_args": values}

    def choices(self, key: str, default: list[Any], check: Callable[[str, Any], None]) -> Choices:
        """One value, a list of equally likely ones, or a mapping from values to weights."""
        name, given, before = self.prefix + key, self.get(key, default), len(self.problems.found)
        values = given if isinstance(given, list | dict) else [given]
        choices = [[_whole(value), _whole(given[value]) if isinstance(given, dict) else 1] for value in values]
        self.problems.require(choices, f"`{name}` is empty")
        for value, weight in choices:
            check(name, value)
            self.problems.integer(f"{name}: {value}", weight, 1, maximum=_LARGEST_WEIGHT)
        return choices if len(self.problems.found) == before else [[value, 1] for value in default]


def _among(keys: list[str]) -> str:
    return f" (the keys are {', '.join(keys)})"


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _survives_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value)) == value
    except TypeError:
        return False


def _fault_space(faults: _Section) -> FaultSpace:
    problems = faults.problems

    def one_of(allowed: Iterable[str]) -> Callable[[str, Any], None]:
        return lambda name, value: problems.one_of(name, value, allowed)

    def between(minimum: int, maximum: float = float("inf")) -> Callable[[str, Any], None]:
        return lambda name, value: problems.integer(name, value, minimum, maximum=maximum)

    def bits(name: str, value: Any) -> None:
        (one_of(BIT_FIELDS) if isinstance(value, str) else between(0, 63))(name, value)

    def corruption(name: str, value: Any) -> None:
        if not (isinstance(value, str) and _IMPORT_PATH.fullmatch(value)):
            problems.one_of(name, value, CORRUPTIONS)

    return FaultSpace(
        sites=faults.choices("sites", [site for site in CAMPAIGN_SITES if site != "loss"], one_of(CAMPAIGN_SITES)),
        modules=faults.texts("modules", []),
        bits=faults.choices("bits", ["any"], bits),
        bit_counts=faults.choices("bit_counts", [1], between(1, MOST_BITS)),
        counts=faults.choices("counts", [1], between(1)),
        regions=faults.choices("regions", ["element"], one_of(REGIONS)),
        corruptions=faults.choices("corruptions", ["flip"], corruption),
        kinds=faults.choices("kinds", ["transient"], one_of(KINDS)),
        phases=faults.choices("phases", [30], between(0)),
        precisions=faults.choices("precisions", ["32-true"], one_of(PRECISIONS)),
    )


def _trainer(trainer: _Section) -> dict[str, Any]:
    options = dict(trainer.values)
    for key in options.keys() & {"accumulate_grad_batches", "limit_val_batches", "max_epochs", "max_steps"}:
        options[key] = trainer.integer(key, 1, 1)
    trainer.problems.positive("trainer.gradient_clip_val", trainer.get("gradient_clip_val"), optional=True)
    trainer.problems.one_of(
        "trainer.gradient_clip_algorithm", trainer.get("gradient_clip_algorithm", "norm"), ("norm", "value")
    )
    trainer.flag("deterministic")
    if (callbacks := trainer.get("callbacks")) is not None:
        numbered = {str(n): item for n, item in enumerate(callbacks if isinstance(callbacks, list) else [callbacks])}
        section = _Section(trainer.problems, "trainer.callbacks.", numbered, None)
        options["callbacks"] = [spec for key in numbered if (spec := section.spec(key))]
    return options


def _devices(top: _Section) -> list[str]:
    devices = top.texts("devices", ["cpu"])
    if devices == ["cpu"] or (devices and all(re.fullmatch(r"cuda(:\d+)?", device) for device in devices)):
        return devices
    top.problems.found.append(f"`devices` must be cpu, or a list of GPUs such as [cuda:0, cuda:1], got {devices}")
    return ["cpu"]


def _slurm(top: _Section) -> dict[str, Any] | None:
    if top.get("slurm") is None:
        return None
    slurm = top.section("slurm", ("tasks", "sbatch", "setup"))
    sbatch = slurm.section("sbatch", None).values
    for key, value in sbatch.items():
        top.problems.require(
            re.fullmatch(r"[a-z][a-z_-]*", str(key)) and isinstance(value, str | int) and str(value).isprintable(),
            f"`slurm.sbatch.{key}` must be an option of sbatch with one line as its value, got {value!r}",
        )
    return {"tasks": slurm.integer("tasks", 16, 1), "sbatch": sbatch, "setup": slurm.texts("setup", [])}


def _check_together(plan: Plan, problems: Problems) -> None:
    faults = plan.faults
    problems.require(
        not plan.step_trials or set(values_of(faults.sites)) & set(STEP_SITES),
        f"`step_trials` needs one of the sites {', '.join(STEP_SITES)}; the others act after the gradient",
    )
    width = min(16 if "16" in precision else int(precision[:2]) for precision in values_of(faults.precisions))
    for bit in values_of(faults.bits):
        problems.require(
            isinstance(bit, str) or bit < width,
            f"`faults.bits` has {bit}, but `faults.precisions` has values of {width} bits; name a field in its place",
        )
    problems.require(
        plan.trainer.get("max_steps", plan.last_step) >= plan.last_step,
        f"`trainer.max_steps` must be at least {plan.last_step}, the last phase and the steps after it",
    )
    problems.require(
        plan.checkpoint is None or user_path(plan.checkpoint).is_file(),
        f"`checkpoint`: there is no file {plan.checkpoint}",
    )
