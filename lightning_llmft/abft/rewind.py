"""Putting back what a forward pass changed, so that it can run again: random generators, and a key-value cache."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# Caches that only append, or write each position once. Others roll or overwrite what they hold.
_REWINDABLE = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "StaticLayer",
    "DynamicCache",
    "StaticCache",
    "EncoderDecoderCache",
}


def can_rewind(arguments: Iterable[Any]) -> bool:
    return all(type(holder).__name__ in _REWINDABLE for argument in arguments for holder in _holders(argument))


def remember(arguments: Iterable[Any], device: torch.device) -> Callable[[], None]:
    """A cache that grows replaces its tensors, and one of fixed size writes the same places again."""
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    generators = torch.get_rng_state(), backend and backend.get_rng_state(device)
    holders = [holder for argument in arguments for holder in _holders(argument)]
    saved = [{key: _kept(value) for key, value in vars(holder).items()} for holder in holders]

    def rewind() -> None:
        torch.set_rng_state(generators[0])
        if backend:
            backend.set_rng_state(generators[1], device)
        for holder, entries in zip(holders, saved, strict=True):
            vars(holder).clear()
            vars(holder).update({key: restore() for key, restore in entries.items()})

    return rewind


def _holders(value: Any) -> list[Any]:
    if not any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__):
        return []
    members = (one for inner in vars(value).values() for one in (inner if isinstance(inner, list) else [inner]))
    return [value, *(holder for member in members for holder in _holders(member))]


def _kept(value: Any) -> Callable[[], Any]:
    if isinstance(value, Tensor) and value.numel() == 1:  # a length, which is counted in place
        count = value.clone()
        return lambda: value.copy_(count)
    if isinstance(value, list | dict):
        members = value.copy()
        return members.copy
    return lambda: value
