"""Whether training waits for I/O."""

from typing import Any

from lightning_llmft.text import byte_size

# Below this share of the training time, even storage without any delay would gain little.
BOUND_FROM = 0.1
_WAITS = {"data": "batches", "checkpoint": "checkpoints", "snapshot": "snapshots"}


def bound_by_io(profile: dict[str, Any]) -> str:
    phases = profile["phases"]
    waits = {phase: phases[phase]["waited_seconds"] for phase in _WAITS}
    if not profile["steps"] or not (total := sum(waits.values()) + phases["step"]["waited_seconds"]):
        return "No step was completed, so it is unknown whether training is bound by I/O."
    share, worst = sum(waits.values()) / total, max(waits, key=lambda phase: waits[phase])
    parts = ", ".join(f"{waits[phase] / total:.1%} for {what}" for phase, what in _WAITS.items() if waits[phase])
    text = (
        f"Training is {'' if share >= BOUND_FROM else 'not '}bound by I/O: it waited {share:.1%} of its time ({parts})."
    )
    if share >= BOUND_FROM and worst == "data" and (fetched := phases["data"]["storage_bytes_read"]) is not None:
        if fetched <= 0.01 * (phases["data"]["bytes_read"] or 0):
            text += " Next to nothing came from a local disk, so suspect decoding, too few workers, or the network."
        else:
            text += f" {byte_size(fetched)} of the batches came from storage."
    return text
