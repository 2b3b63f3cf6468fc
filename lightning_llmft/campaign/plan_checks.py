"""From what the user wrote to a ``Plan``, or to a list of all that is wrong with it."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral, Real
from os import PathLike
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lightning_llmft.arguments import install_hint, suggestion, user_path
from lightning_llmft.campaign import plan as schema
from lightning_llmft.campaign.plan import PLAN_VERSION, STEP_SITES, Plan, resolve, values_of
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.yaml_files import DEEPEST, MOST_VALUES, TOO_LARGE

_SECTIONS: dict[str, type[BaseModel]] = {
    "": Plan,
    "faults": schema.FaultSpace,
    "trainer": schema.TrainerOptions,
    "protection": schema.ProtectionOptions,
    "slurm": schema.SlurmOptions,
}
_WITHOUT_RECOVERY = {"recovery", "check_matmuls", "check_operators", *schema.OF_DETECTOR}
# By the type of pydantic's error, where its own words are a programmer's.
_EXPECTED = {
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "True or False",
    "string_type": "text",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def refusal(problems: Iterable[str]) -> ConfigurationError:
    return ConfigurationError("The plan cannot run:" + "".join(f"\n  - {problem}" for problem in problems))


def checked_plan(written: Any) -> Plan:
    if not isinstance(given := _plain(written, "", 0, iter(range(MOST_VALUES))), dict):
        raise refusal(["it must be a mapping with keys such as `model`, `data` and `full_trials`"])
    if (version := given.get("version")) not in (None, PLAN_VERSION):
        raise refusal([f"`version` is {version!r}, and this release reads plans of version {PLAN_VERSION}"])
    problems = ["`model` is missing"] if given.get("model") is None else []
    if not given.get("full_trials"):
        problems += [] if given.get("step_trials") else ["give `step_trials`, `full_trials` or both"]
        problems += ["`paired` needs `full_trials`"] if given.get("paired") in (True, "damaged") else []
    try:
        plan = Plan.model_validate(given)
    except ValidationError as failure:
        problems += map(_described, failure.errors())
        plan = Plan.model_validate(_without(given, [error["loc"] for error in failure.errors()]))
    if problems := [*problems, *_conflicts(plan)]:
        # Imports take seconds, so a plan that looks right leaves them to its first worker.
        raise refusal([*problems, *import_problems(plan)])
    return plan


def _plain(value: Any, place: str, depth: int, budget: Iterator[int]) -> Any:
    """Classes and functions become their import paths, because workers are processes of their own."""
    if next(budget, None) is None or depth > DEEPEST:
        raise refusal([TOO_LARGE])
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real) and (isinstance(value, Integral) or math.isfinite(value)):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(inner, f"{place}.{key}".lstrip("."), depth + 1, budget) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner, place, depth + 1, budget) for inner in value]
    if callable(value) and "<" not in getattr(value, "__qualname__", "<"):
        return f"{value.__module__}.{value.__qualname__}"
    raise ConfigurationError(
        f"The plan's `{place}` is a {type(value).__name__}, which a worker process cannot be given. Use plain "
        "values, and classes or functions from the top level of a module."
    )


def _described(error: ErrorDetails) -> str:
    place, kind = error["loc"], error["type"]
    if kind in ("extra_forbidden", "invalid_key"):
        keys = _SECTIONS.get(".".join(map(str, place[:-1])), schema.Call).model_fields
        hint = suggestion(place[-1], keys) or f" (the keys are {', '.join(keys)})"
        return f"`{'.'.join(map(str, place))}` is not a key{hint}"
    name = f"`{'.'.join(part for part in place if isinstance(part, str))}`"
    if place[0] == "faults" and place[3:] == (1,):
        name = f"a weight in {name}"
    if kind in ("value_error", "too_short"):
        return f"{name} {error['ctx'].get('error', 'is empty')}"
    expected = _EXPECTED.get(kind, error["msg"].removeprefix("Input should be "))
    return f"{name} must be {expected}, got {error['input']!r}"


def _without(given: dict[Any, Any], wrong: list[tuple[Any, ...]]) -> dict[Any, Any]:
    """With defaults in place of the wrong values, so that checking can go on."""
    kept = {key: value for key, value in given.items() if isinstance(key, str)}
    for key in {place[0] for place in wrong} & kept.keys():
        section, inner = kept.pop(key), [place[1:] for place in wrong if place[0] == key]
        if key in _SECTIONS and all(inner):
            kept[key] = _without(section, inner)
    return kept


def _conflicts(plan: Plan) -> Iterator[str]:
    if plan.step_trials and set(STEP_SITES).isdisjoint(values_of(plan.faults.sites)):
        yield f"`step_trials` needs one of the sites {', '.join(STEP_SITES)}; the others need a full trial"
    if values_of(plan.faults.rates) != ["once"] and "operator" not in values_of(plan.faults.sites):
        yield "`faults.rates` applies only to the site operator, which `faults.sites` does not have"
    width = min(16 if "16" in precision else int(precision[:2]) for precision in values_of(plan.faults.precisions))
    for bit in values_of(plan.faults.bits):
        if isinstance(bit, int) and bit >= width:
            yield f"`faults.bits` has {bit}, but `faults.precisions` has values of {width} bits; name a field instead"
    if plan.trainer.get("max_steps", plan.last_step) < plan.last_step:
        yield f"`trainer.max_steps` must be at least {plan.last_step}, the last phase and the steps after it"
    if plan.checkpoint is not None and not user_path(plan.checkpoint).is_file():
        yield f"`checkpoint`: there is no file {plan.checkpoint}"


def unused_keys(plan: Plan) -> Iterator[str]:
    """Such a plan runs, but not as its author may think."""
    faults = plan.faults
    if plan.protection and not plan.paired:
        yield "`protection` has no effect without `paired`, so no trial is protected."
    if plan.protection.get("recovery") is False and (keys := sorted(plan.protection.keys() - _WITHOUT_RECOVERY)):
        yield f"With `recovery: false`, these keys of `protection` have no effect: {', '.join(keys)}."
    if values_of(faults.rates) != ["once"] and "transient" not in values_of(faults.kinds):
        yield "`faults.rates` has no effect: a bad device makes transient faults, and `faults.kinds` has none."
    if faults.modules and values_of(faults.sites) == ["operator"]:
        yield "`faults.modules` has no effect, since the site operator strikes anywhere in the model."


def import_problems(plan: Plan) -> Iterator[str]:
    """Builds nothing, because a large model takes minutes to load."""
    specs = {"model": plan.model, "data": plan.data, "optimizer": plan.optimizer, "loss": plan.loss}
    specs |= {f"trainer.callbacks.{n}": spec for n, spec in enumerate(plan.trainer.get("callbacks", ()))}
    for key, spec in specs.items():
        if spec:
            yield from _call_problems(key, spec["class_path"], spec["init_args"])
    for corruption in values_of(plan.faults.corruptions):
        if "." in corruption:
            yield from _call_problems("faults.corruptions", corruption)
    if plan.loss and plan.metric:
        yield from _call_problems("metric", plan.metric)
    if plan.protection:
        try:
            resolve("lightning_llmft.campaign.protection.protection")(plan.protection)
        except ConfigurationError as error:
            yield f"`protection`: {error}"


def _call_problems(key: str, path: str, arguments: Iterable[str] = ()) -> list[str]:
    try:
        target = resolve(path)
    except Exception as error:  # importing runs the user's code
        lacks_extra = path.startswith("lightning_llmft.finetune") and isinstance(error.__context__, ImportError)
        return [f"`{key}`: cannot import {path}: {error}" + (f". {install_hint('recipes')}" if lacks_extra else "")]
    if not callable(target):
        return [f"`{key}`: {path} is neither a class nor a function"]
    with suppress(ValueError):  # a built-in without a signature
        known = inspect.signature(target).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in known.values()):
            unknown = (name for name in arguments if name not in known)
            return [f"`{key}.init_args.{name}` is not an argument{suggestion(name, known)}" for name in unknown]
    return []
