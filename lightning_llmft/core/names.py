"""Shell-style patterns over module and parameter names."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from lightning_llmft.core.errors import ConfigurationError
from lightning_llmft.core.state import plain_name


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
