"""The phases of one rank as a trace that Perfetto opens."""

import json
from pathlib import Path

# Bounds the file at about 40 MB. Validations, checkpoints and snapshots are recorded beyond it.
MOST_SPANS = 250_000
TIMELINE_VERSION = 1
_END = b"\n]}\n"


class Timeline:
    """The file is whole after every ``flush``, so a killed run leaves one."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path, self._rank = path, rank
        self._waiting: list[tuple[str, float, float, float, float]] = []
        self._size = self._spans = 0

    @property
    def is_backed_up(self) -> bool:
        return len(self._waiting) >= 2000

    @property
    def is_cut(self) -> bool:
        return self._spans > MOST_SPANS

    def add(self, phase: str, started: float, seconds: float, read: float, written: float) -> None:
        self._spans += 1
        if not self.is_cut or phase not in ("data", "step"):
            self._waiting.append((phase, started, seconds, read, written))

    def flush(self) -> None:
        spans, self._waiting = self._waiting, []
        text = "".join(
            f',\n{{"name":"{phase}","ph":"X","pid":{self._rank},"tid":0,"ts":{started * 1e6:.0f},'
            f'"dur":{int(seconds * 1e6) - (seconds > 1e-6)},'  # rounding must not make neighbours overlap
            f'"args":{{"bytes_read":{read:.0f},"bytes_written":{written:.0f}}}}}'
            for phase, started, seconds, read, written in spans
        )
        if not self._size:
            name = {"name": "process_name", "ph": "M", "pid": self._rank, "args": {"name": f"rank {self._rank}"}}
            text = f'{{"otherData":{{"version":{TIMELINE_VERSION}}},"traceEvents":[\n{json.dumps(name)}{text}'
        with self._path.open("r+b" if self._size else "wb") as file:
            file.seek(self._size)
            file.write(text.encode() + _END)
            file.truncate()
        self._size += len(text)
