"""Telling a wrong result from round-off, among several executions of one operator on the same inputs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_llmft.pytorch.bits import as_words

# Noise may be too rare to measure, so this much never counts: units in the last place, and a share of the scale.
_PLACES, _SMALLEST_SHARE = 4, 1e-3
# A few executions show little of the noise's tail.
_MARGIN = 8.0
# Executions that are further apart than this have no majority.
LARGEST_NOISE = 0.25


def have_same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(as_words(one), as_words(other))


class Spread:
    """The elements on which executions differ, and how far each execution is from their median.

    An element's terms may cancel, so its round-off goes with the scale of its row and of the whole result, or with
    ``least_scale``. Only the elements in ``written`` count.

    Attributes:
        median: A whole result. Of two executions, it is the first.
        noise: The largest deviation that most executions have on some element, as a share of its scale.
    """

    def __init__(self, executions: Sequence[Tensor], written: Tensor | None = None, least_scale: float = 0.0) -> None:
        first, *others = map(torch.atleast_1d, executions)
        self._type = torch.finfo(first.dtype)
        differs = torch.zeros_like(first, dtype=torch.bool)
        for other in others:
            differs |= as_words(other) != as_words(first)
        places = (differs if written is None else differs & written).nonzero(as_tuple=True)
        values = torch.stack([one[places] for one in (first, *others)])
        middle = values[0] if len(values) == 2 else values.sort(dim=0).values[len(values) // 2]
        median = first.clone().index_put_(places, middle)
        self.median = median.view_as(executions[0])
        sizes = median.abs().nan_to_num_(0.0, 0.0)
        sizes = sizes if written is None else sizes * written
        floor = max(float(sizes.mean(dtype=torch.float32)), least_scale, self._type.tiny)
        scale = sizes.amax(-1, keepdim=True).expand_as(sizes)[places].double().clamp(min=floor)
        values, middle = values.double(), middle.double()
        is_same = (values == middle) | (values.isnan() & middle.isnan())
        deviations = (values - middle).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0.0)
        own_sizes = torch.maximum(values.abs(), middle.abs()).nan_to_num(0.0, 0.0).clamp(min=self._type.tiny)
        self._shares, self._own_shares = (deviations / scale).nan_to_num(math.inf, math.inf), deviations / own_sizes
        self._is_finite = values.isfinite().all(0)
        self.is_empty = not len(middle)
        self.noise = 0.0 if self.is_empty else float(self._shares.median(dim=0).values.max())
        self.has_one_outlier = int((~is_same).any(1).sum()) <= 1

    @property
    def _round_off(self) -> float:
        return max(_PLACES * self._type.eps, _SMALLEST_SHARE)

    def beyond_round_off(self, known_noise: float, *, may_overflow: bool = False) -> Tensor:
        """For each execution, which of the elements that differ are wrong."""
        measured = 0.0 if len(self._shares) == 2 else min(self.noise, LARGEST_NOISE)
        wrong = self._shares > max(self._round_off, _MARGIN * max(known_noise, measured))
        return wrong & self._is_finite if may_overflow else wrong

    def far_from_themselves(self) -> Tensor:
        """Errors in small elements, for an operator that otherwise repeats. Round-off would leave near misses too."""
        wrong = self._own_shares > 2 * self._round_off
        has_near_misses = bool(((self._own_shares > 0) & ~wrong).any())
        return wrong & (self.has_one_outlier and not has_near_misses)

    def largest_error(self, wrong: Tensor) -> float:
        """As a share of the element."""
        return float(self._own_shares[wrong].max())
