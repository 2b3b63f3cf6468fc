"""One run of the profiler on one rank, from its first phase to its files."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.io import phases
from lightning_llmft.io.meter import Meter, Origin, Timeline
from lightning_llmft.io.profile import PROFILE_NAME, keep_earlier, profile_of, write_profile
from lightning_llmft.io.schema import FOLDER_VARIABLE

Gather = Callable[[dict[str, Any]], list[dict[str, Any]]]


class Recording:
    """Until the ranks meet at a normal end, each keeps a profile of its own. No failure to write stops the run."""

    def __init__(self, folder: Path, origin: Origin, rank: int, size: int) -> None:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or folder)
        suffix = f"-rank{rank}" if rank else ""
        self.path = (folder / PROFILE_NAME).with_stem(f"io{suffix}")
        self._rank, self._size, self.steps = rank, size, 0  # optimizer steps so far
        self._has_warned = self._is_closed = False
        timeline = folder / f"timeline{suffix}.json"
        self._attempt(lambda: folder.mkdir(parents=True, exist_ok=True))
        self._attempt(lambda: keep_earlier(self.path, timeline))
        self._timeline = Timeline(timeline, rank)
        self._meter = Meter(origin, rank, self._timeline, self._save)
        self._stop_listening = phases.listen(self._meter.switch)

    def finish(self, gather: Gather | None) -> dict[str, Any] | None:
        """``gather`` is given at a normal end, where every rank comes. Returns the profile, the first time."""
        if self._is_closed:
            return None
        self._is_closed = True
        self._stop_listening()
        self._meter.close()
        if gather is None:
            return self._profile([self._meter.record()], complete=False)
        profile = self._profile(gather(self._meter.record()), complete=True)
        self._attempt(lambda: self.path.unlink() if self._rank else write_profile(self.path, profile))
        return profile

    def _profile(self, ranks: list[dict[str, Any]], *, complete: bool) -> dict[str, Any]:
        return profile_of(ranks, started=self._meter.started, steps=self.steps, size=self._size, complete=complete)

    def _save(self) -> None:
        self._attempt(self._timeline.flush)
        self._attempt(lambda: write_profile(self.path, self._profile([self._meter.record()], complete=False)))

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"Cannot write {self.path} ({error}). Training goes on.", LLMFTWarning, stacklevel=2)
