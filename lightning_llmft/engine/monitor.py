"""Measuring and scoring a step, for live steps and re-executed ones alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lightning_llmft.detection.features import FeatureHistory, Features
from lightning_llmft.detection.jumps import find_jump
from lightning_llmft.detection.reasons import explained
from lightning_llmft.detection.reduced import ReducedWatch
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.detection.scoring import Scorer
from lightning_llmft.engine.events import (
    CentredLoss,
    Event,
    NoisyRegions,
    NothingLearnt,
    Sanitized,
    UnrepeatableRegions,
)
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.sampling import Sampling
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateChecksums, StateVerifier
from lightning_llmft.measure.operator_checks import WrongResult, gravest
from lightning_llmft.measure.probes import Probes
from lightning_llmft.measure.stats import Difference, Series, StepStats
from lightning_llmft.pytorch.products import described
from lightning_llmft.records import Alarm
from lightning_llmft.text import counted, listed

# From a group without advantages to one with them, a gradient may grow from round-off to its full size.
_BEYOND_REWARDS = 1e10
# Steps in a row: in which a recipe learns though it hides non-finite values, and in which it learns nothing.
_HABIT, _LONG_IDLE = 4, 20


@dataclass(frozen=True)
class Attempt:
    """One pass over a window: its statistics, and the state tensors that changed behind the optimizer."""

    stats: StepStats
    changed: list[str]


def checksum_alarm(step: int, names: list[str]) -> Alarm:
    reason = f"{listed(names)} changed outside an update"
    return Alarm(step=step, score=math.inf, reason=reason, kind="checksum", severe=True)


def operator_alarm(step: int, results: list[WrongResult]) -> Alarm:
    worst, more = gravest(results), len(results) - 1
    reason = f"{worst}, as did {counted(more, 'more call')}" if more else str(worst)
    return Alarm(step=step, score=math.inf, reason=reason, kind="operator", severe=True)


def divergence_alarm(step: int, names: list[str]) -> Alarm:
    reason = f"the replicas disagree on {listed(names)}"
    return Alarm(step=step, score=math.inf, reason=reason, kind="checksum", severe=True)


def recompute_alarm(step: int, difference: Difference) -> Alarm:
    if difference.is_product:
        reason = f"the product of {difference.region}, the last of a checkpointed region, has the wrong row sums"
    else:
        where = f", first in the output of {difference.layer}" if difference.layer else ""
        reason = f"the two forward passes of the checkpointed region {difference.region} differ{where}"
    return Alarm(step=step, score=math.inf, reason=reason, kind="recompute", severe=True)


@dataclass(eq=False)
class Monitor:
    _loop: Loop
    _sink: Sink
    _probes: Probes
    _verifier: StateVerifier
    _history: FeatureHistory
    _watch: RiseWatch
    _scorer: Scorer
    sampling: Sampling
    _updates: UpdateCheck

    def __post_init__(self) -> None:
        self._reduced = ReducedWatch()
        self._scorer.share_among(self._loop.collectives.size)
        self._find_jump: Callable[[], Alarm | None] | None = None
        self._jump: Alarm | None = None
        self._rise: Alarm | None = None
        self._sanitized_in_a_row, self.idle_in_a_row = 0, 0
        self._reported_step, self._ignores_loss, self._has_told_of_noise = -1, False, False

    def observe(self, *, complete: bool = True) -> Attempt:
        changed = self._verifier.start_check(complete=complete)
        self._history.prepare()  # while the device is still busy with the pass
        stats = self._probes.read(self._loop.loss_scale())
        self.sampling.end_passes()
        return Attempt(stats, changed.result())

    @property
    def is_near_miss(self) -> bool:
        """Of the step that was assessed last."""
        return self._scorer.is_near_miss and self.sampling.near_misses_left > 0

    def wrong_results(self) -> list[WrongResult]:
        """Of all passes since the last call."""
        return self._probes.operators.take()

    def suspect_reduced(self, step: int, stats: StepStats) -> Alarm | None:
        return self._reduced.suspect(step, stats.sizes)

    def assess(self, step: int, stats: StepStats) -> tuple[Features, Alarm | None]:
        sizes = stats.sizes | self._verifier.accepted.sizes.result()
        if self._loss_is_centred(step, stats):
            sizes["loss"] = Series((), np.zeros(0))
        features = self._history.extract(sizes, stats.slopes)
        alarm: Alarm | None
        beyond = [one for one in stats.differences if one.is_beyond_round_off]
        if stats.differences and stats.checkpoint_error:
            alarm = recompute_alarm(step, beyond[0]) if beyond else None
        elif stats.mismatches and stats.is_finite:
            layer, product, _, excess = max(stats.mismatches, key=lambda mismatch: mismatch.excess)
            alarm = Alarm(step=step, score=excess, reason=described(layer, product, excess), kind="matmul", severe=True)
        elif beyond and (stats.is_finite or stats.is_overflow):
            alarm = recompute_alarm(step, beyond[0])
        elif stats.hidden and not self._is_sanitized:
            alarm = non_finite_alarm(step, stats)
        elif stats.is_finite or stats.is_overflow:
            suspicion = self._scorer.suspect(features.values)
            alarm = explained(step, features, suspicion, self._scorer.model) if suspicion else None
            if alarm and self._ignores_loss and alarm.score < _BEYOND_REWARDS:
                alarm = replace(alarm, severe=False)
        else:
            alarm = non_finite_alarm(step, stats)
        if step != self._reported_step:
            self._reported_step = step
            self._sink.features(step, features, alarm)
        return features, alarm

    def _loss_is_centred(self, step: int, stats: StepStats) -> bool:
        if stats.losses and stats.is_finite:
            was, norm = self._ignores_loss, float(stats.sizes["total_norm"].values[0])
            self._ignores_loss = self._watch.objective.observe(step, sum(stats.losses) / len(stats.losses), norm)
            if self._ignores_loss and not was:
                message = (
                    f"step {step}: the loss lies around 0, as in policy optimization, so its size raises no alarm."
                )
                self._sink.event(CentredLoss(message=message))
        return self._ignores_loss

    @property
    def _is_sanitized(self) -> bool:
        return self._sanitized_in_a_row >= _HABIT and not self.idle_in_a_row

    def count_idle(self, step: int, stats: StepStats) -> None:
        """For each step whose update goes ahead."""
        is_idle = not (stats.job.gradient_bound if stats.job else stats.has_gradient) and stats.is_finite
        self.idle_in_a_row = self.idle_in_a_row + 1 if is_idle else 0
        if self.idle_in_a_row == _LONG_IDLE and not self._loop.parallelism.deepspeed:
            message = f"step {step}: the last {_LONG_IDLE} steps had no gradient, so the run learns nothing."
            self._sink.event(NothingLearnt(_LONG_IDLE, message=message))
        if self._sanitized_in_a_row < _HABIT:
            self._sanitized_in_a_row = self._sanitized_in_a_row + 1 if stats.hidden and not is_idle else 0
            if self._sanitized_in_a_row == _HABIT:
                message = f"step {step}: the recipe replaces non-finite values in step after step. That is no alarm."
                self._sink.event(Sanitized(message=message))

    def take_events(self) -> list[Event]:
        """What this rank has stopped checking."""
        check = self._probes.recomputation
        return [self._event_of(*notice) for notice in check.take_notices()] if check else []

    def _event_of(self, regions: list[str], is_noise: bool) -> Event:
        start = f"step {self._loop.step}: the forward pass of {listed(regions)}"
        if not is_noise:
            message = (
                f"{start} does not repeat, so it is no longer compared with its recomputation. Either it keeps state "
                "or draws random numbers that checkpointing does not restore, or the device errs there every time."
            )
            return UnrepeatableRegions(regions, message=message)
        message = (
            f"{start} has round-off noise, so where that shows, only a larger difference from its recomputation counts."
        )
        is_news, self._has_told_of_noise = not self._has_told_of_noise, True
        return NoisyRegions(regions, message=message if is_news else None)

    def accept(self, step: int, features: Features, stats: StepStats) -> None:
        if stats.is_finite and (self._is_sanitized or not stats.hidden):
            self._history.accept(step, features)
            self._reduced.accept(step, stats.sizes)

    def calibrate(self, step: int, features: Features, stats: StepStats, alarm: Alarm | None) -> None:
        """For a step in which no fault was confirmed. ``alarm`` is the job's, so all ranks keep one threshold."""
        if stats.is_finite and not (alarm and alarm.severe):
            self._scorer.learn(step, features.values, alarmed=alarm is not None)

    def watch_loss(self, step: int, stats: StepStats) -> None:
        loss = stats.job.loss if stats.job else stats.loss
        self._rise = None if loss is None or self._ignores_loss else self._watch.observe(step, loss)

    @property
    def has_rise(self) -> bool:
        return self._rise is not None

    def note_update(self, step: int, before: StateChecksums, after: StateChecksums, stats: StepStats) -> None:
        """Leaves the update to be judged at the next host sync, whenever that is."""
        rates = [group.get("lr") for group in self._loop.state.parameter_groups()]

        def find() -> Alarm | None:
            rate = max((float(rate) for rate in rates if rate is not None), default=1.0)
            # DeepSpeed keeps its moments for flat buffers, which no gradient is named after.
            is_unnamed = self._loop.parallelism.deepspeed or not stats.applied.names
            unknown = stats.job.gradient_bound if stats.job and is_unnamed else 0.0
            return find_jump(step, before.sizes.result(), after.sizes.result(), stats.applied, rate, unknown)

        self._find_jump = find

    def late_alarm(self) -> Alarm | None:
        """A wrong update, ahead of the jump or rise that may come of it, until it is dismissed."""
        if self._find_jump:
            self._jump, self._find_jump = self._find_jump(), None
        return self._updates.alarm() or self._jump or self._rise

    def wrongly_updated(self) -> list[str]:
        return failure.result.wrong if (failure := self._updates.failure) else []

    def dismiss(self, late: Alarm) -> None:
        if late.kind == "update":
            if late.rank in (None, self._loop.collectives.rank):  # another rank's waits for the next meeting
                self._updates.dismiss()
            return
        self._jump = None
        if late.kind == "sustained_rise":
            self._rise = None

    def forget_since(self, step: int) -> None:
        """Drops what was learnt from steps that turned out to be faulty."""
        self._sink.undo_since(step)
        self._history.forget_since(step)
        self._scorer.threshold.forget_since(step)
        self._watch.forget_since(step)
        self._reduced.history.forget_since(step)
        self._updates.forget()
        self._find_jump = self._jump = self._rise = None


def non_finite_alarm(step: int, stats: StepStats) -> Alarm:
    if stats.hidden:
        reason = f"{stats.hidden} was not finite, which the recipe dropped or replaced"
    elif not all(map(math.isfinite, stats.losses)):
        reason = f"the loss was {stats.loss}"
    elif own := stats.sizes["grad_max"].non_finite():
        reason = f"the gradient of {listed(own, 1)} was not finite"
    else:
        reason = f"the reduced gradient of {listed(stats.applied.non_finite(), 1) or 'another rank'} was not finite"
    return Alarm(step=step, score=math.inf, reason=reason, kind="non_finite", severe=True)
