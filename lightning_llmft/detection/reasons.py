"""Why a step is suspect: the features that drove the score, and the tensor behind them."""

import numpy as np

from lightning_llmft.detection.features import STATISTICS, Features, excesses
from lightning_llmft.detection.history import Deviation
from lightning_llmft.detection.model import Model
from lightning_llmft.detection.scoring import Suspicion, is_scored
from lightning_llmft.records import Alarm
from lightning_llmft.text import times

_NAMED_FEATURES = 3


def explained(step: int, features: Features, suspicion: Suspicion, model: Model) -> Alarm:
    contributions = model.contributions(features.values) if is_scored(features.values) else {}
    ranked = sorted(contributions.keys() - {"history"}, key=lambda name: (-contributions[name], name))
    drivers = {name: round(contributions[name], 2) for name in ranked[:_NAMED_FEATURES] if contributions[name] > 0}
    # The trees cannot tell large from absurd, so a severe value is named whatever they made of it.
    statistics = (_statistic_of(name, features) for name in ranked or ["excess"])
    statistic = suspicion.severe or next(name for name in statistics if features.sizes[name].names)
    deviation = features.deviation(statistic)
    index = _culprit(deviation)
    ratio = 10 ** min(float(np.nan_to_num(deviation.over_median[index])), 300)
    source = features.sizes[statistic].names[index]
    reason = f"{STATISTICS[statistic].format(source)} was {times(ratio)} its usual size"
    if drivers:
        reason += f" (driven by {', '.join(drivers)})"
    return Alarm(
        step=step,
        score=suspicion.score,
        reason=reason,
        kind="statistics",
        severe=bool(suspicion.severe),
        drivers=drivers,
    )


def _statistic_of(feature: str, features: Features) -> str:
    if feature != "excess":
        return feature.partition(".")[0]
    excess = excesses(features.values)
    return max((name for name in excess if features.sizes[name].names), key=excess.__getitem__)


def _culprit(deviation: Deviation) -> int:
    """The tensor furthest beyond its record or, if none is, the most unusual one."""
    z, _, over_record = (np.nan_to_num(values, nan=-np.inf) for values in deviation)
    return int(np.argmax(over_record if over_record.max() > 0 else z))
