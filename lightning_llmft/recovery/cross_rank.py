"""Running one rank's batch on all ranks. A replay cannot tell stuck hardware from bad data, but this can."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_llmft.engine.attribution import is_inflated, own_work_differs
from lightning_llmft.engine.events import NoSecondOpinion
from lightning_llmft.engine.monitor import Attempt
from lightning_llmft.engine.ports import Sink
from lightning_llmft.measure.scan import checksum
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.recovery.executor import Borrowed, Executor
from lightning_llmft.recovery.ports import RepeatableLoop
from lightning_llmft.recovery.python_state.state import PythonState
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.text import listed

# A severe alarm is a hundred times a record, so hardware that caused it is off by much more than this.
_FAR_APART = 10.0
# Takes the statistics of the rank whose batch it is, and this rank's.
_Differ = Callable[[StepStats, StepStats], bool]


@dataclass(eq=False)
class CrossRankCheck:
    """Attributes:
    is_possible: Whether every rank holds the whole model, and computes the same from the same batch.
    """

    _loop: RepeatableLoop
    _sink: Sink
    _log: StepLog
    _python_state: PythonState
    _executor: Executor
    _tolerance: ReplayTolerance

    def __post_init__(self) -> None:
        self._collectives = self._loop.collectives
        self.is_possible = self._loop.parallelism.has_whole_replicas

    def ask(self, suspect: int) -> tuple[bool, Attempt | None]:
        """Whether ``suspect`` alone gets a far larger result from its batch, and the new pass over the window."""
        if self.is_possible and not self._has_same_surroundings():
            return False, None
        odd, attempt = self._odd_ranks(suspect, lambda theirs, own: is_inflated(theirs, own, _FAR_APART))
        return odd == [suspect], attempt

    def self_test(self) -> Attempt | None:
        """A step may depend on its rank, through a private generator, say. Then differences prove nothing."""
        odd, attempt = self._odd_ranks(0, lambda theirs, own: own_work_differs(theirs, own, self._tolerance.value))
        if odd:
            self._switch_off(
                f"the same batch gave other results on rank {listed(map(str, odd))} than on the others. Either the "
                "step depends on its rank, or that device is faulty"
            )
        return attempt

    def _has_same_surroundings(self) -> bool:
        """A loss weight that the loop sets for each rank does not travel with the batch."""
        assert self._log.current is not None
        own = []
        for one in self._log.current.micro_batches:
            own.append(
                _comparable([self._loop.variables(one.context), self._python_state.attributes(one.python_state)])
            )
        return self._collectives.all(own == self._collectives.broadcast(own))

    def _switch_off(self, cause: str) -> None:
        self.is_possible = False
        message = f"step {self._loop.step}: {cause}. Suspect batches will not be run on other ranks."
        self._sink.event(NoSecondOpinion(message=message))

    def _odd_ranks(self, source: int, differ: _Differ) -> tuple[list[int], Attempt | None]:
        step = self._log.current
        assert step is not None and step.own_values is not None
        if not self.is_possible or self._collectives.any(step.has_edits) or (borrowed := self._borrow(source)) is None:
            return [], None
        with self._executor.excursion():
            # Twice, so that a transient fault does not condemn a device.
            odd = self._compare(borrowed, source, differ)
            odd = odd if odd and odd == self._compare(borrowed, source, differ) else []
            step.own_values.put_back()
            return odd, self._executor.window(rewind=True)

    def _borrow(self, source: int) -> list[Borrowed] | None:
        assert self._log.current is not None
        packed: bytes | str = b""
        if self._collectives.rank == source:
            micro_batches = self._log.current.micro_batches
            try:
                packed = pickle.dumps(
                    [Borrowed(one.batch, self._python_state.generators(one.python_state)) for one in micro_batches]
                )
            except Exception as error:  # pickle passes on whatever an object raises
                packed = str(error)
        if isinstance(packed := self._collectives.broadcast(packed, source), str):
            self._switch_off(f"the batch cannot be sent to another rank ({packed})")
            return None
        return pickle.loads(packed)

    def _compare(self, borrowed: list[Borrowed], source: int, differ: _Differ) -> list[int]:
        """The minority, or ``source`` if it stands against one other rank."""
        stats: StepStats = self._executor.unverified_window(borrowed)
        differs = self._collectives.gather(differ(self._collectives.broadcast(stats, source), stats))
        usual = sum(differs) * 2 >= len(differs)
        return [rank for rank, one in enumerate(differs) if one != usual]


def _comparable(value: object, depth: int = 5) -> object:
    """The numbers and texts within ``value``."""
    if isinstance(value, Tensor):
        return checksum(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, dict) and depth:
        return {str(key): _comparable(inner, depth - 1) for key, inner in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_comparable(inner, depth - 1) for inner in value]
    return repr(value) if isinstance(value, int | float | str) else None
