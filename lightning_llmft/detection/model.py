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
_INPUTS_OF_0_2 = [
    *(f"{name}.{kind}" for name in USUAL_EXCESS for kind in ("z_max", "over_record")),
    "excess",
    "history",
]
INPUTS = [*_INPUTS_OF_0_2, "grad_sum.z_max", "grad_sum.over_record"]
_FORMAT = "lightning-llmft detector"
_LARGEST_FILE = 50_000_000
# LightGBM takes anything this small for zero.
_ZERO = float(np.float32(1e-35))
# The bits of a split's `decision_type`.
_CATEGORICAL, _MISSING_GOES_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8


class _Forest:
    """LightGBM's trees as arrays of nodes, which are walked all at once. A leaf leads to itself."""

    def __init__(self, text: str) -> None:
        header, *trees = (
            {key: value.split() for key, _, value in (line.partition("=") for line in block.splitlines())}
            for block in text.partition("end of trees")[0].split("\nTree=")
        )
        self.inputs = header["feature_names"]
        nodes: list[tuple[float, ...]] = []
        roots = []
        for tree in trees:
            roots.append(root := len(nodes))
            leaves = root + len(tree["threshold"])
            fields = (tree[key] for key in ("split_feature", "decision_type", "left_child", "right_child", "threshold"))
            for feature, kind, *children, threshold in zip(*fields, strict=True):
                targets = (root + child if child >= 0 else leaves + ~child for child in map(int, children))
                nodes.append((int(feature), int(kind), *targets, float(threshold), 0))
            nodes += [(0, 0, leaf, leaf, 0, float(value)) for leaf, value in enumerate(tree["leaf_value"], leaves)]
        columns = np.array(nodes).T.copy()
        self._feature, kinds, self._left, self._right = columns[:4].astype(int)
        self._threshold, self._value = columns[4:]
        self._roots, self._depth = np.array(roots), max(len(tree["threshold"]) for tree in trees)
        linear = any(tree.get("is_linear") == ["1"] for tree in trees)
        if linear or (kinds & _CATEGORICAL).any() or header["num_tree_per_iteration"] != ["1"]:
            raise ValueError("categorical splits, linear leaves and several classes are not supported")
        missing_left = kinds & _MISSING_GOES_LEFT > 0
        self._zero_left = np.where(kinds & _ZERO_IS_MISSING, missing_left, self._threshold >= 0)
        self._nan_left = np.where(kinds & _NAN_IS_MISSING, missing_left, self._zero_left)

    def score(self, row: np.ndarray) -> float:
        values = row[self._feature]
        left = np.where(np.abs(values) <= _ZERO, self._zero_left, values <= self._threshold)
        following = np.where(np.where(np.isnan(values), self._nan_left, left), self._left, self._right)
        nodes = self._roots
        for _ in range(self._depth):
            nodes = following[nodes]
        return float(self._value[nodes].cumsum()[-1])  # tree by tree, which rounds as LightGBM does


class Model:
    """Scores a step's features, in log-odds of a harmful fault.

    Args:
        trees: LightGBM's text.
        clean_scores: Pairs of a share of clean steps, falling, and the score that this share exceeded.
        card: What it was trained on.
    """

    def __init__(self, trees: str, clean_scores: list[list[float]], card: dict[str, Any]) -> None:
        self._trees, self._clean_scores, self.card = trees, clean_scores, card
        self._forest = _Forest(trees)
        self.inputs = self._forest.inputs
        self.name = _checksum(trees)[:12]

    def score(self, features: Mapping[str, float]) -> float:
        return self._forest.score(self._row(features))

    def contributions(self, features: Mapping[str, float]) -> dict[str, float]:
        """Each feature's SHAP value, or nothing where LightGBM is absent."""
        if self._booster is None:
            return {}
        values = self._booster.predict(self._row(features)[None], num_threads=1, pred_contrib=True)
        return dict(zip(self.inputs, values[0, :-1].tolist(), strict=True))

    @functools.cached_property
    def _booster(self) -> Any:
        try:
            import lightgbm
        except (ImportError, OSError):  # the second if its OpenMP library is missing
            return None
        return lightgbm.Booster(model_str=self._trees)

    def _row(self, features: Mapping[str, float]) -> np.ndarray:
        return np.array([features[name] for name in self.inputs], dtype=float)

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
    try:
        model = Model(trees, header["clean_scores"], header["card"])
    except (KeyError, ValueError) as error:
        raise ConfigurationError(f"{path} is not a model that `llmft detector train` wrote: {error}.") from None
    if model.inputs not in (INPUTS, _INPUTS_OF_0_2):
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
