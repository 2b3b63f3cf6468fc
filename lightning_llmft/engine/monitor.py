"""Measuring and scoring a step, for live steps and re-executed ones alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lightning_llmft.detection.features import FeatureHistory, Features
from lightning_llmft.detection.jumps import find_jump
from lightning_llmft.detection.probes import Probes, ProductChecks
from lightning_llmft.detection.reasons import explained
from lightning_llmft.detection.reduced import ReducedWatch
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.detection.scoring import Scorer
from lightning_llmft.engine.blame import Blame
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.seal import Seal, StateGuard
from lightning_llmft.measure.stats import StepStats
from lightning_llmft.pytorch.products import described
from lightning_llmft.records import Alarm
from lightning_llmft.recovery.checkpoints import disown_checkpoint
from lightning_llmft.text import listed

# More than are saved within the reach of a rollback.
_CHECKPOINTS_KEPT = 256


@dataclass(frozen=True)
class Attempt:
    """One pass over a window: its statistics, and the state tensors that changed behind the optimizer."""

    reading: StepStats
    changed: list[str]


def checksum_alarm(step: int, names: list[str]) -> Alarm:
    reason = f"{listed(names)} changed outside an update"
    return Alarm(step=step, score=math.inf, reason=reason, kind="checksum", severe=True)


def divergence_alarm(step: int, names: list[str]) -> Alarm:
    reason = f"the replicas disagree on {listed(names)}"
    return Alarm(step=step, score=math.inf, reason=reason, kind="checksum", severe=True)


class Monitor:
    def __init__(
        self,
        loop: Loop,
        sink: Sink,
        guard: StateGuard,
        history: FeatureHistory,
        watch: RiseWatch,
        scorer: Scorer,
        products: ProductChecks | None = None,
    ) -> None:
        self.loop = loop
        self.sink = sink
        self.guard = guard
        self.probes = Probes(loop.state.model, loop.parallelism, products)
        self.blame = Blame(loop)
        self.reduced = ReducedWatch()
        scorer.share_among(loop.collectives.size)
        self._history = history
        self._watch = watch
        self._scorer = scorer
        self._find_jump: Callable[[], Alarm | None] | None = None
        self._jump: Alarm | None = None
        self._rise: Alarm | None = None
        self._reported_step = -1
        self._checkpoints: dict[Path, int] = {}

    def observe(self) -> Attempt:
        changed = self.guard.start_check()
        reading = self.probes.read(self.loop.state.trained(), self.loop.loss_scale())
        return Attempt(reading, changed())

    def assess(self, step: int, reading: StepStats) -> tuple[Features, Alarm | None]:
        features = self._history.extract(reading.sizes | self.guard.seal.sizes(), reading.slopes)
        alarm: Alarm | None
        if reading.mismatches and reading.is_finite:
            layer, product, _, excess = max(reading.mismatches, key=lambda mismatch: mismatch.excess)
            alarm = Alarm(step=step, score=excess, reason=described(layer, product, excess), kind="matmul", severe=True)
        elif reading.is_finite or reading.is_overflow:
            suspicion = self._scorer.suspect(features.values)
            alarm = explained(step, features, suspicion, self._scorer.model) if suspicion else None
        else:
            alarm = non_finite_alarm(step, reading)
        if step != self._reported_step:
            self._reported_step = step
            self.sink.features(step, features, alarm)
        return features, alarm

    def accept(self, step: int, features: Features, reading: StepStats) -> None:
        if reading.is_finite:
            self._history.accept(step, features)
            self.reduced.accept(step, reading.sizes)

    def calibrate(self, step: int, features: Features, reading: StepStats, alarm: Alarm | None) -> None:
        """For a step in which no fault was confirmed. ``alarm`` is the job's, so all ranks keep one threshold."""
        if reading.is_finite and not (alarm and alarm.severe):
            self._scorer.learn(step, features.values, alarmed=alarm is not None)

    def watch_loss(self, step: int, reading: StepStats) -> None:
        loss = reading.job.loss if reading.job else reading.loss
        self._rise = None if loss is None else self._watch.observe(step, loss)

    @property
    def has_rise(self) -> bool:
        return self._rise is not None

    def note_update(self, step: int, before: Seal, after: Seal, reading: StepStats) -> None:
        """Leaves the update to be judged at the next host sync, whenever that is."""
        rates = [group.get("lr") for group in self.loop.state.parameter_groups()]

        def find() -> Alarm | None:
            rate = max((float(rate) for rate in rates if rate is not None), default=1.0)
            # DeepSpeed keeps its moments for flat buffers, whose gradients nothing here sees.
            unknown = reading.job.gradient_bound if reading.job and not reading.applied.names else 0.0
            return find_jump(step, before.sizes(), after.sizes(), reading.applied.by_name(), rate, unknown)

        self._find_jump = find

    def late_alarm(self) -> Alarm | None:
        """A jump or a rise, until it is dismissed."""
        if self._find_jump:
            self._jump, self._find_jump = self._find_jump(), None
        return self._jump or self._rise

    def dismiss(self, late: Alarm) -> None:
        self._jump = None
        if late.kind == "sustained_rise":
            self._rise = None

    def note_checkpoint(self, path: Path) -> None:
        self._checkpoints.pop(path, None)
        self._checkpoints = dict([*self._checkpoints.items(), (path, self.loop.step)][-_CHECKPOINTS_KEPT:])

    def forget_since(self, step: int) -> None:
        """Drops what was learnt or saved from steps that turned out to be faulty."""
        for path in [path for path, saved_at in self._checkpoints.items() if saved_at > step]:
            del self._checkpoints[path]
            message = f"{path} was saved after step {step}, which has proved wrong. No restart will use it."
            if self.loop.collectives.rank == 0:
                disown_checkpoint(path, message)
            self.sink.event("checkpoint_wrong", message, checkpoint=str(path))
        self._history.forget_since(step)
        self._scorer.threshold.forget_since(step)
        self._watch.forget_since(step)
        self.reduced.history.forget_since(step)
        self._find_jump = self._jump = self._rise = None


def non_finite_alarm(step: int, reading: StepStats) -> Alarm:
    if not all(map(math.isfinite, reading.losses)):
        reason = f"the loss was {reading.loss}"
    elif own := reading.sizes["grad_max"].non_finite():
        reason = f"the gradient of {listed(own, 1)} was not finite"
    else:
        reason = f"the reduced gradient of {listed(reading.applied.non_finite(), 1) or 'another rank'} was not finite"
    return Alarm(step=step, score=math.inf, reason=reason, kind="non_finite", severe=True)
