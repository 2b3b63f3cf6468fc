"""The vectorised features against their plain definition, one tensor at a time."""

import math
import re
from statistics import median

import numpy as np
import pytest

from lightning_llmft.detection.features import STATISTICS, USUAL_EXCESS, FeatureHistory
from lightning_llmft.detection.history import robust_level
from lightning_llmft.detection.reduced import ReducedWatch
from lightning_llmft.measure.stats import REDUCED, Series

ROLES = ("norm", "up", "down")
WEIGHTS = ("embed", *(f"layers.{block}.{role}" for block in range(3) for role in ROLES))


def plain_level(values):
    middle = median(values)
    spread = math.hypot(1.4826 * median(abs(value - middle) for value in values), 0.03)
    return middle, spread if len(values) >= 12 else math.nan, max(values)


def plain_deviation(now, past):
    past = [math.log10(value) for value in past if 0 < value < math.inf]
    if not (past and 0 < now < math.inf):
        return math.nan, math.nan, math.nan
    middle, spread, record = plain_level(past)
    return (math.log10(now) - middle) / spread, math.log10(now) - middle, math.log10(now) - record


def plain_imbalance(prefix, slopes, past):
    """A group's distance, and that of each past step from the others, each by a fit of its own."""
    names = {name for step in [*past, slopes] for name in step if name.startswith(prefix)}
    roles = sorted({re.sub(r"\d+", "*", name) for name in names})

    def direction(step):
        sums = np.array(
            [sum(step.get(name, 0) for name in names if re.sub(r"\d+", "*", name) == role) for role in roles]
        )
        return sums / (np.linalg.norm(sums) or 1)

    def distance(row, others):
        return math.sqrt(row @ np.linalg.solve(others.T @ others + len(past) * 1e-10 * np.eye(len(roles)), row))

    if len(past) < max(12, len(roles) + 4):
        return 0, []
    rows = np.array([direction(step) for step in past])
    return distance(direction(slopes), rows), [distance(row, np.delete(rows, at, 0)) for at, row in enumerate(rows)]


def by_name(sizes, slopes):
    step = {statistic: series.by_name() for statistic, series in sizes.items()} | {"slopes": slopes.by_name()}
    norms = step["grad_norm"]
    typical = sorted(norms.values())[len(norms) // 2]
    step["grad_peak"] = {name: value / norms[name] if norms[name] else 0 for name, value in step["grad_max"].items()}
    step["grad_contrast"] = {name: value / typical for name, value in step["grad_max"].items()}
    return step


def plain_features(now, past):
    features = {}
    for statistic in STATISTICS:
        if statistic == "imbalance":
            groups = ("", "layers.0", "layers.1", "layers.2")
            pairs = [plain_imbalance(group, now["slopes"], [step["slopes"] for step in past]) for group in groups]
        else:
            pairs = [(value, [step[statistic].get(name, 0) for step in past]) for name, value in now[statistic].items()]
        deviations = [plain_deviation(*pair) for pair in pairs]
        for index, summary in enumerate(("z_max", "over_median", "over_record")):
            known = [deviation[index] for deviation in deviations if not math.isnan(deviation[index])]
            features[f"{statistic}.{summary}"] = round(max(known, default=0), 4)
        features[f"{statistic}.non_finite"] = float(any(not math.isfinite(value) for value, _ in pairs))
    excess = max(features[f"{name}.over_record"] / usual for name, usual in USUAL_EXCESS.items())
    return features | {"excess": round(excess, 4), "history": len(past)}


def measured(step):
    """A block is unfrozen, outputs come and go in any order, moments come late, and some values are unusable."""
    generator = np.random.default_rng(step)

    def series(names, unusable=()):
        values = generator.lognormal(size=len(names))
        if unusable and names:
            values[generator.integers(len(names))] = generator.choice(unusable)
        return Series(tuple(names), values)

    # Early, since round-off decides the distance of a past step that has a direction to itself.
    trained = WEIGHTS if step >= 5 else WEIGHTS[:-3]
    sizes = {
        "loss": series(["loss"] if step % 9 else []),
        "total_norm": series(["all parameters"]),
        "grad_norm": series(trained, [0]),
        "grad_max": series(trained),
        "output_max": series(generator.permutation(WEIGHTS)[:8].tolist(), [0, math.inf, math.nan, 1]),
        "weight_max": series(WEIGHTS),
        "moment_max": series(trained if step else []),
        "grad_sum": series(trained),
    }
    slopes = generator.standard_normal(len(trained))
    slopes[1::3] = slopes[2::3] + 1e-3 * generator.standard_normal(len(trained) // 3)
    return sizes, Series(trained, slopes)


@pytest.mark.parametrize("length", [12, 13, 33, 64, 100])
def test_levels_with_any_count_of_values_and_with_ties(length):
    generator = np.random.default_rng(0)
    table = generator.standard_cauchy((1000, length))
    table[::2] = table[::2].round()
    table[generator.random(table.shape) < generator.uniform(-0.3, 1.1, (len(table), 1))] = np.nan
    known = [row[~np.isnan(row)].tolist() for row in table]
    expected = [plain_level(values) if values else [np.nan] * 3 for values in known]
    np.testing.assert_allclose(robust_level(table).T, expected, rtol=1e-14)


@pytest.mark.parametrize("window", [17, 24])
def test_features_follow_their_definition_through_rollbacks_and_resumes(window):
    history, past = FeatureHistory(window), {}
    for count, step in enumerate([*range(40), *range(33, 60)]):
        if step in past:
            history.forget_since(step)
            past = {at: values for at, values in past.items() if at < step}
        if step == 50:
            state, history = history.state_dict(), FeatureHistory(window := window - 2)
            history.load_state_dict(state)
            past = dict(list(past.items())[-window:])
        if step % 2:
            history.prepare()
        features, now = history.extract(*measured(count)), by_name(*measured(count))
        # A value may round either way.
        assert features.values == pytest.approx(plain_features(now, list(past.values())), abs=2.01e-4)
        if step % 5 == 0:
            history.extract(*measured(count + 100 if step >= 5 else 0))  # another attempt, which is not accepted
        history.accept(step, features)
        past = dict(list((past | {step: now}).items())[-window:])


def test_a_steady_step_reads_no_name():
    class Unreadable(tuple):
        reads = 0

        def __iter__(self):
            Unreadable.reads += 1
            return super().__iter__()

    sizes, slopes = measured(25)
    sizes = {statistic: Series(Unreadable(names), values) for statistic, (names, values) in sizes.items()}
    sizes[REDUCED], slopes = sizes["grad_max"], Series(Unreadable(slopes.names), slopes.values)
    history, watch, reads = FeatureHistory(12), ReducedWatch(), []
    for step in range(20):
        history.accept(step, history.extract(sizes, slopes))
        assert watch.suspect(step, sizes) is None
        watch.accept(step, sizes)
        reads.append(Unreadable.reads)
    assert reads[-1] == reads[0] > 0
