"""From thousands of per-tensor statistics to one vector of fixed length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_llmft.detection.balance import Balance
from lightning_llmft.detection.history import Deviation, History
from lightning_llmft.measure.stats import Series, Sizes

# Raise this whenever a feature's name, order or meaning changes.
FEATURE_VERSION = 1
# Short in a file, and the same numbers there as in the live run.
_DECIMALS = 4

STATISTICS = {
    "loss": "the loss",
    "total_norm": "the gradient norm",
    "grad_norm": "the gradient of {}",
    "grad_max": "the largest gradient element of {}",
    "grad_peak": "the share of one element in the gradient of {}",
    "grad_contrast": "the largest gradient element of {}, against the other gradients,",
    "output_max": "the output of {}",
    "imbalance": "the imbalance among the gradients of {}",
    "weight_max": "the largest element of {}",
    "moment_max": "the largest element of {}",
}
_SUMMARIES = ("z_max", "over_median", "over_record", "non_finite")
FEATURE_NAMES = (*(f"{name}.{summary}" for name in STATISTICS for summary in _SUMMARIES), "excess", "history")
# In powers of ten: about the most by which healthy runs beat their record. A large fault moves many statistics at
# once, from which trees do not learn that one alone is enough, so `excess` takes the largest on this common scale.
USUAL_EXCESS = {
    "loss": 0.1,
    "total_norm": 0.5,
    "grad_norm": 0.8,
    "grad_max": 0.9,
    "grad_peak": 0.3,
    "grad_contrast": 0.45,
    "output_max": 0.9,
    "imbalance": 0.65,
}


def excesses(values: Mapping[str, float]) -> dict[str, float]:
    return {name: values[f"{name}.over_record"] / usual for name, usual in USUAL_EXCESS.items()}


@dataclass(frozen=True)
class Features:
    """One step's feature values, and the per-tensor figures behind them, from which reasons are written."""

    values: dict[str, float]
    sizes: Sizes
    deviations: dict[str, Deviation]
    slopes: Series


class FeatureHistory:
    """Compares a step with the recent steps that were accepted."""

    def __init__(self, window: int) -> None:
        self._histories = {statistic: History(window) for statistic in STATISTICS if statistic != "imbalance"}
        self._balance = Balance(window)

    def extract(self, sizes: Sizes, slopes: Series) -> Features:
        sizes = sizes | _ratios(sizes["grad_max"], sizes["grad_norm"].values)
        deviations = {name: history.compare(sizes[name]) for name, history in self._histories.items()}
        sizes["imbalance"], deviations["imbalance"] = self._balance.compare(slopes)
        summaries = [value for name in STATISTICS for value in _summarise(sizes[name], deviations[name])]
        values = dict(zip(FEATURE_NAMES, summaries, strict=False))
        values["excess"] = round(max(excesses(values).values()), _DECIMALS)
        values["history"] = float(len(self._histories["total_norm"]))
        return Features(values, sizes, deviations, slopes)

    def accept(self, step: int, features: Features) -> None:
        for name, history in self._histories.items():
            history.add(step, features.sizes[name])
        self._balance.add(step, features.slopes)

    def forget_since(self, step: int) -> None:
        for history in self._parts().values():
            history.forget_since(step)

    def state_dict(self) -> dict[str, Any]:
        return {name: history.state_dict() for name, history in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, history in self._parts().items():
            history.load_state_dict(state[name])

    def _parts(self) -> dict[str, History | Balance]:
        return {**self._histories, "slopes": self._balance}


def _ratios(largest: Series, norms: np.ndarray) -> Sizes:
    """A hard batch raises all gradients together, which leaves these as they are."""
    with np.errstate(all="ignore"):
        typical = np.sort(norms)[len(norms) // 2] if len(norms) else 1.0
        ratios = {"grad_peak": largest.values / norms, "grad_contrast": largest.values / typical}
    return {name: Series(largest.names, np.where(np.isfinite(ratio), ratio, 0)) for name, ratio in ratios.items()}


def _summarise(series: Series, deviation: Deviation) -> list[float]:
    largest = [float(np.fmax.reduce(values, initial=np.nan)) for values in deviation]
    known = [0.0 if math.isnan(value) else round(value, _DECIMALS) for value in largest]
    return [*known, float(not np.isfinite(series.values).all())]
