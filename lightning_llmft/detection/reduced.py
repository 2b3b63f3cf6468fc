"""The watch on gradients after the reduce, where a fault in communication first shows."""

import numpy as np

from lightning_llmft.detection.history import History
from lightning_llmft.measure.stats import REDUCED, Sizes
from lightning_llmft.records import Alarm
from lightning_llmft.text import times

_WINDOW = 64
# In powers of ten over the tensor's record, and over what this rank itself put in.
_SUSPECT, _SEVERE, _SUSPECT_WITHOUT_HISTORY = 1.0, 2.0, 4.0


class ReducedWatch:
    """An average is no larger than its terms. A hard batch on another rank raises an alarm there anyway."""

    def __init__(self) -> None:
        self.history = History(_WINDOW, [REDUCED])

    def suspect(self, step: int, sizes: Sizes) -> Alarm | None:
        if REDUCED not in sizes or not (reduced := sizes[REDUCED]).names:
            return None
        deviation = self.history.compare(sizes)
        limit = np.where(np.isnan(deviation.z), _SUSPECT_WITHOUT_HISTORY, _SUSPECT)
        if not (deviation.over_record > limit).any():
            return None
        own = sizes["grad_max"].by_name()
        with np.errstate(all="ignore"):
            over_own = np.log10(reduced.values / np.array([own.get(name, 0.0) for name in reduced.names]))
        margins = np.nan_to_num(np.minimum(deviation.over_record, over_own) - limit, nan=-np.inf)
        if margins[index := int(margins.argmax())] <= 0:
            return None
        ratio = times(10 ** min(float(deviation.over_median[index]), 300))
        return Alarm(
            step=step,
            score=10 ** min(float(margins[index]), 300),
            reason=f"the largest element of the reduced gradient of {reduced.names[index]} was {ratio} its usual size",
            kind="statistics",
            severe=bool(margins[index] + limit[index] > _SEVERE),
        )

    def accept(self, step: int, sizes: Sizes) -> None:
        if REDUCED in sizes:
            self.history.add(step, sizes)
