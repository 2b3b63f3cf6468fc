"""Whether a framework still has the private names that its adapter uses.

No release is refused for its number. One that has the names goes on to the self-test, which shows whether they
still mean the same.
"""

from collections.abc import Iterable
from importlib.metadata import version
from operator import attrgetter

from lightning_llmft.errors import UnsupportedSetup


def require_names(package: str, owner: object, dotted_names: Iterable[str]) -> None:
    """``package`` is the distribution that ``owner`` comes from."""
    if missing := [name for name in dotted_names if not _has(owner, name)]:
        kind = (owner if isinstance(owner, type) else type(owner)).__name__
        raise UnsupportedSetup(
            f"lightning_llmft cannot work with {package} {version(package)}: its {kind} lacks {', '.join(missing)}. "
            f"Install a {package} that docs/trainers.md lists as tested, or upgrade lightning-llmft."
        )


def _has(owner: object, dotted_name: str) -> bool:
    try:
        attrgetter(dotted_name)(owner)
    except AttributeError:
        return False
    return True
