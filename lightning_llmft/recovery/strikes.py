"""The record of which devices had faults. It outlasts restarts, which a checkpoint from before them cannot."""

import json
import warnings
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lightning_llmft.errors import ConfigurationError, LLMFTWarning
from lightning_llmft.files.jsonl import JsonLinesWriter
from lightning_llmft.pytorch.collectives import Collectives, Place
from lightning_llmft.records import PROOFS_TO_EXCLUDE, Grade, Incident, Verdict
from lightning_llmft.text import listed

STRIKE_LOG_VERSION = 1
STRIKE_LOG_NAME = "llmft-strikes.jsonl"


class Strikes:
    """Every rank counts, and rank 0 reads and writes the log. In a drill, an injector stands in for the hardware."""

    def __init__(self, path: Path, limit: int | None, collectives: Collectives, is_drill: bool) -> None:
        self.path, self.limit, self._is_drill = path, limit, is_drill
        self._writer = JsonLinesWriter(path, STRIKE_LOG_VERSION) if collectives.rank == 0 else None
        records = _earlier_records(path) if collectives.rank == 0 else []
        # A drill's proofs never count against the real device.
        proven = [one for one in records if one.get("evidence") == Grade.PROOF and one.get("drill") == is_drill]
        self._counts, self._proofs = collectives.broadcast((_by_place(records), _by_place(proven)))

    def count(self, place: Place) -> int:
        return self._counts[place]

    def is_last_chance(self, place: Place) -> bool:
        """Whether the next proof is the one that puts it on the exclude list."""
        return self._proofs[place] == PROOFS_TO_EXCLUDE - 1

    def add(self, incident: Incident, places: Mapping[int, Place]) -> None:
        self._counts.update(places.values())
        self._proofs.update(places.values() if incident.evidence == Grade.PROOF else ())
        records = (
            {
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                **place._asdict(),
                "rank": rank,
                "step": incident.step,
                "verdict": incident.verdict.value,
                "evidence": incident.evidence,
                "drill": self._is_drill,
                "exclude": incident.verdict == Verdict.PERSISTENT or self._proofs[place] >= PROOFS_TO_EXCLUDE,
            }
            for rank, place in places.items()
        )
        if self._writer and places:
            self._writer.write(*records)


def _earlier_records(path: Path) -> list[dict[str, Any]]:
    try:
        return read_strikes(path) if path.exists() else []
    except (ConfigurationError, OSError) as error:
        warnings.warn(f"{error} Earlier strikes are not counted.", LLMFTWarning, stacklevel=2)
        return []


def _by_place(records: list[dict[str, Any]]) -> Counter[Place]:
    return Counter(Place(record["host"], record["device"]) for record in records)


def read_strikes(path: Path) -> list[dict[str, Any]]:
    """Lines that a kill has cut short are passed over with a warning. People edit this file, to pardon a host."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"Cannot read the strike log {path}: {error}.") from error
    records, unreadable = [], []
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(version := record.get("version"), int):
            if version > STRIKE_LOG_VERSION:
                raise ConfigurationError(f"{path}, line {number}, has version {version}. Upgrade lightning-llmft.")
            kinds = {"host": str, "device": str, "step": int, "exclude": bool}
            if all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
                records.append(record)
                continue
        unreadable.append(str(number))
    if unreadable:
        warnings.warn(
            f"{path}: passed over what is no strike, on line {listed(unreadable)}.", LLMFTWarning, stacklevel=2
        )
    return records
