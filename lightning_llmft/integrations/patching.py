"""Wrapping a method of one object, and taking the wrapper off again in any order."""

from collections.abc import Callable
from typing import Any


class _Wrapper:
    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._was_own = name in vars(owner)
        self.__wrapped__ = getattr(owner, name)
        self._removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._removed:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """A learning-rate scheduler looks for the mark that it left on ``optimizer.step``."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def remove(self) -> None:
        """A wrapper that others have wrapped in turn stays as a pass-through until they are gone."""
        self._removed = True
        attributes = vars(self._owner)
        while isinstance(top := attributes.get(self._name), _Wrapper) and top._removed:
            if top._was_own:
                attributes[self._name] = top.__wrapped__
            else:
                del attributes[self._name]


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Routes ``owner.name(...)`` through ``around(original, ...)``. Returns the function that undoes it."""
    vars(owner)[name] = wrapper = _Wrapper(owner, name, around)
    return wrapper.remove
