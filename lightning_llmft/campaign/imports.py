"""The classes and functions that a plan names."""

import inspect
from importlib import import_module
from typing import Any

from lightning_llmft.arguments import Problems, suggestion
from lightning_llmft.campaign.plan import Plan, Spec, values_of
from lightning_llmft.errors import ConfigurationError


def resolve(path: str) -> Any:
    parts = path.split(".")
    if parts[0] == "__main__":
        raise ConfigurationError(f"workers cannot import {path} from the running script; move it into a module")
    found = import_module(parts[0])
    for depth, name in enumerate(parts[1:], 1):
        if not hasattr(found, name):
            owner = ".".join(parts[:depth])
            try:
                import_module(f"{owner}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{owner}.{name}":
                    raise
                names = {known.lower(): known for known in dir(found)}
                near = suggestion(name, names)
                near = next((near.replace(repr(key), repr(names[key])) for key in names if repr(key) in near), "")
                raise ConfigurationError(f"{owner} has no {name}{near}") from None
        found = getattr(found, name)
    return found


def build(spec: Spec, *arguments: Any) -> Any:
    return resolve(spec["class_path"])(*arguments, **_built(spec.get("init_args") or {}))


def _built(value: Any) -> Any:
    if isinstance(value, dict):
        return build(value) if "class_path" in value else {key: _built(inner) for key, inner in value.items()}
    return [_built(inner) for inner in value] if isinstance(value, list) else value


def check_imports(plan: Plan, problems: Problems) -> None:
    """Builds nothing, because a large model takes minutes to load."""
    specs = {"model": plan.model, "data": plan.data, "optimizer": plan.optimizer, "loss": plan.loss}
    specs |= {f"trainer.callbacks.{n}": spec for n, spec in enumerate(plan.trainer.get("callbacks", ()))}
    for key, spec in specs.items():
        if spec and (target := _callable(key, spec["class_path"], problems)):
            _check_arguments(key, target, spec["init_args"], problems)
    for corruption in values_of(plan.faults.corruptions):
        if "." in corruption:
            _callable("faults.corruptions", corruption, problems)
    if plan.loss and plan.metric:
        _callable("metric", plan.metric, problems)
    if plan.protection:
        try:
            resolve("lightning_llmft.DualRecovery")(**plan.protection)
        except ConfigurationError as error:
            problems.found.append(f"`protection`: {error}")


def _callable(key: str, path: str, problems: Problems) -> Any:
    try:
        target = resolve(path)
    except Exception as error:  # importing runs the user's code
        cause = str(error) if isinstance(error, ConfigurationError) else f"{type(error).__name__}: {error}"
        if path.startswith("lightning_llmft.finetune") and isinstance(error, ImportError):
            cause += '. In a clone of the project, run: pip install ".[recipes]"'
        problems.found.append(f"`{key}`: cannot import {path}: {cause}")
        return None
    problems.require(callable(target), f"`{key}`: {path} is neither a class nor a function")
    return target if callable(target) else None


def _check_arguments(key: str, target: Any, given: dict[str, Any], problems: Problems) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # a built-in without a signature
        return
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in given:
            known = name in parameters
            problems.require(known, f"`{key}.init_args.{name}` is not an argument{suggestion(name, parameters)}")
