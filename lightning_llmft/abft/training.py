"""The checks as an engine sees them: on during a pass, and read with the step's other measurements."""

from lightning_llmft.abft.findings import Detection, Unread
from lightning_llmft.abft.protection import Protection
from lightning_llmft.measure.pending import Pending
from lightning_llmft.records import MOST_RECORDS, Mismatch


class TrainingChecks:
    def __init__(self, protection: Protection) -> None:
        self._protection = protection
        self._unread = Unread()

    def attach(self) -> None:
        self._protection._shared.training = self._unread
        self._protection._forget()  # an update or a rollback follows

    def detach(self) -> None:
        self._protection._shared.training = None

    def clear(self) -> None:
        self._unread.clear()

    def take(self) -> Pending[list[Mismatch]]:
        return self._unread.take()

    def note(self, mismatches: list[Mismatch]) -> None:
        self._protection.detections.extend(Detection(**one._asdict(), repaired=False) for one in mismatches)
        del self._protection.detections[:-MOST_RECORDS]

    def allow(self, mismatches: list[Mismatch]) -> None:
        for layer in self._protection._layers:
            if excesses := [one.excess for one in mismatches if one.layer == layer.name]:
                layer.widen(layer.slack * max(excesses))
