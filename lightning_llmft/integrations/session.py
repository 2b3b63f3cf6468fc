"""The one place that assembles the engine and recovery around a framework's loop."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from lightning_llmft import run_notes
from lightning_llmft.abft.training import TrainingChecks
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.engine.attribution import FaultAttribution
from lightning_llmft.engine.between_steps import BetweenSteps
from lightning_llmft.engine.consensus import Consensus
from lightning_llmft.engine.events import Start
from lightning_llmft.engine.evidence import EvidenceKeeper
from lightning_llmft.engine.health import Health
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.policy import AlarmPolicy, ReportOnly
from lightning_llmft.engine.replicas import Replicas
from lightning_llmft.engine.sampling import Sampling
from lightning_llmft.engine.step import Engine
from lightning_llmft.engine.updates import UpdateCheck
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.integrations.coverage import CoverageSurvey, trained_weights
from lightning_llmft.integrations.host import Host
from lightning_llmft.integrations.parts import DualRecoveryPart, Parts
from lightning_llmft.integrations.reporter import FeatureReporter, Reporter
from lightning_llmft.integrations.support import refusal
from lightning_llmft.measure.probes import Probes
from lightning_llmft.pytorch import checkpointing
from lightning_llmft.pytorch.devices import platform_of
from lightning_llmft.recovery.checkpoints import SavedCheckpoints
from lightning_llmft.recovery.conclusions import RecoveryOptions
from lightning_llmft.recovery.cross_rank import CrossRankCheck
from lightning_llmft.recovery.executor import Executor
from lightning_llmft.recovery.incidents import Incidents
from lightning_llmft.recovery.policy import RecoveryPolicy
from lightning_llmft.recovery.ports import RepeatableLoop
from lightning_llmft.recovery.python_state.attributes import AttributeWatch
from lightning_llmft.recovery.python_state.state import PythonState, Sources
from lightning_llmft.recovery.replay import Replay
from lightning_llmft.recovery.rollback import Rollback
from lightning_llmft.recovery.schedule import SnapshotSchedule
from lightning_llmft.recovery.shares import Shares
from lightning_llmft.recovery.snapshots import Snapshots
from lightning_llmft.recovery.step_log import StepLog
from lightning_llmft.recovery.stores import open_store
from lightning_llmft.recovery.strikes import STRIKE_LOG_NAME, Strikes
from lightning_llmft.recovery.tolerance import ReplayTolerance
from lightning_llmft.recovery.wrong_updates import UpdateReview
from lightning_llmft.text import byte_size, counted


class Adapter(RepeatableLoop, Host, Protocol):
    """A framework's loop, with all that a session needs of it."""

    sources: Sources
    checkpoints: SavedCheckpoints

    def recovery_problems(self) -> list[str]: ...

    def has_hooks_between_steps(self) -> bool:
        """Whether the user has put code there, as opposed to a scheduler, stream or Trainer that merely might act."""

    def attach(self, engine: Engine, exits: ExitStack) -> None: ...


class Session:
    """Protects ``loop`` until ``exits`` is closed. ``make_policy`` lets a campaign answer the alarms itself."""

    def __init__(
        self,
        loop: Adapter,
        parts: Parts,
        exits: ExitStack,
        make_policy: Callable[["Session"], AlarmPolicy] | None = None,
    ) -> None:
        extractor, detector, recovery, checker, is_drill = parts
        if (problems := loop.recovery_problems()) and recovery:
            raise refusal(problems)
        loop.parallelism.reshard()
        state, rank = loop.state, loop.collectives.rank
        sink = Reporter(loop, extractor, detector, recovery) if detector else FeatureReporter(loop, extractor)
        # An average or an edit between steps would keep a flip that is waiting for its turn.
        own, rotates = detector.self_updating if detector else (), not loop.has_hooks_between_steps()
        verifier = StateVerifier(state, own, with_checksums=bool(detector), rotates=rotates)
        products = TrainingChecks(checker._install(state.model, rank, exits)) if checker else None
        probes, health, files = Probes(state, loop.parallelism, products), Health(), None
        if detector and detector.evidence != "none":
            files = EvidenceKeeper(loop, sink, _home_of(detector.event_log, loop), detector.evidence, is_drill)
            probes.operators.witness = files.witness
        attribution = FaultAttribution(loop, files)
        if detector:
            probes.compare_recomputed(verifier.self_updating)
        watch, scorer = (detector._watch, detector._scorer) if detector else (RiseWatch(), extractor._scorer)
        self._sampling = Sampling(loop, sink, probes.operators, budget := detector.budget if detector else 0.0)
        probes.operators.is_allowed = bool(budget or (recovery and recovery.probation))
        updates = self._updates = UpdateCheck(loop, sink, verifier, is_on=bool(detector))
        monitor = Monitor(loop, sink, probes, verifier, extractor._history, watch, scorer, self._sampling, updates)
        consensus = Consensus(loop, sink, verifier, monitor, attribution, Replicas(loop, sink, verifier))
        self._loop, self._probes, self._exits = loop, probes, exits
        # What every ``AlarmPolicy`` is made of.
        self.basis = loop, sink, verifier, health, monitor, consensus, attribution
        self._recovery_notice = f"Recovery is off: {_obstacle(problems)}.", 0
        if recovery:
            policy: AlarmPolicy = self._recovery(recovery, is_drill)
        else:
            policy = (
                make_policy(self) if make_policy else ReportOnly(*self.basis, bool(detector and detector.stop_on_alarm))
            )
        between_steps = BetweenSteps(loop, sink, verifier, consensus)
        engine = Engine(loop, sink, probes, verifier, health, monitor, consensus, between_steps, policy, updates)
        exits.callback(engine.close)
        sink.event(self._start_event(policy, verifier.coverage, is_drill, detector._counts["steps"] if detector else 0))
        exits.callback(sink.finish)
        loop.attach(engine, exits)
        if detector:
            self._sampling.survey = CoverageSurvey(loop, sink, probes, verifier, updates, self._sampling).tell
            detector._sampling = self._sampling
            exits.callback(setattr, detector, "_sampling", None)
            exits.enter_context(run_notes.protecting(rank))

    def executor(self, track: Sequence[object]) -> tuple[Executor, StepLog, PythonState, AttributeWatch]:
        """With the log that it runs steps from, and what that needs."""
        loop, sink, verifier, health, monitor, _, attribution = self.basis
        python_state = PythonState(loop.state, loop.sources, track, loop.collectives.device)
        attributes = AttributeWatch(loop, sink, python_state)
        log = StepLog(loop, verifier, python_state, attributes)
        self._exits.callback(log.close)  # a run that is refused at its start has no policy to close it
        record = log, python_state, attributes
        parts = loop, sink, self._probes, verifier, health, monitor, attribution
        return Executor(*parts, *record, self._updates), *record

    def _recovery(self, asked: DualRecoveryPart, is_drill: bool) -> RecoveryPolicy:
        loop, sink, verifier, health, monitor, consensus, attribution = self.basis
        collectives, tolerance = loop.collectives, ReplayTolerance(loop, sink, self._probes.operators)
        executor, log, python_state, attributes = self.executor(asked.track)
        limit = None if asked.max_host_gb is None else int(asked.max_host_gb * 1e9)
        store = collectives.together(functools.partial(open_store, asked.snapshot_dir, limit, collectives.neighbours()))
        self._exits.callback(store.close)
        shares = None
        if loop.parallelism.has_whole_replicas:
            shares = Shares(
                collectives, health, lambda name: len(consensus.replicas.group_of(name)) == collectives.size
            )
        snapshots = Snapshots(loop.state, store, collectives, shares)
        strikes = Strikes(asked.strike_log or loop.root / STRIKE_LOG_NAME, asked.max_strikes, collectives, is_drill)
        size = snapshots.reserve()
        audits = f", with an audit every {counted(asked.audit_every, 'step')}" if asked.audit_every else ""
        where = "" if collectives.is_alone else " on each rank" + ", which keeps its share of them" * bool(shares)
        self._recovery_notice = (
            f"Replay and rollback are on{audits}. Snapshots, one every {counted(asked.snapshot_every, 'step')}, "
            f"need {byte_size(size)} of {store.place}{where}.",
            size,
        )
        asked._loop = loop
        self._exits.callback(setattr, asked, "_loop", None)
        repeating = health, monitor, attribution, log, snapshots, executor, tolerance
        updates = UpdateReview(loop, sink, self._updates, tolerance)
        return RecoveryPolicy(
            *self.basis,
            RecoveryOptions(
                asked.audit_every, asked.probation, asked.max_skips, warn_only=asked.on_unrecoverable == "warn"
            ),
            python_state,
            attributes,
            log,
            snapshots,
            executor,
            Rollback(loop, sink, verifier, *repeating, loop.checkpoints, updates),
            Incidents(collectives, verifier, attribution, strikes),
            lambda: ReportOnly(*self.basis),
            SnapshotSchedule(loop, sink, verifier, log, snapshots, attributes, asked.snapshot_every),
            tolerance,
            self._probes,
            Replay(loop, sink, *repeating, self._probes.operators),
            CrossRankCheck(loop, sink, log, python_state, executor, tolerance),
        )

    def _start_event(self, policy: AlarmPolicy, coverage: str, is_drill: bool, watched: int) -> Start:
        loop, outputs, (notice, size) = self._loop, self._probes.outputs, self._recovery_notice
        gradients, ranks = trained_weights(loop), loop.collectives.size
        message = (
            f"probing the loss, {counted(gradients, 'gradient')} and {counted(len(outputs.names), 'layer output')}; "
            f"{coverage}."
        )
        if ranks > 1:
            message = f"on each of {ranks:,} ranks ({loop.parallelism.name}), {message}"
        if self._probes.recomputation and checkpointing.is_switched_on(loop.state.model):
            message += " Recomputed activations are compared with the first forward pass."
        if outputs.unprobed:
            message += f" {counted(outputs.unprobed, 'compiled or fused layer')} left unprobed, to keep their bits."
        message += f" {self._updates.coverage} {self._sampling.described()}"
        if bound := self._sampling.bound:
            message += " That leaves out compiled functions, and kernels that bypass PyTorch's dispatcher."
        places = [place._asdict() for place in loop.collectives.places()]
        where = is_drill, places, platform_of(loop.collectives.device), watched
        return Start(
            gradients, len(outputs.names), policy.recovers, size, ranks, bound, *where, message=f"{message} {notice}"
        )


def _home_of(event_log: Path | None, loop: Adapter) -> Path:
    """The event log may be a device, such as /dev/null."""
    return event_log.parent if event_log and (event_log.is_file() or not event_log.exists()) else loop.folder


def _obstacle(problems: list[str]) -> str:
    return f"it cannot work under {problems[0]}" if problems else "add DualRecovery() to repair faults"
