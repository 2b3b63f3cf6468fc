"""The detector without recovery."""

import pytest
import torch

from lightning_llmft import ConfigurationError, DualRecovery, Fault, FaultDetector, FaultInjector, UnrecoverableFault
from tests.support import TinyLM, assert_same, bits, events, fit, gradient_fault, weight_fault

NAN_LOSS = Fault(step=0, site="activation", module="head", bits=30, count=500)


def test_it_reports_and_changes_nothing(capsys):
    faults = [weight_fault(3), gradient_fault(15, bits=30)]
    run = fit([FaultInjector(faults), FaultDetector()])
    assert_same(run, fit([FaultInjector(faults)]))
    assert {(3, "checksum"), (15, "statistics")} <= {(alarm.step, alarm.kind) for alarm in run.alarms}
    printed = capsys.readouterr().err
    assert "Recovery is off" in printed
    assert "llmft: step 3: blocks.1.mlp.2.weight changed outside an update.\n" in printed


@pytest.mark.parametrize(("fault", "kind"), [(NAN_LOSS, "non_finite"), (weight_fault(0, bits=0), "checksum")])
def test_it_needs_no_warm_up_for(fault, kind):
    alarm = fit([FaultInjector([fault]), FaultDetector()], steps=1).alarms[0]
    assert (alarm.step, alarm.kind, alarm.severe) == (0, kind, True)


def test_a_mild_alarm_goes_to_the_metrics_alone(capsys):
    model = TinyLM()
    model.head.bias.register_hook(lambda gradient: gradient * (20 if model.global_step == 22 else 1))
    run = fit([FaultDetector(stop_on_alarm=True)], lambda: model)
    assert [(alarm.step, alarm.severe) for alarm in run.alarms] == [(22, False)]
    assert (run.count("alarms"), run.count("severe_alarms")) == (1, 0)
    assert "step 22" not in capsys.readouterr().err


def test_a_run_that_stays_nan_does_not_flood_the_terminal(capsys):
    run = fit([FaultInjector([NAN_LOSS]), FaultDetector()], steps=40)
    assert sum(alarm.kind == "non_finite" for alarm in run.alarms) == 40
    assert capsys.readouterr().err.count("llmft: step") <= 6


def test_a_stop_saves_the_state_before_the_faulty_update():
    with pytest.raises(UnrecoverableFault, match=r"step 15.*stop_on_alarm") as error:
        fit([FaultInjector([gradient_fault(15)]), FaultDetector(stop_on_alarm=True)])
    saved = torch.load(error.value.checkpoint, weights_only=True)
    assert bits(saved["state_dict"]) == bits(fit(steps=15).model.state_dict())
    assert "stop" in [row["event"] for row in events()]


def test_a_stop_saves_no_corrupt_state(tmp_path):
    with pytest.raises(UnrecoverableFault, match="No good state") as error:
        fit([FaultInjector([weight_fault(3)]), FaultDetector(stop_on_alarm=True)])
    assert error.value.checkpoint is None
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [FaultDetector(stop_on_alarm=True), DualRecovery()], "Drop one"),
        (lambda: [FaultDetector(self_updating=["head.bais"])], r"head\.bias"),
        (lambda: [FaultDetector(self_updating="head.bias")], "list"),
        (lambda: [DualRecovery(observers=["Plotter"])], "none of the callbacks"),
        (lambda: [DualRecovery(snapshot_every=0, on_unrecoverable="ignore")], r"(?s)snapshot_every.*'warn'"),
    ],
)
def test_wrong_arguments_are_named(callbacks, message):
    with pytest.raises(ConfigurationError, match=message):
        fit(callbacks(), steps=1)


def test_an_occasional_mask_is_no_alarm():
    def mask(module, inputs, logits):
        lowest = torch.finfo(logits.dtype).min
        return torch.cat([logits, torch.full_like(logits[..., :1], lowest)], -1) if model.global_step == 20 else logits

    model = TinyLM()
    model.head.register_forward_hook(mask)
    assert fit([FaultDetector(stop_on_alarm=True)], lambda: model).alarms == []
