"""What a model and its optimizers are made of, so that a change of structure can be taken back."""

import functools
from collections.abc import Iterable
from operator import is_
from typing import Any


class Layout:
    """The members that some dicts and lists have now, by identity."""

    def __init__(self, containers: Iterable[Any]) -> None:
        # TorchScript's tables are neither, and never change.
        self._held = [(one, one.copy()) for one in containers if isinstance(one, dict | list)]

    @functools.cached_property
    def _identities(self) -> list[int]:
        return [id(part) for container, members in self._held for part in (container, *_parts(members))]

    def is_like(self, other: "Layout") -> bool:
        return self is other or self._identities == other._identities

    def restore(self) -> None:
        for container, members in self._held:
            if len(container) != len(members) or not all(map(is_, _parts(container), _parts(members))):
                container.clear()
                container.update(members) if isinstance(container, dict) else container.extend(members)


def _parts(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container
