"""Measuring a step whose own code runs the backward passes and the updates, in any order.

A stage is the passes up to an update. Each gets a verdict of its own, before that update.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lightning_llmft.engine.monitor import Attempt, Monitor
from lightning_llmft.engine.ports import Loop
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateChecksums, StateVerifier
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stamps import tensor_versions
from lightning_llmft.measure.stats import Series, StepStats
from lightning_llmft.pytorch.writes import listen


class Interrupted(BaseException):
    """Unwinds from a verdict, out of the step's code. Not an ``Exception``, so that this code lets it through."""


@dataclass(eq=False)
class Stages:
    """For live steps and re-executed ones alike.

    Attributes:
        are_several: Whether a pass has ever followed an update. Until then, nothing is scanned between updates.
        is_skipping: Whether the last verdict was to leave out its stage's updates.
        before: The state before the step's first update, once a later one has been accepted.
    """

    _loop: Loop
    _probes: Probes
    _verifier: StateVerifier
    _monitor: Monitor
    _updates: UpdateCheck

    def __post_init__(self) -> None:
        self.are_several = self.is_skipping = self._is_after_update = False
        self.before: StateChecksums | None = None
        self._take_edits: Callable[[], set[str]] = set
        self._stop_listening: Callable[[], None] | None = None

    def begin(self) -> None:
        self.before, self.is_skipping, self._is_after_update = None, False, False

    def before_backward(self, has_gradients: Callable[[], bool]) -> None:
        if self._is_after_update:
            self.are_several = True
            self._open()
        elif self._probes.has_losses and not has_gradients():
            self._probes.drop_passes()

    def after_backward(self, loss: Tensor | None) -> None:
        """Clipping may come before the verdict, and would hide how large a gradient was."""
        self._probes.note_loss(loss)
        if loss is not None:
            self._probes.note_gradients()

    def observe(self, *, complete: bool = True) -> Attempt:
        self._probes.detach()
        self._loop.parallelism.reshard()
        edits = self._take_edits()
        self.end()
        attempt = self._monitor.observe(complete=complete)
        self._updates.read_settled()
        return Attempt(attempt.stats, [name for name in attempt.changed if name not in edits])

    def before_update(self) -> None:
        self._probes.detach()
        self.end()

    def after_update(self) -> None:
        self._is_after_update = True
        if self.are_several:
            self._open()

    def _open(self) -> None:
        self._is_after_update, self.before = False, self.before or self._verifier.accepted
        self._updates.settle(self._verifier.accept(complete=False))
        index, reached = self._loop.state.latest_index, set[int]()
        versions = tensor_versions(index.tensors)

        def take_edits() -> set[str]:
            """As by clamping a critic. Buffers are left to be learnt, since a skip must know which to take back."""
            names = [index.names[place] for place in np.flatnonzero(tensor_versions(index.tensors) != versions)]
            names += [name for key in reached for name in index.storages.get(key, ())]
            return {name for name in names if index.slots[name].kind != "buffer"}

        self._take_edits, self._stop_listening = take_edits, listen(lambda storage, _: reached.add(storage))
        self._probes.clear()
        self._probes.attach()

    def end(self) -> None:
        if self._stop_listening:
            self._stop_listening()
        self._take_edits, self._stop_listening = set, None


def merged(stages: list[StepStats]) -> StepStats:
    """The largest of each statistic over a step's stages."""
    whole = stages[0]
    for stats in stages[1:]:
        job = whole.job
        if job and stats.job:
            job = job._replace(
                loss_is_finite=job.loss_is_finite and stats.job.loss_is_finite,
                is_finite=job.is_finite and stats.job.is_finite,
                gradient_bound=max(job.gradient_bound, stats.job.gradient_bound),
            )
        whole = replace(
            whole,
            losses=whole.losses + stats.losses,
            sizes={name: _larger(series, stats.sizes[name]) for name, series in whole.sizes.items()},
            arrivals=whole.arrivals + stats.arrivals,
            own_sums=None,
            job=job,
            differences=whole.differences + stats.differences,
            hidden=whole.hidden or stats.hidden,
        )
    return whole


def _larger(one: Series, other: Series) -> Series:
    names = one.names if one.names == other.names else tuple(dict.fromkeys(one.names + other.names))
    return Series(names, np.maximum(one.aligned(names), other.aligned(names)))
