"""Fits a detector model to campaigns."""

from collections.abc import Sequence
from typing import NamedTuple

import lightgbm
import numpy as np

from lightning_llmft.campaign.outcomes import HARMFUL
from lightning_llmft.campaign.passes import Pass, Run
from lightning_llmft.detection.model import INPUTS, Model
from lightning_llmft.detection.scoring import is_scored
from lightning_llmft.errors import ConfigurationError

_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.15,
    "num_leaves": 6,
    "min_data_in_leaf": 20,
    # No deviation becomes less suspect by growing.
    "monotone_constraints": [int(name != "history") for name in INPUTS],
    "lambda_l2": 10,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "seed": 0,
    "verbosity": -1,
}
_TREES = 120
_FOLDS = 4
_RATES = (0.25, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
_FEWEST = 50


class _Table(NamedTuple):
    features: np.ndarray
    faulty: np.ndarray
    weights: np.ndarray
    folds: np.ndarray


def train(runs: Sequence[Run]) -> Model:
    table = _table(runs)
    trees = _fit(table, np.ones(len(table.faulty), dtype=bool))
    return Model(trees.model_to_string(), _clean_scores(table), _card(runs))


def _examples(run: Run) -> tuple[list[Pass], list[Pass]]:
    """The steps on which the model has a say."""
    clean, faulty = (
        [one for one in part if one.finite and is_scored(one.features)] for part in (run.clean, run.faulty)
    )
    return clean, [one for one in faulty if one.site != "weight" and one.harm >= HARMFUL]


def _table(runs: Sequence[Run]) -> _Table:
    rows, columns = [], []
    for number, run in enumerate(runs):
        for faulty, passes in enumerate(_examples(run)):
            for one in passes:
                rows.append([one.features[name] for name in INPUTS])
                # Each run counts alike, so that cheap small models do not drown the large ones.
                weight = 1 / max(len(passes), _FEWEST)
                columns.append((faulty, weight, (number if len(runs) >= _FOLDS else one.step // 3) % _FOLDS))
    harmful = sum(faulty for faulty, _, _ in columns)
    if min(harmful, len(columns) - harmful) < _FEWEST:
        raise ConfigurationError(
            f"Training needs at least {_FEWEST} clean steps and {_FEWEST} finite harmful faults in activations or "
            f"gradients, after the first 12 steps. These campaigns have {len(columns) - harmful} and {harmful}. Add a "
            "later phase for more clean steps, and step trials for more faults."
        )
    labels, weights, folds = np.array(columns).T
    return _Table(np.array(rows), labels == 1, weights / weights.mean(), folds)


def _fit(table: _Table, rows: np.ndarray) -> lightgbm.Booster:
    data = lightgbm.Dataset(table.features[rows], table.faulty[rows], weight=table.weights[rows], feature_name=INPUTS)
    return lightgbm.train(_PARAMETERS, data, _TREES)


def _clean_scores(table: _Table) -> list[list[float]]:
    """Of runs, or with few runs of steps, that the trees have not seen. A new run starts its threshold there."""
    scores = np.zeros(len(table.faulty))
    for fold in np.unique(table.folds):
        held_out = table.folds == fold
        scores[held_out] = _fit(table, ~held_out).predict(table.features[held_out], raw_score=True, num_threads=1)
    clean = scores[~table.faulty]
    rates = [rate for rate in _RATES if rate * len(clean) >= 2]
    return [[rate, round(float(np.quantile(clean, 1 - rate)), 4)] for rate in rates]


def _card(runs: Sequence[Run]) -> dict[str, object]:
    def described(run: Run) -> dict[str, object]:
        clean, harmful = map(len, _examples(run))
        return {"name": run.name, "fingerprint": run.fingerprint, "clean_steps": clean, "harmful_faults": harmful}

    return {"runs": list(map(described, runs)), "lightgbm": lightgbm.__version__}
