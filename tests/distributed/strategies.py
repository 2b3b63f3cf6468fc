"""The tiny model under each of Lightning's strategies, on CPU ranks."""

import torch
from lightning.pytorch.plugins.precision import FSDPPrecision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery
from tests.ranks import world
from tests.support import Block, TinyLM, from_all_ranks, sequences


class CpuFSDP(FSDPStrategy):
    """Lightning insists on a GPU for FSDP1. PyTorch does not, if it is told the device."""

    def __init__(self, **options):
        # A full state dict is offloaded to the CPU, which crashes PyTorch if it is there already.
        super().__init__(auto_wrap_policy=ModuleWrapPolicy({Block}), state_dict_type="sharded", **options)

    def _setup_model(self, model):
        options = {"sharding_strategy": self.sharding_strategy, "mixed_precision": self.mixed_precision_config}
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options, **self.kwargs)


def parallel(model_class, layout):
    class Parallel(model_class):
        def configure_model(self):
            mesh = self.device_mesh
            if layout in ("tp", "2d"):
                for block in self.blocks:
                    plan = {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()}
                    parallelize_module(block, mesh["tensor_parallel"], plan)
            if layout != "tp":
                mesh = mesh["data_parallel"]
                if layout == "hsdp":
                    mesh = init_device_mesh("cpu", (2, world() // 2), mesh_dim_names=("replicate", "shard"))
                for part in (*self.blocks, self.blocks, self.embed, self.norm, self.head):
                    fully_shard(part, mesh=mesh)

        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), lr=self.lr, foreach=False)

    return Parallel


def under(layout, model=TinyLM, batches=10, **options):
    """Options for ``fit``."""
    across = {"tp": world(), "2d": 2}.get(layout, 1)
    strategies = {"ddp": DDPStrategy, "fsdp1": CpuFSDP}
    if layout == "fsdp1" and "precision" in options:
        precision = options.pop("precision")

        def strategy():
            plugin = FSDPPrecision(precision)
            plugin.scaler = plugin.scaler and ShardedGradScaler("cpu", init_scale=2.0**12)
            return CpuFSDP(precision_plugin=plugin)

        strategies["fsdp1"] = strategy
    return {
        "devices": world(),
        "strategy": strategies.get(layout, lambda: ModelParallelStrategy(world() // across, across)),
        "make_model": model if layout in strategies else parallel(model, layout),
        "data": lambda: DataLoader(sequences(8 * batches * world() // across), batch_size=8, shuffle=True),
        "steps": 18,
    } | options


def blamed(run):
    """The incidents that blame the hardware, with their ranks. All ranks must hold the same lists."""
    lists = from_all_ranks((run.callback(DualRecovery).incidents, run.alarms))
    assert all(one == lists[0] for one in lists), lists
    return [(one.step, one.verdict.value, one.rank) for one in lists[0][0] if one.verdict != "reproducible"]


def expect(found, wanted):
    """Outside pytest's process, a bare assertion would not show the values."""
    assert found == wanted, f"{found} != {wanted}"
