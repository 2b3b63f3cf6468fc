"""Comparing attempts without keeping a second copy of the gradients."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import Checksums, checksums
from lightning_llmft.pytorch.bits import real_values

_SKETCH_WIDTH = 61
# Some gradients, such as a key projection's bias, are nothing but round-off. They are judged against this
# share of the whole gradient.
_NEGLIGIBLE_SHARE = 1e-3
# Even if every token went to another expert, the loss and the whole gradient would keep their sizes within these.
_FAR_LOSS, _FAR_GRADIENT = 0.25, 2.0


@dataclass(frozen=True)
class Fingerprint:
    """Checksums to compare bits, and a small linear sketch of each gradient to compare within noise."""

    losses: tuple[float, ...]
    sums: Checksums
    sketches: dict[str, np.ndarray]

    @classmethod
    def of(cls, losses: Sequence[float], gradients: Mapping[str, Tensor]) -> "Fingerprint":
        sketches = Pending([_sketch(gradient) for gradient in gradients.values()], lambda rows: rows)
        sums = checksums(gradients).result()
        rows = (row.numpy().astype(np.float64) for row in sketches.result())
        return cls(tuple(losses), sums, dict(zip(gradients, rows, strict=True)))

    def has_same_losses(self, other: "Fingerprint") -> bool:
        return [loss.hex() for loss in self.losses] == [loss.hex() for loss in other.losses]

    def agrees(self, other: "Fingerprint", tolerance: float) -> bool:
        if self.sums == other.sums and self.has_same_losses(other):
            return True
        return tolerance > 0 and self.distance(other) <= tolerance

    def distance(self, other: "Fingerprint") -> float:
        """The largest relative difference in a loss or a gradient tensor."""
        if self.sketches.keys() != other.sketches.keys() or len(self.losses) != len(other.losses):
            return math.inf
        floor = _NEGLIGIBLE_SHARE * min(self._total_norm(), other._total_norm())
        losses = zip(self.losses, other.losses, strict=True)
        return max(
            [_relative(np.array([mine]), np.array([theirs]), 0.0) for mine, theirs in losses]
            + [_relative(sketch, other.sketches[name], floor) for name, sketch in self.sketches.items()],
            default=0.0,
        )

    def is_far_from(self, other: "Fingerprint") -> bool:
        if not (self.is_finite and other.is_finite) or len(self.losses) != len(other.losses):
            return self.distance(other) == math.inf
        smaller, larger = sorted([self._total_norm(), other._total_norm()])
        # A loss near 0, as in policy optimization, is all round-off.
        losses = (
            abs(one - two) / max(abs(one), abs(two), 1) for one, two in zip(self.losses, other.losses, strict=True)
        )
        return larger > _FAR_GRADIENT * smaller or max(losses, default=0.0) > _FAR_LOSS

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (np.array(self.losses), *self.sketches.values()))

    def _total_norm(self) -> float:
        return math.hypot(*(sketch[0] for sketch in self.sketches.values() if np.isfinite(sketch).all()))


def measure_noise(fingerprints: Sequence[Fingerprint]) -> float:
    """The spread of the three closest attempts, so that a fault in a fourth does not count as noise."""
    return min(
        max(one.distance(other) for one, other in itertools.combinations(three, 2))
        for three in itertools.combinations(fingerprints, 3)
    )


def _sketch(gradient: Tensor) -> Tensor:
    """The norm, then column sums. Independent errors keep their size under the sums, and so does one flip."""
    flat = real_values(gradient).reshape(-1)
    dtype = torch.float64 if flat.dtype == torch.float64 else torch.float32
    whole = flat.numel() // _SKETCH_WIDTH * _SKETCH_WIDTH
    columns = flat[:whole].view(-1, _SKETCH_WIDTH).sum(0, dtype=dtype)
    return torch.cat([torch.linalg.vector_norm(flat, dtype=dtype)[None], columns, flat[whole:].to(dtype)])


def _relative(mine: np.ndarray, theirs: np.ndarray, floor: float) -> float:
    finite = [bool(np.isfinite(values).all()) for values in (mine, theirs)]
    if not all(finite) or mine.shape != theirs.shape:
        return math.inf if any(finite) else 0.0
    scale = max(np.linalg.norm(mine), np.linalg.norm(theirs)) + floor
    return float(np.linalg.norm(mine - theirs) / scale) if scale else 0.0
