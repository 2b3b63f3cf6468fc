"""From thousands of per-tensor statistics to one vector of fixed length."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_llmft.detection.balance import Balance
from lightning_llmft.detection.history import Deviation, History
from lightning_llmft.detection.probes import Series, Sizes

# Raise this whenever a feature's name, order or meaning changes.
FEATURE_VERSION = 1

STATISTICS = {
    "loss": "the loss",
    "total_norm": "the gradient norm",
    "grad_norm": "the gradient of {}",
    "grad_max": "the largest gradient element of {}",
    "grad_peak": "the share of one element in the gradient of {}",
    "output_max": "the output of {}",
    "imbalance": "the imbalance among the gradients of {}",
    "weight_max": "the largest element of {}",
    "moment_max": "the largest element of {}",
}
_SUMMARIES = ("z_max", "z_min", "z_median", "outlier_share", "over_median", "over_record", "non_finite")
FEATURE_NAMES = (*(f"{statistic}.{summary}" for statistic in STATISTICS for summary in _SUMMARIES), "history")
_OUTLIER_Z = 4.0


@dataclass(frozen=True)
class Features:
    """One step's feature values, and the per-tensor figures behind them, from which reasons are written."""

    values: dict[str, float]
    sizes: Sizes
    deviations: dict[str, Deviation]
    slopes: Series

    def describe(self, statistic: str, index: int) -> str:
        return STATISTICS[statistic].format(self.sizes[statistic].names[index])


class FeatureHistory:
    """Compares a step with the recent steps that were accepted."""

    def __init__(self, window: int) -> None:
        self._histories = {statistic: History(window) for statistic in STATISTICS if statistic != "imbalance"}
        self._balance = Balance(window)

    def extract(self, sizes: Sizes, slopes: Series) -> Features:
        with np.errstate(all="ignore"):
            peak = sizes["grad_max"].values / sizes["grad_norm"].values
        sizes = sizes | {"grad_peak": Series(sizes["grad_max"].names, np.where(np.isfinite(peak), peak, 0))}
        deviations = {name: history.compare(sizes[name]) for name, history in self._histories.items()}
        sizes["imbalance"], deviations["imbalance"] = self._balance.compare(slopes)
        values = [value for name in STATISTICS for value in _summarise(sizes[name], deviations[name])]
        values.append(float(len(self._histories["total_norm"])))
        return Features(dict(zip(FEATURE_NAMES, values, strict=True)), sizes, deviations, slopes)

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


def _summarise(series: Series, deviation: Deviation) -> list[float]:
    z, over_median, over_record = (_known(values) for values in deviation)
    summaries = [
        z.max(),
        z.min(),
        statistics.median(z.tolist()),
        np.count_nonzero(z > _OUTLIER_Z) / len(z),
        over_median.max(),
        over_record.max(),
        not np.isfinite(series.values).all(),
    ]
    # Short in a file, and the same numbers there as in the live run.
    return [round(float(value), 4) for value in summaries]


def _known(values: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    return known if len(known) else np.zeros(1)
