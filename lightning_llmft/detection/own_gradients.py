"""A rank's own gradients, measured before the reduce averages a fault away."""

import functools
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_llmft.detection.measures import is_measurable, slope
from lightning_llmft.measure.checksum import Checksums, checksums
from lightning_llmft.measure.pending import Pending
from lightning_llmft.pytorch.bits import real_values
from lightning_llmft.pytorch.parallelism import Parallelism, on_own_gradient, put_first


class OwnGradients:
    """Attributes:
    measured: In the order of arrival, a name with the norm, the two extremes and the slope.
    thorough: Also take checksums, so that even the smallest difference between two attempts has a rank.
    """

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism = parallelism
        self._hooks: ExitStack | None = None
        self.measured: list[tuple[str, list[Tensor]]] = []
        self.sums: list[Pending[Checksums]] = []
        self.thorough = False

    def attach(self) -> None:
        if self._hooks is None:
            self._hooks = ExitStack()
            self._parallelism.watch_weights(self._hook, self._hooks)

    def detach(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    def clear(self) -> None:
        self.measured, self.sums = [], []

    def _hook(self, name: str, weight: Tensor) -> None:
        assert self._hooks is not None
        # First, because DeepSpeed's own hook takes the gradient away.
        handle = put_first(on_own_gradient(weight, functools.partial(self._measure, name, weight)))
        self._hooks.callback(handle.remove)

    @torch.no_grad()
    def _measure(self, name: str, weight: Tensor, gradient: Tensor) -> None:
        if not is_measurable(values := real_values(gradient)):
            return
        norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
        self.measured.append((name, [norm, *torch.aminmax(values), slope(weight, gradient)]))
        if self.thorough:
            self.sums.append(checksums({name: gradient}))
