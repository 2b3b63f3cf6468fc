"""The event log."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from lightning_llmft.files.jsonl import JsonLinesWriter
from lightning_llmft.integrations.host import Host

EVENT_LOG_VERSION = 1


class EventLog:
    """Rank 0 writes what all ranks agree on. Another rank's own events go to a file with its number."""

    def __init__(self, host: Host, path: Path | None) -> None:
        self._host = host
        self.path = path or host.folder / "llmft-events.jsonl"
        if rank := host.collectives.rank:
            self.path = self.path.with_stem(f"{self.path.stem}-rank{rank}")
        self._writer = JsonLinesWriter(self.path, EVENT_LOG_VERSION)

    def write(self, event: str, /, **fields: object) -> None:
        if self._host.collectives.rank == 0:
            self.write_all(event, [fields])

    def write_all(self, event: str, records: Iterable[dict[str, object]]) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        common: dict[str, object] = {"event": event, "time": time, "step": self._host.step}
        self._writer.write(*(common | fields for fields in records))
