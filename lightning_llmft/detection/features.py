"""From thousands of per-tensor statistics to one vector of fixed length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_llmft.detection.balance import Balance
from lightning_llmft.detection.history import Deviation, History
from lightning_llmft.measure.stats import Series, Sizes

# Raise this whenever a feature's name, place or meaning changes. New ones go at the end.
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
    "grad_sum": "the sum of the gradient of {}, against its norm,",
}
_SUMMARIES = ("z_max", "over_median", "over_record", "non_finite")
_SUMMARY_NAMES = [f"{name}.{summary}" for name in STATISTICS for summary in _SUMMARIES]
FEATURE_NAMES = (*_SUMMARY_NAMES[:40], "excess", "history", *_SUMMARY_NAMES[40:])
# Release 0.2.0 measured only these many.
FEWEST_FEATURES = 42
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
    """One step's feature values, and the per-tensor figures behind them, from which reasons are written.

    ``sizes`` is in the order of ``STATISTICS``, and ``deviations`` holds the tensors of one statistic after another.
    """

    values: dict[str, float]
    sizes: Sizes
    deviations: Deviation
    slopes: Series

    def deviation(self, statistic: str) -> Deviation:
        start = dict(zip(self.sizes, _starts(self.sizes), strict=False))[statistic]
        return Deviation(*(values[start:][: len(self.sizes[statistic].names)] for values in self.deviations))


class FeatureHistory:
    """Compares a step with the recent steps that were accepted."""

    def __init__(self, window: int) -> None:
        self._history = History(window, STATISTICS)
        self._balance = Balance(window, self._history)

    def prepare(self) -> None:
        """Optional: does the part of ``extract`` that needs only past steps, which is most, while a device is busy."""
        self._balance.prepare()
        self._history.prepare()

    def extract(self, sizes: Sizes, slopes: Series) -> Features:
        sizes = sizes | _ratios(sizes["grad_max"], sizes["grad_norm"].values)
        sizes["imbalance"] = self._balance.imbalance(slopes)
        sizes = {name: sizes[name] for name in STATISTICS}
        deviations = self._history.compare(sizes)
        values = dict.fromkeys(FEATURE_NAMES, 0.0)
        values.update(zip(_SUMMARY_NAMES, _summaries(sizes, deviations), strict=True))
        values["excess"] = round(max(excesses(values).values()), _DECIMALS)
        values["history"] = float(len(self._history))
        return Features(values, sizes, deviations, slopes)

    def accept(self, step: int, features: Features) -> None:
        self._history.add(step, features.sizes)
        self._balance.add(step, features.slopes)

    def forget_since(self, step: int) -> None:
        self._history.forget_since(step)
        self._balance.forget_since(step)

    def state_dict(self) -> dict[str, Any]:
        import torch  # a checkpoint that holds NumPy arrays cannot be loaded with `weights_only`

        state = self._history.state_dict() | self._balance.state_dict()
        del state["imbalance"]  # follows from the slopes
        return {name: part | {"table": torch.tensor(part["table"]).contiguous()} for name, part in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = {name: part | {"table": part["table"].cpu().numpy()} for name, part in state.items()}
        self._history.load_state_dict({name: state[name] for name in STATISTICS if name in state})
        self._balance.load_state_dict({"slopes": state["slopes"]})


def _ratios(largest: Series, norms: np.ndarray) -> Sizes:
    """A hard batch raises all gradients together, which leaves these as they are."""
    with np.errstate(all="ignore"):
        typical = np.sort(norms)[len(norms) // 2] if len(norms) else 1.0
        ratios = {"grad_peak": largest.values / norms, "grad_contrast": largest.values / typical}
    return {name: Series(largest.names, np.where(np.isfinite(ratio), ratio, 0)) for name, ratio in ratios.items()}


def _starts(sizes: Sizes) -> np.ndarray:
    """Of each statistic's tensors, and then their end."""
    return np.array([0, *(len(series.names) for series in sizes.values())]).cumsum()


def _summaries(sizes: Sizes, deviations: Deviation) -> list[float]:
    """For each statistic, the largest of each summary over its tensors, or 0 where there is none."""
    table = np.array([*deviations, ~np.isfinite(np.concatenate([series.values for series in sizes.values()]))])
    starts, largest = _starts(sizes), np.zeros((len(sizes), len(_SUMMARIES)))
    measured = starts[1:] > starts[:-1]
    largest[measured] = np.fmax.reduceat(table, starts[:-1][measured], axis=1).T
    largest[np.isnan(largest)] = 0
    return largest.round(_DECIMALS).ravel().tolist()
