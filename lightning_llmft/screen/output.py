"""An outcome as text and as JSON."""

import socket
from datetime import UTC, datetime
from typing import Any

from lightning_llmft.screen.outcome import Device, Outcome, caught_one_in
from lightning_llmft.text import aligned, printable

FORMAT_VERSION = 1
_FAMILIES = ("product", "attention", "other")


def not_tested(outcome: Outcome) -> list[str]:
    tested = [one for one in outcome.devices if one.executions]
    missed = ["rarer errors", "links between devices and hosts", "most of the memory", "other kernels and shapes"]
    if lacking := dict.fromkeys(name for one in tested for name in one.lacking):
        missed.append(f"formats without a kernel here ({', '.join(lacking)})")
    if any(one.uuid is None for one in tested):
        missed.append("most CPU cores")
    if any(one.uuid for one in tested):
        missed.append("faults that need a hot device")
    if any(one.compared_rounds == 0 for one in tested):
        missed.append("faults that repeat exactly and break no identity")
    return missed


def as_text(outcome: Outcome) -> str:
    """The first line stands alone."""
    parts = [outcome.summary]
    notes = [f"node: {problem}" for problem in outcome.problems]
    for device in outcome.devices:
        notes.append(f"{device.label}: {device.verdict}" + (f": {device.reason}" if device.reason else ""))
        notes += [f"  evidence: {device.evidence}"] if device.evidence else []
        notes += [f"  its evidence could not be saved: {device.evidence_failure}"] if device.evidence_failure else []
    if len(notes) > 1:
        parts.append("\n".join(map(printable, notes)))
    if passed := [one for one in outcome.devices if one.executions and not one.proof]:
        names = list(dict.fromkeys(name for one in passed for name in one.executions))
        rows = [["device", *names], *([one.name, *(_rate(one, name) for name in names)] for one in passed)]
        parts.append(f"With 95% confidence it would have caught errors in this share of operators:\n{aligned(rows)}")
        parts.append(f"It could have missed: {'; '.join(not_tested(outcome))}.")
    return "\n\n".join(parts)


def _rate(device: Device, format: str) -> str:
    count = caught_one_in(device.executions[format].total()) if format in device.executions else 0
    return f"1 in {count:,}" if count else "-"


def as_record(outcome: Outcome) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "verdict": outcome.verdict,
        "summary": outcome.summary,
        "drill": outcome.drill,
        "host": socket.gethostname(),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(outcome.seconds, 1),
        "seed": outcome.seed,
        "torch": outcome.torch,
        "problems": outcome.problems,
        "devices": [_device_record(one) for one in outcome.devices],
        "not_tested": not_tested(outcome),
    }


def _device_record(device: Device) -> dict[str, Any]:
    formats = {
        name: {
            "executions": {family: counts[family] for family in _FAMILIES},
            "catches_one_in": caught_one_in(counts.total()),
        }
        for name, counts in device.executions.items()
    }
    return {
        "device": device.name,
        "uuid": device.uuid,
        "model": device.model,
        "verdict": device.verdict,
        "reason": device.reason,
        "check": device.check,
        "evidence": device.evidence,
        "formats": formats,
        "identities": device.identities,
        "compared_rounds": device.compared_rounds,
    }
