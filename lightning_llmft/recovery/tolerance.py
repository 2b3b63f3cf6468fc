"""How closely this device repeats itself, and which differences between attempts no device is blamed for."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from lightning_llmft.engine.events import Noise
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.recovery.fingerprint import Fingerprint, measure_noise

# What round-off in one operator may grow to in the worst gradient: in half precision, in TF32, and in fp32.
_HALF_ROUND_OFF, _TF32_ROUND_OFF, _FULL_ROUND_OFF = 0.1, 0.01, 1e-4
# Attempts further apart than this, and than round-off, computed different things.
_LARGEST_NOISE = 0.05
# Noise varies from batch to batch, and a few attempts show little of its tail.
_MARGIN, _SMALLEST_TOLERANCE, _LARGEST_TOLERANCE = 8.0, 1e-3, 0.5
# Wide enough for sums of bf16 gradients in another order.
_SETTLING_TOLERANCE = 0.02


class ReplayTolerance:
    """Its methods are collectives, unless they say otherwise.

    Attributes:
        is_measured: Whether the self-test has seen a finite step repeat.
        losses_repeat: Whether the noise, if any, is in the backward pass alone.
        has_seen_round_off: Whether any attempt has differed by that.
    """

    def __init__(self, loop: Loop, sink: Sink, checks: OperatorChecks) -> None:
        self._loop, self._sink, self._checks, self._collectives = loop, sink, checks, loop.collectives
        self.is_measured, self.losses_repeat, self.has_seen_round_off = False, True, False
        self._measured, self._echoes = 0.0, False
        self._first_step, self._settled_at = loop.step, loop.step + loop.parallelism.settling_steps

    @property
    def is_settling(self) -> bool:
        """Whether this is one of the first steps, which DDP sums in an order that it never uses again."""
        return self._loop.step < self._settled_at

    @property
    def has_just_settled(self) -> bool:
        return self._first_step < self._loop.step <= self._settled_at

    @property
    def value(self) -> float:
        """The distance within which attempts agree; 0 where they repeat bit for bit."""
        return max(self._measured, _SETTLING_TOLERANCE) if self.is_settling else self._measured

    @property
    def is_present(self) -> bool:
        return self._measured > 0

    @property
    def round_off(self) -> float:
        """Noise may come in one pass of a thousand, so this distance is allowed for whatever was measured."""
        epsilon = self._checks.coarsest
        if not epsilon or epsilon > torch.finfo(torch.float32).eps:
            return _HALF_ROUND_OFF
        return _FULL_ROUND_OFF if self._collectives.device.type == "cpu" else _TF32_ROUND_OFF

    def agreements(self, last: Fingerprint, earlier: Sequence[Fingerprint]) -> list[bool]:
        """Whether ``last`` agrees with each earlier attempt, on every rank."""

        def agrees(other: Fingerprint) -> bool:
            if self._echoes:
                return not last.is_far_from(other)
            return last.agrees(other, self.value) and (not self.losses_repeat or last.has_same_losses(other))

        return [not count for count in self._collectives.sums([not agrees(other) for other in earlier])]

    def are_same_losses(self, one: StepStats, other: StepStats) -> bool:
        """On this rank alone."""
        allowed = 0.0 if self.losses_repeat else self.value
        return len(one.losses) == len(other.losses) and np.allclose(
            one.losses, other.losses, allowed, 0, equal_nan=True
        )

    def are_same_results(self, one: StepStats, other: StepStats) -> bool:
        """On this rank alone: the losses, and what was measured of its own gradients."""
        norms = one.sizes["grad_norm"]
        is_close = np.allclose(norms.values, other.sizes["grad_norm"].aligned(norms.names), self.value, 0)
        have_same_slopes = self.value > 0 or np.array_equal(one.slopes.values, other.slopes.values)
        return is_close and have_same_slopes and self.are_same_losses(one, other)

    def is_round_off(self, one: Fingerprint, other: Fingerprint) -> bool:
        is_close = self._collectives.all(one.distance(other) <= max(self.value, self.round_off))
        self.has_seen_round_off |= is_close
        return is_close

    def may_be_echo(self, fingerprints: Sequence[Fingerprint]) -> bool:
        """Whether round-off in the forward pass can have sent a few tokens to other experts."""
        pairs = list(itertools.combinations(fingerprints, 2))
        is_routed = self._checks.has_routing and not all(one.has_same_losses(other) for one, other in pairs)
        is_far = any(one.is_far_from(other) for one, other in pairs)
        routed, far = self._collectives.sums([is_routed, is_far])
        return bool(routed and not far)

    def explains(self, fingerprints: Sequence[Fingerprint]) -> bool:
        """Whether attempts that all differ do so by noise alone. If so, the tolerance grows to fit."""
        # Overflows hide the distance, so they are no first sign of noise.
        if not self._is_likely() and self._collectives.any(sum(one.is_finite for one in fingerprints) < 3):
            return False
        noise = max(self._collectives.gather(measure_noise(fingerprints)))
        largest = max(self._collectives.gather(max(self.round_off, _LARGEST_NOISE * self._is_likely())))
        echoes = any(map(self.may_be_echo, itertools.combinations(fingerprints, 3)))
        if noise > largest and not echoes:
            return False
        losses = [[loss.hex() for loss in one.losses] for one in fingerprints]
        self.losses_repeat &= self._collectives.all(max(map(losses.count, losses)) >= len(losses) - 1)
        self._echoes |= echoes and not self.losses_repeat
        self._tolerate(min(noise, largest))
        return True

    def admit_unmeasured(self) -> bool:
        """Switches to comparing within noise, if this device has given a sign of any."""
        if possible := self._collectives.any(self._is_likely() or self.has_seen_round_off or self._checks.has_varied):
            self._tolerate(0.0)
        return possible

    def _is_likely(self) -> bool:
        # An accelerator picks kernels by shape, and some ignore the flag for deterministic algorithms.
        return self._collectives.device.type != "cpu" or self.is_present or not self.is_measured

    def _tolerate(self, noise: float) -> None:
        first = not self.is_present
        self._measured = min(max(self._measured, _MARGIN * noise, _SMALLEST_TOLERANCE), _LARGEST_TOLERANCE)
        message = (
            f"steps do not repeat bit for bit here, so attempts are compared within {self.value:.1e}, and "
            "recovery is exact within that noise. For exact bits use Trainer(deterministic=True), and "
            "register any private generator with DualRecovery(track=[...])."
        )
        self._sink.event(Noise(noise, self.value, message=message if first else None))
