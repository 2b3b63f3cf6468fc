"""The callback that raises alarms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_llmft.arguments import Problems, user_path
from lightning_llmft.callbacks.base import LLMFTCallback
from lightning_llmft.callbacks.feature_extractor import FeatureExtractor
from lightning_llmft.detection.model import load_model, shipped_model
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.detection.scoring import DEFAULT_RATE, HIGHEST_RATE, Scorer
from lightning_llmft.engine.evidence import FORMS
from lightning_llmft.integrations.lightning.restarts import verify_on_load
from lightning_llmft.integrations.parts import FaultDetectorPart
from lightning_llmft.records import Alarm
from lightning_llmft.text import say


class FaultDetector(LLMFTCallback, FaultDetectorPart):
    """Watches for non-finite values, changed checksums, wrong operators and unusual statistics. Changes nothing.

    Alone, it prints the severe alarms and counts the others. It logs the cumulative metrics ``llmft/steps``,
    ``llmft/alarms``, ``llmft/severe_alarms``, ``llmft/edits``, ``llmft/scaler_overflows`` and ``llmft/seconds``.

    Args:
        false_alarm_rate: The share of clean steps that may raise an alarm, on any rank. The threshold adapts.
        budget: The share of step time for running sampled operators twice. 0: none; ``math.inf``: every operator.
        model: A file from ``llmft detector train``, in place of the shipped model.
        stop_on_alarm: Raise ``UnrecoverableFault`` on a severe alarm. Not together with ``DualRecovery``.
        self_updating: Patterns of parameters and buffers that the recipe changes during a step.
        event_log: Path of the event log. By default ``llmft-events.jsonl`` in ``trainer.log_dir``.
        evidence: What each proven fault leaves beside the event log. ``full``: a description, and the tensors,
            which can reveal weights and data; ``no_inputs``: the description alone; ``none``: nothing.
        verbose: Print the set-up, the incidents and the summary.

    Attributes:
        alarms: The alarms so far, up to the latest 10,000.
    """

    _NEEDS = FeatureExtractor
    _SAME_ON_ALL_RANKS = ("false_alarm_rate", "budget", "stop_on_alarm", "self_updating", "evidence")

    def __init__(
        self,
        *,
        false_alarm_rate: float = DEFAULT_RATE,
        budget: float = 0.01,
        model: str | Path | None = None,
        stop_on_alarm: bool = False,
        self_updating: Sequence[str] = (),
        event_log: str | Path | None = None,
        evidence: str = "full",
        verbose: bool = True,
    ) -> None:
        with Problems("FaultDetector") as problems:
            problems.positive("false_alarm_rate", false_alarm_rate, HIGHEST_RATE)
            problems.not_negative("budget", budget)
            problems.path("model", model)
            problems.flag("stop_on_alarm", stop_on_alarm)
            problems.flag("verbose", verbose)
            problems.list_of("self_updating", self_updating, str, "name patterns")
            problems.path("event_log", event_log)
            problems.one_of("evidence", evidence, FORMS)
        self.false_alarm_rate = float(false_alarm_rate)
        self.budget = float(budget)
        self._model = shipped_model() if model is None else load_model(user_path(model))
        self.stop_on_alarm = stop_on_alarm
        self.self_updating = list(self_updating)
        self.event_log = None if event_log is None else Path(event_log)
        self.evidence = evidence
        self.verbose = verbose
        self._reset()

    def _reset(self) -> None:
        self.alarms: list[Alarm] = []
        self._counts: Counter[str] = Counter()
        self._watch = RiseWatch()
        self._scorer = Scorer(self._model, self.false_alarm_rate)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        verify_on_load(trainer, self._note_unverified if trainer.is_global_zero else lambda _: None)

    def _note_unverified(self, path: object) -> None:
        if self.verbose:
            say(f"{path} has no checksums that can be read here, so it is loaded unverified.")

    def state_dict(self) -> dict[str, Any]:
        alarms = [asdict(alarm) for alarm in self.alarms]
        parts = {"watch": self._watch.state_dict(), "scorer": self._scorer.state_dict()}
        return self._versioned(alarms=alarms, counts=dict(self._counts), **parts)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self.alarms = [Alarm(**alarm) for alarm in state_dict["alarms"]]
        self._counts = Counter(state_dict["counts"])
        self._watch.load_state_dict(state_dict["watch"])
        if not self._scorer.load_state_dict(state_dict["scorer"]) and self.verbose:
            say("the checkpoint's threshold is for another detector model or false-alarm rate, so it starts afresh.")
