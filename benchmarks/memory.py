"""python -m benchmarks.memory --batch-size 8

The tensors that the closed loop holds at a step's verdict, when it holds most. Snapshots and recorded batches go to
the host whatever the device, and are counted apart. On a GPU, `benchmarks.overhead` measures the peak itself.
"""

import argparse
from unittest import mock

import torch
from lightning.pytorch import Callback
from torch.profiler import ProfilerActivity, profile

from benchmarks.scaling import live_storages
from benchmarks.workload import Workload, add_arguments
from lightning_llmft import DualRecovery, FaultDetector
from lightning_llmft.recovery.stores import HostStore
from lightning_llmft.text import byte_size

STEPS = 3


class Census(Callback):
    def __init__(self) -> None:
        self.counts: list[dict[int, int]] = []

    def on_after_backward(self, *_: object) -> None:
        self.counts.append(live_storages())


def bare_peak(workload: Workload) -> tuple[int, int]:
    """The most bytes in tensors at any time, and those at the last verdict."""
    census = Census()
    trainer, module, data = workload.build([census], 2)
    weights = sum(live_storages().values())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        trainer.fit(module, data)
    events = [one for one in recorded.profiler.kineto_results.events() if one.name() == "[memory]"]
    changes = torch.tensor([one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())])
    return weights + int(changes.cumsum(0).max()), sum(census.counts[-1].values())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    workload = Workload(parser.parse_args(argv))
    peak, bare = bare_peak(workload)
    census, snapshots = Census(), set()

    def put(store: HostStore, *args, plain=HostStore.put, **kwargs) -> torch.Tensor:
        snapshots.add((copy := plain(store, *args, **kwargs)).untyped_storage().data_ptr())
        return copy

    callbacks = [FaultDetector(verbose=False), DualRecovery(snapshot_every=1, observers=[census]), census]
    trainer, module, data = workload.build(callbacks, STEPS)
    with mock.patch.object(HostStore, "put", put):
        trainer.fit(module, data)
    held = census.counts[-1]
    on_host = sum(size for address, size in held.items() if address in snapshots)
    rest = sum(held.values()) - on_host - bare
    print(f"{workload.describe()}\nbare peak {byte_size(peak)}; snapshots {byte_size(on_host)}")
    print(f"all else, with two steps' batches and generator states: {byte_size(rest)}, {rest / peak:.4%} of that peak")


if __name__ == "__main__":
    main()
