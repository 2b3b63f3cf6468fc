import numpy as np
import pytest
import torch

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from lightning_llmft.detection.scoring import Threshold
from tests.support import TinyLM, assert_same, fit, gradient_fault, loader

pytestmark = pytest.mark.slow


def alarms(threshold, scores):
    raised = []
    for step, score in enumerate(scores):
        raised.append(score > threshold.value)
        threshold.observe(step, alarmed=raised[-1])
    return np.array(raised)


@pytest.mark.parametrize("rate", [0.001, 0.005, 0.05, 0.25])
@pytest.mark.parametrize("start", [-10, 10])
@pytest.mark.parametrize("degrees", [3, 100])
def test_it_finds_the_stated_rate_from_a_wrong_start(rate, start, degrees):
    scores = np.random.default_rng(0).standard_t(degrees, round(150 / rate))
    assert alarms(Threshold(start, rate), scores)[round(50 / rate) :].mean() == pytest.approx(rate, rel=0.2)


def test_a_burst_does_not_blunt_it_for_long():
    threshold = Threshold(0, 0.005)
    assert alarms(threshold, [50] * 12 + [-5] * 40).sum() == 12
    assert threshold.value < 1


def test_it_follows_a_lasting_change():
    scores = np.random.default_rng(0).standard_normal(4000) + np.repeat([0, 6], 2000)
    assert alarms(Threshold(2.5, 0.005), scores)[2500:].mean() < 0.01


def test_alarms_that_were_not_false_after_all_are_forgotten():
    misled, spared = Threshold(0, 0.005), Threshold(0, 0.005)
    alarms(misled, [5] + [-5] * 20 + [9] * 3)
    alarms(spared, [5] + [-5] * 23)
    assert misled.value > spared.value
    misled.forget_since(21)
    assert misled.value == pytest.approx(spared.value)


def level(run):
    return run.callback(FaultDetector)._scorer.threshold.value


def test_confirmed_faults_never_raise_it():
    run, clean = fit([sign_flips(range(20, 30)), DualRecovery()], steps=32), fit([DualRecovery()], steps=32)
    assert run.faults == [(step, "transient", "replay") for step in range(20, 30)]
    assert not any(alarm.severe for alarm in run.alarms)
    assert level(run) <= level(clean) + 10 * 0.005  # ten clean steps fewer have lowered it


def test_a_severe_alarm_does_not_raise_it_without_a_replay_either():
    faulty = fit([FaultInjector([gradient_fault(19)]), FaultDetector()], steps=20)
    assert level(faulty) == level(fit([FaultDetector()], steps=19))


def test_an_alarm_that_a_replay_cleared_raises_it():
    def hard_batch():
        model = TinyLM()
        model.head.bias.register_hook(lambda gradient: gradient * (30 if model.global_step == 24 else 1))
        return model

    run = fit([DualRecovery()], hard_batch)
    assert run.incidents[-1] == (24, "reproducible", "continue")
    assert level(run) > level(fit([DualRecovery()])) + 0.9


@pytest.mark.parametrize("callback", [FaultDetector, DualRecovery])
def test_new_data_and_unfrozen_layers_become_the_new_normal(callback):
    class Changes(TinyLM):
        def __init__(self):
            super().__init__()
            self.blocks[0].requires_grad_(False)

        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), lr=self.lr)

        def on_train_batch_start(self, batch, batch_idx):
            self.blocks[0].requires_grad_(self.global_step >= 40)

        def loss(self, batch):
            return super().loss(batch.flip(1) if self.global_step >= 80 else batch)

    fault = Fault(step=125, site="activation", module="blocks.0.norm", bits="sign", count=200)
    run = fit([FaultInjector([fault]), callback()], Changes, lambda: loader(130), steps=126)
    steps = [alarm.step for alarm in run.alarms if alarm.kind == "statistics"]
    assert steps[-1] == 125
    assert len(steps) <= 16
    assert not [step for step in steps if 60 <= step < 80 or 105 <= step < 125]


def test_the_rate_changes_the_alarms_and_nothing_else():
    strict, eager = (fit([FaultDetector(false_alarm_rate=rate), DualRecovery()], steps=90) for rate in (1e-4, 0.25))
    assert len(strict.alarms) <= 1
    assert 10 <= len(eager.alarms) <= 30
    assert_same(eager, strict)


def test_a_resumed_run_keeps_its_threshold():
    first = fit([FaultDetector(false_alarm_rate=0.2)], steps=40)
    first.trainer.save_checkpoint("last.ckpt")
    resumed = fit([FaultDetector(false_alarm_rate=0.2)], steps=40, ckpt_path="last.ckpt")
    assert level(resumed) == level(first) != FaultDetector(false_alarm_rate=0.2)._scorer.threshold.value


def sign_flips(steps):
    return FaultInjector([Fault(step=step, site="activation", module="norm", bits="sign", count=200) for step in steps])


def test_without_a_replay_a_failing_chip_does_not_hide_itself():
    steps = range(25, 100, 5)
    assert set(steps) <= {alarm.step for alarm in fit([sign_flips(steps), FaultDetector()], steps=100).alarms}


def test_a_tiny_rate_does_not_switch_the_model_off():
    assert [alarm.step for alarm in fit([sign_flips([24]), FaultDetector(false_alarm_rate=1e-9)]).alarms] == [24]
