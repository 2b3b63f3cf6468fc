"""What earlier releases stored. `callback_state_1.pt` is from six steps of the tiny model, with one fault."""

from pathlib import Path

import torch

from lightning_llmft import DualRecovery, FaultDetector, FaultInjector, FeatureExtractor
from lightning_llmft.finetune import TextData
from tests.support import bits, gradient_fault


def test_callback_state_of_version_1():
    stored = torch.load(Path(__file__).with_name("callback_state_1.pt"), weights_only=True)
    callbacks = FaultInjector([gradient_fault(3)]), FaultDetector(), DualRecovery(), FeatureExtractor(window=12)
    for callback in callbacks:
        callback.load_state_dict(stored[callback.state_key])
    injector, detector, recovery, _ = callbacks
    assert [(flip.step, flip.rank) for flip in injector.flips] == [(3, 0)]
    assert [(alarm.step, alarm.rank) for alarm in detector.alarms] == [(3, None)]
    assert [(one.step, one.action, one.rank, one.host) for one in recovery.incidents] == [(3, "replay", 0, None)]


def test_a_loaders_position_without_torchdatas_part():
    data = TextData(tokenizer="tiny", max_length=512, batch_size=64)
    loader = data.train_dataloader()
    loader.load_state_dict({"epoch": 0, "served": 3})
    assert bits(list(loader)) == bits(list(data.train_dataloader())[3:])
