"""Guard on a GPU, and the strategies over NCCL, which take two."""

import pytest
import torch
from lightning import Fabric
from lightning.pytorch.strategies import FSDPStrategy

from lightning_llmft import DualRecovery, Fault, FaultInjector, Guard, UnrecoverableFault
from tests.distributed.strategies import blamed, expect, under
from tests.frameworks.loops import adam, batches, start
from tests.ranks import on_ranks
from tests.support import Block, bits, fit, gradient_fault, recover, weight_fault

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_guard(precision):
    def train(callbacks):
        torch.use_deterministic_algorithms(True)
        fabric, model = Fabric(accelerator="cuda", devices=1, precision=precision), start()
        model, optimizer = fabric.setup(model, adam(model))
        with Guard(fabric, model, optimizer, callbacks, max_grad_norm=1.0) as guard:
            for batch in batches():
                guard.backward(model, fabric.to_device(batch))
                optimizer.step()
                optimizer.zero_grad()
        return bits([*model.parameters(), torch.cuda.get_rng_state()])

    faults = [Fault(step=13, site="weight_grad", corruption=lambda values, _: values + 1e12), weight_fault(16)]
    assert train([FaultInjector(faults)]) != train([]) == train([FaultInjector(faults), DualRecovery()])


@two_gpus
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tp", "fsdp1"])
@on_ranks(2, backend="nccl")
def test_replay_and_rollback(layout, precision):
    options = under(layout, accelerator="cuda", deterministic=True, steps=8) | {"precision": precision}
    if layout == "fsdp1":
        options["strategy"] = lambda: FSDPStrategy(auto_wrap_policy={Block})
    faults = [gradient_fault(3, bits="top_exponent", rank=1), weight_fault(6, bits="sign", rank=1)]
    expect(blamed(recover(faults, **options)), [(3, "transient", 1), (6, "corrupt_state", 1)])


@two_gpus
@on_ranks(2, backend="nccl")
def test_a_stuck_gpu_is_named_by_its_uuid():
    stuck = FaultInjector([gradient_fault(4, kind="permanent", rank=1)])
    with pytest.raises(UnrecoverableFault, match=r"Other ranks get another result.*rank 1, device GPU-[0-9a-f]"):
        fit([stuck, DualRecovery()], **under("ddp", accelerator="cuda"))
