"""A model's modules: their names, their outputs, and which of them are compiled."""

import copy
import difflib
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lightning_llmft.errors import ConfigurationError


def plain_name(name: str) -> str:
    """A module or parameter name without the levels that ``torch.compile`` and FSDP1 add."""
    for level in ("_orig_mod", "_fsdp_wrapped_module"):
        name = name.replace(f".{level}", "").removeprefix(f"{level}.")
    return name


def is_layer(module: nn.Module) -> bool:
    """A leaf, or an owner of parameters: mixture-of-experts weights sit on modules that are not leaves."""
    return not module._modules or any(value is not None for value in module._parameters.values())


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, plain_name(pattern))


def matching(names: Iterable[str], pattern: str, argument: str) -> list[str]:
    """The names that fit ``pattern``. To match nothing is an error that lists the nearest names."""
    known = list(names)
    if found := [name for name in known if matches(name, pattern)]:
        return found
    wanted = pattern.strip("*.").lower()
    depth = wanted.count(".") + 1

    def likeness(name: str) -> float:
        # Patterns usually name the end of a path, so the end counts as much as the whole.
        forms = (name.lower(), ".".join(name.lower().split(".")[-depth:]))
        return max(difflib.SequenceMatcher(None, wanted, form).ratio() for form in forms)

    near = ", ".join(sorted(known, key=likeness, reverse=True)[:5]) or "none"
    raise ConfigurationError(f"{argument} {pattern!r} matches nothing. Nearest names: {near}.")


def _main_key(output: Any) -> Any:
    entries = enumerate(output) if isinstance(output, tuple | list) else output.items()
    for key, value in entries:
        if isinstance(value, Tensor) and value.is_floating_point():
            return key
    return None


def main_output(output: Any) -> Tensor | None:
    """The output itself, or the first floating-point tensor of a tuple, list or mapping."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, tuple | list | Mapping) and (key := _main_key(output)) is not None:
        return output[key]
    return None


def with_main_output(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """``output`` with ``change`` applied to its main tensor."""
    if main_output(output) is None:
        return output
    if isinstance(output, Tensor):
        return change(output)
    key = _main_key(output)
    changed = list(output) if isinstance(output, tuple) else copy.copy(output)
    changed[key] = change(output[key])
    if not isinstance(output, tuple):
        return changed
    kind: Any = type(output)
    return kind(*changed) if hasattr(output, "_fields") else kind(changed)


def compiled_modules(model: nn.Module) -> set[nn.Module]:
    """Modules that were compiled, with everything inside them. Compiled free functions cannot be seen."""
    return {inner for module in model.modules() if _is_compiled(module) for inner in module.modules()}


def _is_compiled(module: nn.Module) -> bool:
    own = vars(module)
    return (
        "_orig_mod" in module._modules
        or not isinstance(own.get("_compiled_call_impl"), MethodType | None)  # a method is our probe
        or hasattr(own.get("forward", getattr(type(module), "forward", None)), "_torchdynamo_orig_callable")
    )
