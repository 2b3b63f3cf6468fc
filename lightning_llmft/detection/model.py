"""The learned model and its file: one line of JSON, then LightGBM's own text."""

import functools
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_llmft.detection.features import FEATURE_VERSION, USUAL_EXCESS
from lightning_llmft.errors import ConfigurationError

MODEL_VERSION = 1
SHIPPED = Path(__file__).with_name("model.txt")
# The largest weights and moments are the same with and without a fault in the pass.
INPUTS = [*(f"{name}.{summary}" for name in USUAL_EXCESS for summary in ("z_max", "over_record")), "excess", "history"]
_FORMAT = "lightning-llmft detector"
_LARGEST_FILE = 50_000_000


class Model:
    """Scores a step's features, in log-odds of a harmful fault.

    Args:
        trees: LightGBM's text.
        clean_scores: Pairs of a share of clean steps, falling, and the score that this share exceeded.
        card: What it was trained on.
    """

    def __init__(self, trees: str, clean_scores: list[list[float]], card: dict[str, Any]) -> None:
        import lightgbm  # takes a second, which a program that only injects need not wait for

        self._trees, self._clean_scores, self.card = trees, clean_scores, card
        self._booster = lightgbm.Booster(model_str=trees)
        self.inputs: list[str] = self._booster.feature_name()
        self.name = _checksum(trees)[:12]

    def score(self, features: Mapping[str, float]) -> float:
        return float(self._predict(features, raw_score=True)[0])

    def contributions(self, features: Mapping[str, float]) -> dict[str, float]:
        """Each feature's SHAP value."""
        return dict(zip(self.inputs, self._predict(features, pred_contrib=True)[0, :-1].tolist(), strict=True))

    def _predict(self, features: Mapping[str, float], **kind: Any) -> Any:
        return self._booster.predict(np.array([[features[name] for name in self.inputs]]), num_threads=1, **kind)

    def threshold_for(self, rate: float) -> float:
        """Where a run starts. Never above what was measured, since the trees could then be unable to reach it."""
        rates, scores = np.array(self._clean_scores).T
        return float(np.interp(-math.log(rate), -np.log(rates), scores))

    def text(self) -> str:
        header = {
            "format": _FORMAT,
            "version": MODEL_VERSION,
            "feature_version": FEATURE_VERSION,
            "clean_scores": self._clean_scores,
            "card": self.card,
        }
        return json.dumps(header | {"sha256": _seal(header, self._trees)}) + "\n" + self._trees


@functools.cache
def shipped_model() -> Model:
    return load_model(SHIPPED)


def load_model(path: Path) -> Model:
    first, _, trees = _read(path).partition("\n")
    try:
        header = json.loads(first)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise ConfigurationError(f"{path} is damaged, or is not a model that `llmft detector train` wrote.")
    if header.get("version") != MODEL_VERSION:
        raise ConfigurationError(
            f"{path} is a detector model of version {header.get('version')!r}, and this release reads version "
            f"{MODEL_VERSION}. Upgrade lightning-llmft."
        )
    if header.get("feature_version") != FEATURE_VERSION:
        raise ConfigurationError(
            f"{path} was trained on features of version {header.get('feature_version')!r}, and this release measures "
            f"version {FEATURE_VERSION}. Train it again with this release."
        )
    # Before LightGBM sees it: its parser may abort the process on damaged text.
    if header.pop("sha256", None) != _seal(header, trees):
        raise ConfigurationError(f"{path} is damaged: its content does not match its checksum.")
    model = Model(trees, header["clean_scores"], header["card"])
    if model.inputs != INPUTS:
        raise ConfigurationError(f"{path} was trained on other features. Train it again with this release.")
    return model


def _read(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            cause = "it is larger than 50 MB" if path.is_file() else "there is no such file"
            raise ConfigurationError(f"Cannot read the detector model {path}: {cause}.")
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigurationError(f"Cannot read the detector model {path}: {error.strerror}.") from None


def _seal(header: dict[str, Any], trees: str) -> str:
    return _checksum(json.dumps(header, sort_keys=True) + trees)


def _checksum(trees: str) -> str:
    return hashlib.sha256(trees.rstrip().encode(errors="replace")).hexdigest()
