import math

import pytest

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, FeatureExtractor
from lightning_llmft.detection.features import FEATURE_NAMES
from tests.support import Block, TinyLM, events, fit, gradient_fault


class Deeper(TinyLM):
    def __init__(self):
        super().__init__()
        self.blocks.extend([Block(), Block(), Block()])


@pytest.mark.parametrize("model", [TinyLM, Deeper])
def test_the_vector_is_the_same_for_any_model(model):
    fit([extractor := FeatureExtractor(path="features.jsonl")], model, steps=20)
    rows = events("features.jsonl")
    assert [list(row) for row in rows] == [["version", "step", "suspect", *FEATURE_NAMES]] * 20
    assert [row["step"] for row in rows] == list(range(20))
    assert extractor.features == {name: rows[-1][name] for name in FEATURE_NAMES}
    assert all(math.isfinite(value) for value in extractor.features.values())
    assert all(rows[-1][name] != 0 for name in FEATURE_NAMES if name.endswith(".z_max"))


def test_features_are_relative_to_the_runs_own_history():
    class Louder(TinyLM):
        def loss(self, batch):
            return 1024 * super().loss(batch)

    quiet, loud = FeatureExtractor(), FeatureExtractor()
    fit([quiet], steps=20)
    fit([loud], Louder, steps=20)
    assert loud.features == pytest.approx(quiet.features, abs=0.05)


def test_a_faulty_step_is_marked_and_stays_out_of_the_history():
    fit([FaultInjector([gradient_fault(15), gradient_fault(17)]), FeatureExtractor(path="f.jsonl")], steps=19)
    rows = events("f.jsonl")
    assert [row["step"] for row in rows if row["suspect"]] == [15, 17]
    assert rows[17]["grad_max.over_record"] > 30


def test_a_repaired_run_has_the_features_of_a_clean_one():
    repaired, clean = FeatureExtractor(), FeatureExtractor()
    fit([FaultInjector([gradient_fault(15)]), repaired, DualRecovery()])
    fit([clean])
    assert repaired.features == clean.features


def test_statistics_work_within_twenty_steps():
    def amplify(weight):
        weight.register_hook(lambda gradient: gradient * (100 if model.global_step == 19 else 1))

    model = TinyLM()
    amplify(model.blocks[1].norm.bias)
    (alarm,) = fit([FaultDetector()], lambda: model, steps=20).alarms
    assert (alarm.step, alarm.kind) == (19, "statistics")
    assert "blocks.1.norm.bias" in alarm.reason


def test_a_small_fault_in_the_heads_gradient_breaks_the_law_of_its_sum():
    def z_score(*faults):
        fit([FaultInjector(list(faults)), extractor := FeatureExtractor()], steps=20)
        return extractor.features["grad_sum.z_max"], extractor.features["grad_norm.z_max"]

    fault = Fault(step=19, site="weight_grad", parameter="head.weight", bits="sign", count=10)
    (clean, _), (struck, by_norm) = z_score(), z_score(fault)
    assert max(clean, by_norm) < 5 < 20 < struck
