"""An update applied to copies first, a few tensors at a time, of which only the checksums are kept."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import Rows, Scan
from lightning_llmft.measure.update.optimizers import held_twice, is_local, repeats
from lightning_llmft.pytorch.shards import local

# Of weights that are copied at once, with their gradients and state. A larger one is not split, since a kernel may
# round the last elements of its share in another way.
SLICE_BYTES = 16 << 20
_CHECKSUMS = Scan(checksums=True)


class ShadowUpdate:
    """For an optimizer whose ``algorithm`` is known to have no side effects. It calls no hook and no collective.

    Attributes:
        left_out: Weights with a gradient that have no shadow.
    """

    def __init__(self, optimizer: Optimizer, algorithm: str, index: TensorIndex) -> None:
        self._optimizer = optimizer
        self.left_out: list[Tensor] = []
        self._scans: list[tuple[list[tuple[Tensor, str | None]], Pending[Rows]]] = []
        self._live: list[Any] = []
        twice = held_twice(index)
        for group in optimizer.param_groups:
            weights: list[Tensor] = []
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                is_fit = id(weight) not in twice and is_local(weight, algorithm) and repeats(weight, group, algorithm)
                (weights if is_fit else self.left_out).append(weight)
            for some in _slices(weights):
                try:
                    self._run(group, some)
                except torch.OutOfMemoryError:
                    self.left_out += some

    @torch.no_grad()
    def _run(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        copies, state = list(map(_copy, weights)), defaultdict[Tensor, dict[str, Any]](dict)
        for weight, copy in zip(weights, copies, strict=True):
            copy.grad_dtype = None
            copy.grad = _copy(weight.grad)  # some updates write to it
            if weight in self._optimizer.state:
                state[copy] = {key: _copy(value) for key, value in self._optimizer.state[weight].items()}
        twin = object.__new__(type(self._optimizer))
        vars(twin).update(vars(self._optimizer), state=state, param_groups=[group | {"params": copies}])
        inspect.unwrap(type(twin).step)(twin)
        results = [
            ((weight, key), value)
            for weight, copy in zip(weights, copies, strict=True)
            for key, value in [(None, copy), *state[copy].items()]
            if isinstance(value, Tensor)
        ]
        self._scans.append(([place for place, _ in results], _CHECKSUMS([value for _, value in results])))

    def written(self) -> list[Tensor]:
        """Just after the real update."""
        state, places = self._optimizer.state, (place for some, _ in self._scans for place in some)
        self._live = [weight if key is None else state.get(weight, {}).get(key) for weight, key in places]
        return [tensor for tensor in self._live if isinstance(tensor, Tensor)]

    def expected(self) -> dict[int, int]:
        """The checksum that each of those should have, by its id. Waits for the device."""
        sums = (value for _, rows in self._scans for value in rows.result().checksums.tolist())
        return dict(zip(map(id, self._live), sums, strict=True))


def _copy(value: Any) -> Any:
    return local(value).detach().clone() if isinstance(value, Tensor) else value


def _slices(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    some: list[Tensor] = []
    size = 0
    for weight in weights:
        if some and size + local(weight).nbytes > SLICE_BYTES:
            yield some
            some, size = [], 0
        some.append(weight)
        size += local(weight).nbytes
    if some:
        yield some
