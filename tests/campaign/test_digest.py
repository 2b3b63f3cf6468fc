"""Campaign folders hold these numbers. Release 0.2.0 computed the expected ones."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_llmft.campaign.digest import _folded, digest, stored_checksum
from lightning_llmft.pytorch.bits import raw_bytes


def ramp(count, dtype):
    return (torch.arange(count) * 7919 % 251 - 125).to(dtype)


@pytest.mark.parametrize(
    ("tensor", "on_cpu", "on_accelerator"),
    [
        (ramp(0, torch.float32), 1220179934390830389, 0),
        (torch.tensor(1.5), 7184752147981190106, 8207133058103732703),
        (ramp(14, torch.int8)[1:], 5248062262781399898, -5793968220999777563),
        (ramp(35, torch.bfloat16).view(5, 7).T, 893035560068905288, -3078769107232300681),
        (ramp(600_001, torch.float32), -4023103771814814011, 4068307138713704114),
        (ramp(9, torch.complex64), 4437755448088711220, -8438903781020134918),
    ],
)
def test_a_dense_tensor(tensor, on_cpu, on_accelerator):
    assert stored_checksum(tensor) == on_cpu
    assert _folded(raw_bytes(tensor)) == on_accelerator
    assert tensor.untyped_storage().resizable()


def test_a_sparse_tensor():
    assert stored_checksum(torch.eye(3).to_sparse()) == -141603812775248681


def test_a_trainer():
    module, trainer = LightningModule(), Trainer(accelerator="cpu", logger=False)
    module.weight = torch.nn.Parameter(ramp(12, torch.float32))
    module.register_buffer("count", ramp(3, torch.int64))
    trainer.strategy.connect(module)
    trainer.optimizers = [torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.5)]
    module.weight.grad = ramp(12, torch.float32)
    trainer.optimizers[0].step()
    assert digest(trainer) == "41c7d372ef14eafa"
