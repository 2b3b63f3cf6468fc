"""How well a detector tells harmful faults from clean steps. docs/detector.md defines the figures."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from rich.table import Table

from lightning_llmft.campaign.outcomes import HARMFUL
from lightning_llmft.campaign.passes import Pass, Run
from lightning_llmft.detection.history import MINIMUM_VALUES
from lightning_llmft.detection.model import Model
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.detection.scoring import Scorer
from lightning_llmft.reports.page import Share
from lightning_llmft.text import printable

# Each pass, and whether it raised an alarm.
Decisions = list[tuple[Pass, bool]]
_HARM_BANDS = (0.001, 0.01, 0.1, 1, math.inf)


def decisions(run: Run, model: Model, rate: float) -> Iterator[tuple[Pass, bool]]:
    """What the callbacks would decide in that run, where each trial's fault is the run's only one."""
    scorer, watch = Scorer(model, rate), RiseWatch()
    for one in run.in_order():
        alarmed = not (one.finite or one.overflow) or scorer.suspect(one.features) is not None
        if one.site is None and one.finite:
            scorer.learn(one.step, one.features, alarmed=alarmed)
        yield one, (one.site is None and watch.observe(one.step, one.loss) is not None) or alarmed


@dataclass(frozen=True)
class Evaluation:
    decided: Decisions

    def _alarmed(self, counts: Callable[[Pass], bool]) -> Share:
        alarms = [alarmed for one, alarmed in self.decided if counts(one)]
        return Share(sum(alarms), len(alarms))

    def _caught(self, least: float, below: float = math.inf, *, only_finite: bool = False) -> Share:
        def counts(one: Pass) -> bool:
            in_band = one.harm >= least and (one.harm < below or below == math.inf)
            return one.site not in (None, "weight") and in_band and (one.finite or not only_finite)

        return self._alarmed(counts)

    def since(self, step: int) -> "Evaluation":
        return Evaluation([(one, alarmed) for one, alarmed in self.decided if one.step >= step])

    @property
    def recall(self) -> Share:
        return self._caught(HARMFUL)

    @property
    def false_alarms(self) -> Share:
        return self._alarmed(lambda one: one.site is None and one.features["history"] >= MINIMUM_VALUES)

    @property
    def f1(self) -> float:
        return _f1(self.recall.value, self.false_alarms.value)

    def figures(self) -> dict[str, str]:
        recall, false_alarms = self.recall, self.false_alarms
        f1 = "none"
        if recall.total and false_alarms.total:
            low, high = map(_f1, recall.interval, reversed(false_alarms.interval))
            f1 = f"{self.f1:.2%} ({100 * low:.1f}–{high:.1%})"
        shares = {
            "false alarms": false_alarms,
            "recall, harmful faults": recall,
            "recall, harmful and finite": self._caught(HARMFUL, only_finite=True),
            **{
                f"recall, harm {low:g} " + ("or more" if high == math.inf else f"to {high:g}"): self._caught(low, high)
                for low, high in itertools.pairwise(_HARM_BANDS)
            },
            "recall, all faults": self._caught(0),
        }
        return {"F1": f1} | {name: _described(share) for name, share in shares.items()}


def _f1(recall: float, false_alarms: float) -> float:
    """With both classes weighed equally."""
    return 2 * recall / (1 + recall + false_alarms)


def _described(share: Share) -> str:
    return f"{share.count:,} of {share.total:,}: {share.value:.2%} ({share.range})" if share.total else "none"


def evaluate(runs: Iterable[Run], model: Model, rate: float) -> dict[str, Evaluation]:
    return {
        f"{number}. {run.name}": Evaluation(list(decisions(run, model, rate))) for number, run in enumerate(runs, 1)
    }


def pooled(evaluations: Iterable[Evaluation]) -> Evaluation:
    return Evaluation([decision for evaluation in evaluations for decision in evaluation.decided])


def tables(evaluations: dict[str, Evaluation]) -> Iterator[Table]:
    if len(evaluations) > 1:
        by_run = Table("run", "F1", "false alarms", "recall, harmful faults")
        for name, evaluation in evaluations.items():
            by_run.add_row(printable(name), *list(evaluation.figures().values())[:3])
        yield by_run
    whole = Table("figure", "value (95% interval)")
    for name, value in pooled(evaluations.values()).figures().items():
        whole.add_row(name, value)
    yield whole
