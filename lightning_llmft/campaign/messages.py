"""JSON between processes and in result files."""

import json
import math
from multiprocessing.connection import Connection
from typing import Any


def encode(value: Any) -> bytes:
    """NaN and infinity become null, which keeps a column of numbers one for pandas."""
    return json.dumps(_finite(value), allow_nan=False, separators=(",", ":")).encode()


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    return [_finite(inner) for inner in value] if isinstance(value, list | tuple) else value


def send(connection: Connection, message: dict[str, Any]) -> None:
    connection.send_bytes(encode(message))


def receive(connection: Connection) -> dict[str, Any]:
    return json.loads(connection.recv_bytes())
