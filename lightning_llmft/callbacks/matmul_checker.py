"""The callback that checks matrix products."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_llmft.abft.findings import Detection
from lightning_llmft.abft.protection import SCHEMES, Protection
from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.base import LLMFTCallback, find_callback
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.integrations.lightning.host import on_teardown
from lightning_llmft.integrations.parts import MatmulCheckerPart
from lightning_llmft.text import say


class MatmulChecker(LLMFTCallback, MatmulCheckerPart):
    """Checks the products of linear layers, convolutions and experts against checksums.

    In training it checks both backward products too, and a mismatch is an alarm, which ``DualRecovery`` repairs.
    In validation, test and prediction it computes a wrong product again by itself.

    Args:
        scheme: Outside training steps: ``global``, which keeps every output's bits, ``fused`` or ``auto``.
            Training steps always use ``global``.
        verbose: Print what is checked and what is not, and each product that was repaired.

    Attributes:
        detections: The mismatches so far, up to the latest 10,000.
        unchecked: What the first forward pass left unchecked, each with its share of the matrix arithmetic.
    """

    _NEEDS = FaultDetector

    def __init__(self, *, scheme: str = "global", verbose: bool = True) -> None:
        with Problems("MatmulChecker") as problems:
            problems.one_of("scheme", scheme, SCHEMES)
            problems.flag("verbose", verbose)
        self.scheme, self.verbose = scheme, verbose
        self.unchecked: dict[str, float] = {}
        self._protection: Protection | None = None
        self._reset()

    def _reset(self) -> None:
        self.detections: list[Detection] = []

    def _bring_default(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        find_callback(trainer, MatmulChecker)  # refuses a second one
        if stage == "fit":
            super()._bring_default(trainer, pl_module, stage)

    def refresh(self) -> None:
        """Takes the weights as they are now for the right ones. Needed only after writes through ``.data``."""
        if self._protection:
            self._protection._forget()

    def _install(self, model: nn.Module, rank: int, exits: ExitStack) -> Protection:
        if self._protection is None:
            self._protection = Protection(
                model, self.scheme, False, say if self.verbose else None, self.detections, rank
            )
            self.unchecked = self._protection.unchecked
            self._expect_edits(True)
            exits.callback(setattr, self, "_protection", None)
            exits.callback(self._protection.remove)
        return self._protection

    def _begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._protection is None:
            on_teardown(trainer, (exits := ExitStack()).close)
            self._install(pl_module, trainer.global_rank, exits)
        self.refresh()  # a callback may have swapped in averaged weights

    def _begin_batch(self, *_: Any, **__: Any) -> None:
        self._expect_edits(False)

    def _end_batch(self, *_: Any, **__: Any) -> None:
        self._expect_edits(True)

    def _expect_edits(self, expected: bool) -> None:
        if self._protection:
            self._protection._shared.expects_edits = expected

    on_validation_start = on_test_start = on_predict_start = _begin
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch

    def state_dict(self) -> dict[str, Any]:
        return self._versioned(detections=[asdict(one) for one in self.detections])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self.detections[:] = [Detection(**one) for one in state_dict["detections"]]
