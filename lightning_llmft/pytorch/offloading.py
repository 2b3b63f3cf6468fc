"""What accelerate's hooks keep private: where a module of a ``device_map`` computes, and where its weights wait."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_llmft.pytorch.modules import plain_name

HOOK = "_hf_hook"
# The hook stands in ``forward``, and calls what it finds under this name.
HOOKED_FORWARD = "_old_forward"


class Offloaded(NamedTuple):
    """A tensor that is in ``table`` only while its module runs. ``store`` is None if it comes from disk."""

    name: str
    table: dict[str, Any]
    key: str
    store: dict[str, Any] | None
    stored_key: str


def offloaded_tensors(model: nn.Module) -> list[Offloaded]:
    found = []
    for path, module in model.named_modules():
        for hook in (hook for hook in _hooks(module) if getattr(hook, "offload", False)):
            for inner_path, inner in module.named_modules() if hook.place_submodules else [("", module)]:
                for table, key in _entries(inner, with_buffers=hook.offload_buffers):
                    relative = f"{inner_path}.{key}".lstrip(".")
                    name = plain_name(f"{path}.{relative}".lstrip("."))
                    found.append(Offloaded(name, table, key, *_stored(hook.weights_map, relative)))
    return found


def computing_devices(model: nn.Module, default: torch.device) -> set[torch.device]:
    """The accelerators that the model's passes run on, or else ``default``."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    named = (getattr(hook, "execution_device", None) for module in model.modules() for hook in _hooks(module))
    devices.update(_with_index(torch.device(one)) for one in named if one is not None)
    return {device for device in devices if device.type not in ("cpu", "meta")} or {default}


def _with_index(device: torch.device) -> torch.device:
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


def _hooks(module: nn.Module) -> Iterator[Any]:
    hooks = [vars(module)[HOOK]] if HOOK in vars(module) else []
    for hook in hooks:  # which grows
        hooks += getattr(hook, "hooks", ())
        yield hook


def _entries(module: nn.Module, *, with_buffers: bool) -> Iterator[tuple[dict[str, Any], str]]:
    tables: list[dict[str, Any]] = [module._parameters, *[module._buffers] * with_buffers]
    for table in tables:
        for key, tensor in table.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield table, key


def _stored(weights: Any, key: str) -> tuple[dict[str, Any] | None, str]:
    """Reads nothing from disk."""
    while hasattr(weights, "prefix"):
        weights, key = weights.dataset, weights.prefix + key
    store = getattr(weights, "state_dict", weights)
    return store if isinstance(store, dict) and key in store else None, key
