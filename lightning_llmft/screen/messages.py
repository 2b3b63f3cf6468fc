"""What the command and a device's process tell each other, a line of JSON at a time. Neither needs torch for it."""

import json
from dataclasses import dataclass
from typing import Any

# Libraries and the driver write to the same pipe.
_MARK = "llmft-screen "


@dataclass(frozen=True, kw_only=True)
class Order:
    """Attributes:
    stop_at: By ``time.monotonic``, which all processes of a machine share.
    is_burn_in: Whether it works until then, or ends after the usual amount.
    has_peers: Whether its results are compared with other devices'.
    """

    device: str
    seed: int
    stop_at: float
    is_burn_in: bool = False
    has_peers: bool = False
    drill: float | None = None
    evidence: str | None = None


def encoded(kind: str, **fields: Any) -> str:
    return f"\n{_MARK}{json.dumps({'kind': kind} | fields)}\n"


def decoded(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line.removeprefix(_MARK)) if line.startswith(_MARK) else None
    except ValueError:  # cut off by a crash
        return None
