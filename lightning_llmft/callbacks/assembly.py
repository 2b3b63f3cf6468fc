"""Builds one engine for a run from whichever callbacks it has."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_llmft.abft.training import TrainingChecks
from lightning_llmft.callbacks.base import find_callback
from lightning_llmft.callbacks.dual_recovery import DualRecovery
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.feature_extractor import FeatureExtractor
from lightning_llmft.callbacks.matmul_checker import MatmulChecker
from lightning_llmft.callbacks.reporter import FeatureReporter, Reporter
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.engine.engine import Engine
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.recoverer import Recoverer, RecoveryOptions
from lightning_llmft.engine.seal import StateGuard
from lightning_llmft.engine.watcher import Watcher
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.integrations.lightning.host import on_teardown
from lightning_llmft.integrations.lightning.loop import LightningLoop
from lightning_llmft.integrations.stepped import SteppedLoop
from lightning_llmft.integrations.support import names_callback, refusal
from lightning_llmft.recovery.snapshots import KEPT
from lightning_llmft.recovery.strikes import STRIKE_LOG_NAME
from lightning_llmft.text import byte_size, counted


def protect_fit(trainer: Trainer, extractor: FeatureExtractor, watcher: Callable[..., Watcher] = Watcher) -> None:
    """``watcher`` makes what answers alarms when there is no recovery."""
    find_callback(trainer, FeatureExtractor)  # refuses a second one
    detector, recovery = find_callback(trainer, FaultDetector), find_callback(trainer, DualRecovery)
    check_together(detector, recovery, trainer.callbacks)  # type: ignore[attr-defined]
    # A snapshot that the ranks do not confirm comes a step or two later.
    depth = KEPT * (recovery.snapshot_every + 2) if recovery else int(bool(detector and detector.stop_on_alarm))
    exits = ExitStack()
    on_teardown(trainer, exits.close)
    loop = LightningLoop(trainer, recovery.observers if recovery else (), depth)
    protect(loop, extractor, detector, recovery, find_callback(trainer, MatmulChecker), exits, watcher)


def protect(
    loop: LightningLoop | SteppedLoop,
    extractor: FeatureExtractor,
    detector: FaultDetector | None,
    recovery: DualRecovery | None,
    checker: MatmulChecker | None,
    exits: ExitStack,
    watcher: Callable[..., Watcher] = Watcher,
) -> None:
    """Protects ``loop`` until ``exits`` is closed."""
    if (problems := loop.recovery_problems()) and recovery:
        raise refusal(problems)
    loop.parallelism.reshard()
    reporter = Reporter(loop, extractor, detector, recovery) if detector else FeatureReporter(loop, extractor)
    guard = StateGuard(loop.state, detector.self_updating if detector else (), with_checksums=bool(detector))
    watch = detector._watch if detector else RiseWatch()
    scorer = (detector or extractor)._scorer
    products = TrainingChecks(checker._install(loop.state.model, loop.collectives.rank, exits)) if checker else None
    monitor = Monitor(loop, reporter, guard, extractor._history, watch, scorer, products)
    if recovery:
        responder: Watcher = Recoverer(monitor, _options(recovery, loop.root))
        recovery._loop = loop
        exits.callback(setattr, recovery, "_loop", None)
    else:
        responder = watcher(monitor, stop_on_alarm=bool(detector and detector.stop_on_alarm))
    engine = Engine(monitor, responder)
    exits.callback(engine.close)
    _announce(monitor, responder, recovery, problems)
    exits.callback(reporter.finish)
    loop.attach(engine, exits)


def check_together(detector: FaultDetector | None, recovery: DualRecovery | None, others: Iterable[object]) -> None:
    """``others`` are the framework's callbacks."""
    if recovery and detector and detector.stop_on_alarm:
        raise ConfigurationError(
            "FaultDetector(stop_on_alarm=True) would stop the run before DualRecovery could repair it. Drop one."
        )
    callbacks = list(others)
    for observer in recovery.observers if recovery else ():
        if isinstance(observer, str) and not any(names_callback(observer, callback) for callback in callbacks):
            known = ", ".join(type(callback).__name__ for callback in callbacks) or "there are none"
            raise ConfigurationError(f"DualRecovery: the observer {observer!r} is none of the callbacks: {known}.")


def _options(recovery: DualRecovery, root: Path) -> RecoveryOptions:
    return RecoveryOptions(
        audit_every=recovery.audit_every,
        snapshot_every=recovery.snapshot_every,
        snapshot_dir=recovery.snapshot_dir,
        max_host_bytes=None if recovery.max_host_gb is None else int(recovery.max_host_gb * 1e9),
        max_skips=recovery.max_skips,
        track=recovery.track,
        warn_only=recovery.on_unrecoverable == "warn",
        strike_log=recovery.strike_log or root / STRIKE_LOG_NAME,
        max_strikes=recovery.max_strikes,
    )


def _announce(monitor: Monitor, responder: Watcher, recovery: DualRecovery | None, problems: list[str]) -> None:
    obstacle = problems and f"it cannot work under {problems[0]}"
    state, probes = monitor.loop.state, monitor.probes
    collectives, parallelism = monitor.loop.collectives, monitor.loop.parallelism
    weights = state.model.parameters() if parallelism.deepspeed else state.trained().values()
    gradients = sum(weight.requires_grad for weight in weights)
    message = (
        f"probing the loss, {counted(gradients, 'gradient')} and {counted(len(probes.layers), 'layer output')}; "
        "checksums cover the weights, buffers and optimizer state."
    )
    if not collectives.is_alone:
        message = f"on each of {collectives.size:,} ranks ({parallelism.name}), {message}"
    if probes.unprobed:
        message += f" {counted(probes.unprobed, 'compiled or fused layer')} left unprobed, to keep their bits."
    size = 0
    if recovery and isinstance(responder, Recoverer):
        size = responder.snapshots.reserve()
        audits = f", with an audit every {counted(recovery.audit_every, 'step')}" if recovery.audit_every else ""
        message += (
            f" Replay and rollback are on{audits}. Snapshots, one every "
            f"{counted(recovery.snapshot_every, 'step')}, need {byte_size(size)} of {responder.store.place}"
            f"{'' if collectives.is_alone else ' on each rank'}."
        )
    else:
        message += f" Recovery is off: {obstacle or 'add DualRecovery() to repair faults'}."
    monitor.sink.event(
        "start",
        message,
        gradients=gradients,
        layers=len(probes.layers),
        recovery=bool(recovery),
        snapshot_bytes=size,
        ranks=collectives.size,
    )
