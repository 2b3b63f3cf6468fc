"""A failed assertion in a kernel ends the CUDA context, so this runs in a process of its own."""

import pytest
import torch

from lightning_llmft import DualRecovery, UnrecoverableFault
from tests.ranks import run_on_ranks
from tests.support import TinyLM, bits, fit


class IndexesOutOfRange(TinyLM):
    def loss(self, batch):
        return super().loss(batch + 10**6 * (self.global_step == 6))


def lose_the_device():
    options = {"accelerator": "cuda", "deterministic": True}
    expected = bits(fit(steps=4, **options).model.state_dict())
    with pytest.raises(UnrecoverableFault, match="answers no more") as raised:
        fit([DualRecovery(snapshot_every=4)], IndexesOutOfRange, steps=8, **options)
    assert bits(torch.load(raised.value.checkpoint, map_location="cpu")["state_dict"]) == expected


def test_the_snapshot_is_saved_from_the_host():
    run_on_ranks(1, lose_the_device)
