"""The callback that measures what a run reads and writes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.base import LLMFTCallback, find_callback
from lightning_llmft.integrations.host import local_folder
from lightning_llmft.integrations.lightning.host import collectives_of
from lightning_llmft.integrations.lightning.phases import follow_fit
from lightning_llmft.io import phases
from lightning_llmft.io.meter import Origin
from lightning_llmft.io.profile import bound_by_io
from lightning_llmft.io.recording import Recording
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.text import say


class IOProfiler(LLMFTCallback):
    """Records bytes, operations and time for each phase and rank, from the operating system's counters.

    The phase ``setup`` begins when the profiler is made, so make it first to include loading the model.

    Args:
        dirpath: Gets ``io.json``, and ``timeline.json`` for Perfetto. Those of an earlier run are renamed.
        verbose: At the end, print how long training waited.
    """

    def __init__(self, dirpath: str | Path, *, verbose: bool = True) -> None:
        with Problems("IOProfiler") as problems:
            problems.require(dirpath is not None and dirpath != "", "`dirpath` must name a folder")
            problems.path("dirpath", dirpath)
            problems.flag("verbose", verbose)
        self.dirpath, self.verbose = local_folder(dirpath), verbose
        with Problems("IOProfiler") as problems:
            problems.require(not self.dirpath.is_file(), f"`dirpath` must be a folder, but {dirpath} is a file")
        self._origin: Origin | None = Origin.now()

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Counts what a ``with`` block does under that phase: your own validation or checkpoint, say."""
        with Problems("IOProfiler.phase") as problems:
            problems.one_of("name", name, phases.PHASES)
        return phases.phase(name)

    def _reset(self) -> None:
        pass

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            if self.verbose and trainer.is_global_zero:
                say(f"IOProfiler profiles a fit alone, so `trainer.{trainer.state.fn.value}` is not recorded.")  # type: ignore[union-attr]
            return
        find_callback(trainer, IOProfiler)  # refuses a second one
        recording, finish = self._start(collectives_of(trainer))

        def count_step() -> None:
            recording.steps += 1

        follow_fit(trainer, count_step, finish)

    def _start(self, collectives: Collectives) -> tuple[Recording, Callable[[bool], None]]:
        """The function ends it. Its argument says whether every rank calls it."""
        origin, self._origin = self._origin or Origin.now(), None
        recording = Recording(self.dirpath, origin, collectives.rank, collectives.size)

        def finish(together: bool) -> None:
            if (
                (profile := recording.finish(collectives.gather if together else None))
                and self.verbose
                and collectives.rank == 0
            ):
                say(f"{bound_by_io(profile)} The I/O profile is in {recording.path}.")

        return recording, finish
