"""How closely this device repeats itself."""

from collections.abc import Sequence

import torch

from lightning_llmft.engine.events import Noise
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.recovery.fingerprint import Fingerprint, measure_noise

# Attempts further apart than this computed different things.
_LARGEST_NOISE = 0.05
# Noise varies from batch to batch, and a few attempts show little of its tail.
_MARGIN, _SMALLEST_TOLERANCE = 8.0, 1e-3
# Wide enough for sums of bf16 gradients in another order.
_SETTLING_TOLERANCE = 0.02


class ReplayTolerance:
    """Attributes:
    is_measured: Whether the self-test has seen a finite step repeat.
    """

    def __init__(self, loop: Loop, sink: Sink) -> None:
        self._loop, self._sink = loop, sink
        self.is_measured = False
        self._measured = 0.0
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

    def explains(self, fingerprints: Sequence[Fingerprint]) -> bool:
        """Whether attempts that all differ do so by noise alone. If so, the tolerance grows to fit."""
        noise = max(self._loop.collectives.gather(measure_noise(fingerprints)))
        if noise > _LARGEST_NOISE or not self._is_possible():
            return False
        self._tolerate(noise)
        return True

    def admit_unmeasured(self) -> bool:
        """Switches to comparing within noise, if this device may have any."""
        if possible := self._is_possible():
            self._tolerate(0.0)
        return possible

    def _is_possible(self) -> bool:
        # An accelerator picks kernels by shape, so one that repeated a step need not repeat the next.
        may_vary = self._loop.collectives.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()
        return may_vary or self.is_present or not self.is_measured

    def _tolerate(self, noise: float) -> None:
        first = not self.is_present
        self._measured = max(self._measured, _MARGIN * noise, _SMALLEST_TOLERANCE)
        message = (
            f"steps do not repeat bit for bit here, so attempts are compared within {self.value:.1e}, and "
            "recovery is exact within that noise. For exact bits use Trainer(deterministic=True), and "
            "register any private generator with DualRecovery(track=[...])."
        )
        self._sink.event(Noise(noise, self.value, message=message if first else None))
