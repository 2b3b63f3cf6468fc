"""What a step measured, as NumPy arrays on the host."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_llmft.records import Mismatch

# The statistic of the gradients that will be applied, where those are not this rank's own.
REDUCED = "reduced_max"


class Series(NamedTuple):
    """One statistic of many tensors."""

    names: tuple[str, ...]
    values: np.ndarray

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self.values.tolist(), strict=True))

    def aligned(self, names: tuple[str, ...]) -> np.ndarray:
        """A copy of the values in the order of ``names``, with 0 for those that it lacks."""
        if names is self.names or names == self.names:
            return self.values.copy()
        known = self.by_name()
        return np.array([known.get(name, 0) for name in names], self.values.dtype)

    def non_finite(self) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(~np.isfinite(self.values))]


# Series by the name of their statistic.
Sizes = dict[str, Series]


class Difference(NamedTuple):
    """The first tensor on which a checkpointed region's two forward passes differ: ``layer``'s output, or another.

    With ``is_product``, ``region`` is a product that has no second pass, and whose rows have the wrong sums.
    ``error`` is PyTorch's, where the passes saved tensors of other shapes, as when a token went to another expert.
    """

    region: str
    layer: str | None
    is_product: bool
    is_beyond_round_off: bool
    error: str = ""


class JobStats(NamedTuple):
    """Over all ranks: the mean loss, whether every loss and gradient is finite, and a bound on gradient elements."""

    loss: float | None
    loss_is_finite: bool
    is_finite: bool
    gradient_bound: float


@dataclass(frozen=True)
class StepStats:
    """What one forward and backward pass over a window measured. Gradients are unscaled.

    Attributes:
        slopes: ⟨gradient, weight⟩ of each tensor: how the loss would change if that tensor were scaled.
        arrivals: The names of this rank's own gradients, in the order of the backward pass.
        own_sums: Their checksums, if they were taken.
        hidden: What was not finite, where the recipe has kept that out of the loss and the gradients.
        job: Once the ranks have conferred. What counts as finite is then the same on all of them.
    """

    losses: list[float]
    sizes: Sizes
    slopes: Series
    loss_scale: float | None
    arrivals: tuple[str, ...] = ()
    own_sums: list[tuple[str, int]] | None = None
    mismatches: tuple[Mismatch, ...] = ()
    job: JobStats | None = None
    differences: tuple[Difference, ...] = ()
    hidden: str = ""

    @property
    def loss(self) -> float | None:
        return sum(self.losses) / len(self.losses) if self.losses else None

    @property
    def checkpoint_error(self) -> str:
        """With one, the backward pass went on with stand-ins, and its gradients mean nothing."""
        return next((one.error for one in self.differences if one.error), "")

    @property
    def loss_is_finite(self) -> bool:
        return self.job.loss_is_finite if self.job else all(map(math.isfinite, self.losses))

    @property
    def applied(self) -> Series:
        """The largest element of each gradient that the optimizer gets."""
        return self.sizes.get(REDUCED, self.sizes["grad_max"])

    @property
    def is_finite(self) -> bool:
        if self.job:
            return self.job.is_finite
        return self.loss_is_finite and not (self.sizes["grad_max"].non_finite() or self.applied.non_finite())

    @property
    def has_gradient(self) -> bool:
        return bool(self.applied.values.any())

    @property
    def is_overflow(self) -> bool:
        """Whether this is what a loss scaler provokes on purpose. Below a scale of 1 nothing is provoked."""
        scaled = self.loss_scale is not None and self.loss_scale > 1
        return scaled and self.loss_is_finite and not self.is_finite
