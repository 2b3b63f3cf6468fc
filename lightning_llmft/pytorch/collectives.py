"""The ranks of a job, and the few ways in which they talk."""

import os
import socket
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from lightning_llmft.errors import LLMFTError

T = TypeVar("T")


class Place(NamedTuple):
    """Where a rank runs. ``device`` outlasts a restart: a GPU's index need not, so it is named by its UUID."""

    host: str
    device: str


class Collectives:
    """Every method but ``rank`` and ``size`` is a collective on the default group, and free on one rank.

    Only ``sums`` is cheap enough for a clean step. Most others pickle, and serve once something was found.
    """

    def __init__(self, device: torch.device, size: int = 1) -> None:
        self.size = size
        self.rank = dist.get_rank() if size > 1 else 0
        self.device = device
        self.is_alone = size == 1
        self._meetings = 0

    def sums(self, values: Sequence[float]) -> list[float]:
        if self.is_alone:
            return list(values)
        # On the training device, because NCCL's tree is far quicker than a ring over TCP. The GPU is idle here.
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def maxima(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Of each entry in a table that has one shape on all ranks."""
        table = torch.tensor(rows, dtype=torch.int64, device=self.device)
        if rows and not self.is_alone:
            dist.all_reduce(table, dist.ReduceOp.MAX)
        return table.tolist()

    def exchange(self, own: torch.Tensor, source: int | None = None) -> torch.Tensor:
        """Every rank's tensor, stacked. With a ``source``, only that rank's."""
        if source is not None:
            dist.broadcast(own, source)
            return own[None]
        stacked = own.new_empty(self.size, *own.shape)
        dist.all_gather(list(stacked), own)
        return stacked

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values: list[Any] = [value] * self.size
        if not self.is_alone:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value if self.rank == source else None]
        if not self.is_alone:
            dist.broadcast_object_list(box, source)
        return box[0]  # type: ignore[return-value]

    def any(self, holds: object) -> bool:
        return self.sums([bool(holds)])[0] > 0

    def all(self, holds: object) -> bool:
        return not self.any(not holds)

    def union(self, names: Iterable[T]) -> list[T]:
        own = list(names)
        return list(dict.fromkeys(name for part in self.gather(own) for name in part)) if self.any(own) else []

    def least(self, index: int | None) -> int | None:
        return min((one for one in self.gather(index) if one is not None), default=None)

    def together(self, action: Callable[[], T]) -> T:
        """Runs ``action``. If that raises one of this project's errors on any rank, it does so on all."""
        try:
            result, failure = action(), None
        except LLMFTError as error:
            if self.is_alone:
                raise
            failure = error
        for rank, found in enumerate(self.gather(failure)):
            if found is not None:
                raise type(found)(f"On rank {rank}: {found}")
        return result

    def neighbours(self) -> int:
        """How many ranks share this host, counting this one."""
        return self.gather(socket.gethostname()).count(socket.gethostname())

    def places(self) -> list[Place]:
        # SLURM excludes a node by its own name for it.
        host, device = os.environ.get("SLURMD_NODENAME") or socket.gethostname(), self.device
        name = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else str(device)
        places = self.gather(Place(host, name))
        if self.is_alone or device.type != "cpu":
            return places
        # Ranks that share a CPU are told apart by their order on the host.
        hosts = [place.host for place in places]
        return [Place(host, f"cpu:{hosts[:rank].count(host)}") for rank, host in enumerate(hosts)]

    def has_company(self, patience: timedelta) -> bool:
        """False on rank 0 if rank 1 does not come here too. No collective, so it cannot pair with another one."""
        if self.is_alone or self.rank > 1:
            return True
        store, self._meetings = dist.distributed_c10d._get_default_store(), self._meetings + 1
        key = f"llmft/meeting/{self._meetings}"
        if self.rank == 1:
            store.set(key, "")
            return True
        try:
            store.wait([key], patience)
        except RuntimeError:
            return False
        store.delete_key(key)
        return True

    def all_come(self, patience: timedelta) -> bool:
        """False if some rank does not come here too. No collective either."""
        if self.is_alone:
            return True
        store = dist.distributed_c10d._get_default_store()
        rounds, place = divmod(store.add("llmft/roll-call", 1) - 1, self.size)
        if place == self.size - 1:
            store.set(f"llmft/roll-call/{rounds}", "")
        try:
            store.wait([f"llmft/roll-call/{rounds}"], patience)
        except RuntimeError:
            return False
        return True
