import json
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest

from lightning_llmft import ConfigurationError, Fault, FaultDetector, FaultInjector, FeatureExtractor
from lightning_llmft.detection.features import FEATURE_NAMES
from lightning_llmft.detection.model import INPUTS, SHIPPED, Model, load_model, shipped_model
from tests.support import TinyLM, events, fit, gradient_fault

TEXT = SHIPPED.read_text()


def with_header(**changes):
    header, _, trees = TEXT.partition("\n")
    return f"{json.dumps(json.loads(header) | changes)}\n{trees}"


def test_the_shipped_model_is_small_text_and_saw_no_llama():
    assert SHIPPED.stat().st_size < 1_000_000
    assert shipped_model().text() == TEXT
    assert not [run for run in shipped_model().card["runs"] if "llama" in run["name"] or "smol" in run["name"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a model"),
        (TEXT.partition("\n")[2], "not a model"),
        ("[" * 100_000, "not a model"),
        (TEXT[: len(TEXT) // 2], "checksum"),
        (TEXT.replace("leaf_value=", "leaf_value=1", 1), "checksum"),
        (with_header(clean_scores=[[0.5, 99]]), "checksum"),
        (with_header(version=2), "Upgrade"),
        (with_header(feature_version=0), "features of version 0"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_refused_at_once(content, message):
    Path("model.txt").write_text(content)
    with pytest.raises(ConfigurationError, match=rf"model\.txt.*{message}"):
        FaultDetector(model="model.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"model": "missing.txt"}, "no such file"), ({"false_alarm_rate": 5}, "at most 0.25"), ({"model": 3}, "path")],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        FaultDetector(**arguments)


def test_a_copy_with_windows_line_ends_is_the_same_model():
    Path("model.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert FaultDetector(model="model.txt")._model.name == shipped_model().name


def trained(parameters, categorical=()):
    generator = np.random.default_rng(0)
    rows = generator.integers(-3, 4, (2000, len(INPUTS))) / 2
    rows[:, 0] = generator.integers(5, size=len(rows))
    labels = (rows[:, 1:6].sum(axis=1) + 3 * (rows[:, 0] % 2) + 2 * (rows[:, 6] == 0)) > 1
    rows[:, 1:4][generator.random((len(rows), 3)) < 0.2] = np.nan
    data = lightgbm.Dataset(rows, labels, feature_name=INPUTS, categorical_feature=list(categorical))
    return lightgbm.train({"objective": "binary", "verbosity": -1, "num_threads": 1} | parameters, data, 12)


@pytest.mark.parametrize(
    "parameters",
    [None, {}, {"zero_as_missing": True}, {"use_missing": False}, {"min_data_in_leaf": 5000}],
    ids=["shipped", "nan is missing", "zero is missing", "nothing is missing", "no split"],
)
def test_scores_are_lightgbms_to_the_bit(parameters):
    text = TEXT.partition("\n")[2] if parameters is None else trained(parameters).model_to_string()
    thresholds = [
        float(word) for line in text.splitlines() if line.startswith("threshold=") for word in line[10:].split()
    ]
    edges = [*thresholds, *np.nextafter(thresholds, np.inf)]
    generator, shape = np.random.default_rng(1), (1000, len(INPUTS))
    odd = generator.choice([np.nan, np.inf, -np.inf, 0, 1e-40, -1e-40], shape)
    rows = np.where(generator.random(shape) < 0.3, odd, generator.choice([*edges, -1, 1], shape))
    model = Model(text, [[0.1, 0]], {})
    scores = [model.score(dict(zip(INPUTS, row, strict=True))) for row in rows]
    assert scores == lightgbm.Booster(model_str=text).predict(rows, raw_score=True, num_threads=1).tolist()


@pytest.mark.parametrize(("parameters", "categorical"), [({}, [0]), ({"linear_tree": True}, [])])
def test_trees_that_would_be_scored_wrongly_are_refused(parameters, categorical):
    model = load_model(SHIPPED)
    model._trees = trained(parameters, categorical).model_to_string()
    Path("model.txt").write_text(model.text())
    with pytest.raises(ConfigurationError, match=r"model\.txt.*not supported"):
        FaultDetector(model="model.txt")


def test_scoring_imports_neither_torch_nor_lightgbm():
    program = """
import sys
from lightning_llmft.detection import reasons, reduced, rise
from lightning_llmft.detection.model import INPUTS, shipped_model
shipped_model().score(dict.fromkeys(INPUTS, 1.0))
assert not {"torch", "lightgbm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=SHIPPED.parents[2])


def test_without_lightgbm_an_alarm_is_the_same_but_for_its_drivers(monkeypatch):
    def alarm():
        fault = Fault(step=24, site="activation", module="blocks.1.norm", bits="sign", count=100)
        return fit([FaultInjector([fault]), FaultDetector(model=SHIPPED)]).alarms[-1]

    full = alarm()
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    plain = alarm()
    assert (plain.step, plain.score, plain.drivers) == (24, full.score, {})
    assert full.reason.startswith(f"{plain.reason} (driven by ")


def test_loading_and_scoring_leave_the_threads_and_generators_alone():
    # In a new process, since the first use of LightGBM is the one that could change them.
    program = """
import random, numpy, torch
torch.set_num_threads(3)
states = lambda: (random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist())
generators = states()
before = torch.__config__.parallel_info()
from lightning_llmft.detection.model import shipped_model
model = shipped_model()
features = dict.fromkeys(model.inputs, 1.0)
model.score(features), model.contributions(features)
assert torch.__config__.parallel_info() == before and "omp_get_max_threads() : 3" in before
assert states() == generators
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=SHIPPED.parents[2])


def test_an_alarm_names_its_features_and_its_tensor():
    model = TinyLM()
    model.blocks[1].mlp[0].bias.register_hook(lambda gradient: gradient * (40 if model.global_step == 24 else 1))
    alarm = fit([extractor := FeatureExtractor(), FaultDetector()], lambda: model).alarms[-1]
    assert (alarm.step, alarm.severe) == (24, False)
    assert "blocks.1" in alarm.reason
    contributions = shipped_model().contributions(extractor.features)
    del contributions["history"]
    assert list(alarm.drivers) == sorted(contributions, key=contributions.get, reverse=True)[:3]
    assert all(name in FEATURE_NAMES and name in alarm.reason for name in alarm.drivers)
    assert [row["drivers"] for row in events() if row["event"] == "alarm"][-1] == alarm.drivers


def test_an_absurd_value_is_named_whatever_the_trees_prefer():
    alarm = fit([FaultInjector([gradient_fault(20)]), FaultDetector()], steps=21).alarms[-1]
    assert alarm.severe
    assert "blocks.0.mlp.0.weight" in alarm.reason


def test_flipped_signs_which_change_no_magnitude_are_caught_and_placed():
    fault = Fault(step=24, site="activation", module="blocks.1.norm", bits="sign", count=100)
    alarm = fit([FaultInjector([fault]), FaultDetector()]).alarms[-1]
    assert alarm.step == 24
    assert alarm.reason.startswith("the imbalance among the gradients of blocks.1 ")
