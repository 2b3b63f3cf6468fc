"""The callback that measures each step."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.base import LLMFTCallback
from lightning_llmft.detection.features import FeatureHistory
from lightning_llmft.detection.history import MINIMUM_VALUES
from lightning_llmft.detection.model import shipped_model
from lightning_llmft.detection.scoring import DEFAULT_RATE, Scorer
from lightning_llmft.integrations.lightning.fit import protect_fit
from lightning_llmft.integrations.parts import FeatureExtractorPart


class FeatureExtractor(LLMFTCallback, FeatureExtractorPart):
    """Reduces each optimizer step to one vector whose length does not depend on the model.

    It measures the loss, each gradient's norm and largest element, each layer's largest output, the
    balance among the gradients, and the largest element of each weight and moment, and compares each with its
    own recent history.

    Args:
        window: Steps of history.
        path: A JSON Lines file to which each step's features are appended.

    Attributes:
        features: The latest step's features by name.
    """

    def __init__(self, *, window: int = 64, path: str | Path | None = None) -> None:
        with Problems("FeatureExtractor") as problems:
            problems.integer("window", window, MINIMUM_VALUES)
            problems.path("path", path)
        self.window = window
        self.path = None if path is None else Path(path)
        self._reset()

    def _reset(self) -> None:
        self.features: dict[str, float] = {}
        self._history = FeatureHistory(self.window)
        # For the file's `suspect` column, in a run without a detector.
        self._scorer = Scorer(shipped_model(), DEFAULT_RATE)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Every other callback brings an extractor, so this is the one place where a fit gets its engine.
        protect_fit(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self._versioned(history=self._history.state_dict(), scorer=self._scorer.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self._history.load_state_dict(state_dict["history"])
        if "scorer" in state_dict:  # release 0.1 did not keep it
            self._scorer.load_state_dict(state_dict["scorer"])
