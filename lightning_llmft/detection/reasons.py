"""Why a step is suspect: the features that drove the score, and the tensor behind them."""

from collections import Counter

import numpy as np

from lightning_llmft.core.records import Alarm
from lightning_llmft.core.text import times
from lightning_llmft.detection.features import STATISTICS, Features
from lightning_llmft.detection.model import Model
from lightning_llmft.detection.scoring import Suspicion, is_scored

_NAMED_FEATURES = 3


def explained(step: int, features: Features, suspicion: Suspicion, model: Model) -> Alarm:
    contributions = model.contributions(features.values) if is_scored(features.values) else {}
    ranked = sorted(contributions, key=contributions.__getitem__, reverse=True)
    drivers = {name: round(contributions[name], 2) for name in ranked[:_NAMED_FEATURES] if contributions[name] > 0}
    # The trees cannot tell large from absurd, so a severe value is named whatever they made of it.
    leading = f"{suspicion.severe}.over_record" if suspicion.severe else _leading(ranked, contributions)
    statistic, _, summary = leading.partition(".")
    index = _culprit(features, statistic, summary)
    ratio = 10 ** min(float(np.nan_to_num(features.deviations[statistic].over_median[index])), 300)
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


def _leading(ranked: list[str], contributions: dict[str, float]) -> str:
    """The strongest feature of the statistic whose features add up to the most."""
    totals: Counter[str] = Counter()
    for name in ranked:
        if (statistic := name.partition(".")[0]) in STATISTICS:
            totals[statistic] += contributions[name]  # type: ignore[assignment]
    return next(name for name in ranked if name.startswith(f"{totals.most_common(1)[0][0]}."))


def _culprit(features: Features, statistic: str, summary: str) -> int:
    z, over_median, over_record = features.deviations[statistic]
    values = {"over_record": over_record, "over_median": over_median, "z_min": -z}.get(summary, z)
    return int(np.argmax(np.nan_to_num(values, nan=-np.inf)))
