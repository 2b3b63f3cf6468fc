"""Leaves a file for each proven fault, on the rank that had it. Nothing here may stop or change the run."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_llmft.engine.events import Event
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.evidence import files
from lightning_llmft.evidence.operands import on_host
from lightning_llmft.evidence.record import MOST_BYTES, Case, Record, operator_case, state_case
from lightning_llmft.measure.operator_checks import Sighting, WrongResult, gravest
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.pytorch.collectives import Place
from lightning_llmft.pytorch.devices import platform_of

FORMS = ("full", "no_inputs", "none")
# On each rank, from each start. A device may err in every step for days.
MOST_WITH_TENSORS, MOST_FILES = 8, 1000
# Wrong results may wait while the state is repaired, which may bring more of them.
_MOST_WAITING = 4
# The damaged tensor is held on the host during its repair.
_LARGEST_HELD = 8 * MOST_BYTES
# A device that has just erred may be out of memory, or lost.
_TROUBLE = RuntimeError, MemoryError


@dataclass(frozen=True)
class EvidenceFile(Event):
    file: str
    inputs: str | None
    rank: int | None
    host: str | None
    device: str | None
    kind: str
    summary: str
    platform: dict[str, str | None]


class EvidenceKeeper:
    """``home`` is the event log's folder."""

    def __init__(self, loop: Loop, sink: Sink, home: Path, form: str, is_drill: bool) -> None:
        self._loop, self._sink, self._home, self._form, self._is_drill = loop, sink, home, form, is_drill
        self._waiting: dict[WrongResult, tuple[Case, torch.device]] = {}
        self._operator: tuple[Case, torch.device] | None = None
        self._damaged: tuple[str, Tensor] | None = None
        self._files = self._files_with_tensors = 0
        self._has_warned = False

    @property
    def _keeps_tensors(self) -> bool:
        return self._form == "full" and self._files_with_tensors < MOST_WITH_TENSORS

    def witness(self, sighting: Sighting) -> None:
        """Within the operator's check, while its inputs are as they were."""
        if self._files >= MOST_FILES:
            return
        result, operator, args, kwargs, place, wrong, right = sighting
        with suppress(*_TROUBLE):  # the file then has the description alone
            options = {"has_majority": result.is_settled, "with_tensors": self._keeps_tensors}
            case = operator_case(operator, args, kwargs, wrong, right, result=place, **options)
            self._waiting = dict([*self._waiting.items(), (result, (case, wrong.device))][-_MOST_WAITING:])

    def choose(self, results: Sequence[WrongResult]) -> None:
        """This rank's share of the wrong results that are answered now."""
        self._operator = self._waiting.pop(gravest(results), None) if results else None

    def hold_damaged(self, names: Iterable[str]) -> None:
        """Before a repair of this rank's tensors ``names``. The first is compared with what the repair makes of it."""
        self._damaged = None
        with suppress(*_TROUBLE):
            for name in names:
                if (tensor := self._stored(name)) is not None and tensor.nbytes <= _LARGEST_HELD:
                    self._damaged = name, on_host(tensor)
                    return

    def release(self) -> None:
        self._damaged = None

    def _stored(self, name: str) -> Tensor | None:
        slot = self._loop.state.slots().get(name)
        tensor = inner_tensors(slot.tensor)[0] if slot else None
        return tensor if tensor is not None and tensor.layout == torch.strided and not tensor.is_complex() else None

    def leave(self, step: int, summary: str, places: Mapping[int, Place], *, of_operator: bool) -> None:
        """A collective. Without ``places``, the proof names no device, and rank 0 writes it down."""
        collectives, event = self._loop.collectives, None
        if (collectives.rank in places if places else collectives.rank == 0) and self._files < MOST_FILES:
            case, device = (self._operator if of_operator else self._state_case()) or (
                Case(Record(kind="other"), {}),
                collectives.device,
            )
            where = {"rank": collectives.rank, **places[collectives.rank]._asdict()} if places else {}
            fields = {"summary": summary, "step": step, "drill": self._is_drill, "platform": platform_of(device)}
            event = self._write(case.described(**where, **fields))
        for one in filter(None, collectives.gather(event)):
            self._sink.event(one)

    def _state_case(self) -> tuple[Case, torch.device] | None:
        if self._damaged:
            name, wrong = self._damaged
            with suppress(*_TROUBLE):
                if (now := self._stored(name)) is not None and (now.shape, now.dtype) == (wrong.shape, wrong.dtype):
                    case = state_case(name, wrong, on_host(now), with_tensors=self._keeps_tensors)
                    if case.record.differences and case.record.differences.count:  # or it could not be repaired
                        return case, now.device
        return None

    def _write(self, case: Case) -> EvidenceFile | None:
        record, rank = case.record, self._loop.collectives.rank
        try:
            path = files.write(case, self._home / files.FOLDER_NAME, f"step{record.step}-rank{rank}")
        except OSError as error:
            if not self._has_warned:
                message = f"Cannot write the evidence of step {record.step} ({error}). Training goes on."
                warnings.warn(message, LLMFTWarning, stacklevel=2)
            self._has_warned = True
            return None
        self._files += 1
        self._files_with_tensors += bool(case.tensors)
        name = Path(os.path.relpath(path, self._home))
        inputs = name.with_suffix(files.TENSORS).as_posix() if case.tensors else None
        fields = record.rank, record.host, record.device, record.kind, record.summary, record.platform
        return EvidenceFile(name.as_posix(), inputs, *fields, message=self._news(case, path))

    def _news(self, case: Case, path: Path) -> str | None:
        """Only the first file and the limits get a line."""
        lines = []
        if self._files == 1:
            lines.append(f"The evidence for the provider is in {path}, and later faults' will be beside it.")
        if case.tensors and self._files_with_tensors == 1:
            lines.append(f"{path.with_suffix(files.TENSORS).name} has its tensors, which can reveal weights and data.")
        if case.tensors and self._files_with_tensors == MOST_WITH_TENSORS:
            lines.append(f"This rank has left {MOST_WITH_TENSORS} evidence files with tensors. Later ones have none.")
        if self._files == MOST_FILES:
            lines.append(f"This rank has left {MOST_FILES:,} evidence files. Later faults go to the event log alone.")
        return f"step {case.record.step}, rank {self._loop.collectives.rank}: {' '.join(lines)}" if lines else None
