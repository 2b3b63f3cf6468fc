"""Builds one engine for a fit from whichever callbacks the Trainer has."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack

from lightning.pytorch import Trainer

from lightning_llmft.callbacks.base import find_callback
from lightning_llmft.callbacks.dual_recovery import DualRecovery
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.feature_extractor import FeatureExtractor
from lightning_llmft.callbacks.output import run_folder
from lightning_llmft.callbacks.reporter import FeatureReporter, Reporter
from lightning_llmft.core.errors import ConfigurationError, LLMFTWarning
from lightning_llmft.core.text import byte_size, counted
from lightning_llmft.detection.model import shipped_model
from lightning_llmft.detection.rise import RiseWatch
from lightning_llmft.detection.scoring import DEFAULT_RATE, Scorer
from lightning_llmft.engine.engine import Engine
from lightning_llmft.engine.monitor import Monitor
from lightning_llmft.engine.recoverer import Recoverer, RecoveryOptions
from lightning_llmft.engine.seal import StateGuard
from lightning_llmft.engine.watcher import Watcher
from lightning_llmft.loops.lightning import LightningLoop, on_teardown
from lightning_llmft.loops.lightning_hooks import names_callback
from lightning_llmft.loops.lightning_support import require_recoverable


def protect_fit(trainer: Trainer, extractor: FeatureExtractor, watcher: Callable[..., Watcher] = Watcher) -> None:
    """``watcher`` makes what answers alarms when there is no recovery."""
    find_callback(trainer, FeatureExtractor)  # refuses a second one
    detector, recovery = find_callback(trainer, FaultDetector), find_callback(trainer, DualRecovery)
    if recovery:
        _check_recovery(trainer, recovery, detector)
    loop = LightningLoop(trainer, recovery.observers if recovery else (), run_folder(trainer))
    reporter = Reporter(trainer, extractor, detector, recovery) if detector else FeatureReporter(extractor)
    guard = StateGuard(loop.state, detector.self_updating if detector else (), with_checksums=bool(detector))
    watch = detector._watch if detector else RiseWatch()
    scorer = detector._scorer if detector else Scorer(shipped_model(), DEFAULT_RATE)
    monitor = Monitor(loop, reporter, guard, extractor._history, watch, scorer)

    exits = ExitStack()
    on_teardown(trainer, exits.close)
    if recovery:
        responder: Watcher = Recoverer(monitor, _options(recovery))
        recovery._loop = loop
        exits.callback(setattr, recovery, "_loop", None)
    else:
        responder = watcher(monitor, stop_on_alarm=bool(detector and detector.stop_on_alarm))
    engine = Engine(monitor, responder)
    exits.callback(engine.close)
    _announce(monitor, responder, recovery)
    exits.callback(reporter.finish)
    loop.attach(engine, exits, _warn_of_refused_checkpoint)


def _check_recovery(trainer: Trainer, recovery: DualRecovery, detector: FaultDetector | None) -> None:
    require_recoverable(trainer)
    if detector and detector.stop_on_alarm:
        raise ConfigurationError(
            "FaultDetector(stop_on_alarm=True) would stop the run before DualRecovery could repair it. Drop one."
        )
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for observer in recovery.observers:
        if isinstance(observer, str) and not any(names_callback(observer, callback) for callback in callbacks):
            known = ", ".join(type(callback).__name__ for callback in callbacks)
            raise ConfigurationError(f"DualRecovery: the observer {observer!r} is none of the callbacks: {known}.")


def _options(recovery: DualRecovery) -> RecoveryOptions:
    return RecoveryOptions(
        audit_every=recovery.audit_every,
        snapshot_every=recovery.snapshot_every,
        snapshot_dir=recovery.snapshot_dir,
        max_host_bytes=None if recovery.max_host_gb is None else int(recovery.max_host_gb * 1e9),
        max_skips=recovery.max_skips,
        track=recovery.track,
        warn_only=recovery.on_unrecoverable == "warn",
    )


def _announce(monitor: Monitor, responder: Watcher, recovery: DualRecovery | None) -> None:
    state, probes = monitor.loop.state, monitor.probes
    gradients = sum(weight.requires_grad for weight in state.trained().values())
    message = (
        f"probing the loss, {counted(gradients, 'gradient')} and {counted(len(probes.layers), 'layer output')}; "
        "checksums cover the weights, buffers and optimizer state."
    )
    if probes.unprobed:
        message += f" {counted(probes.unprobed, 'compiled or fused layer')} left unprobed, to keep their bits."
    size = 0
    if recovery and isinstance(responder, Recoverer):
        size = responder.snapshots.reserve()
        audits = f", with an audit every {counted(recovery.audit_every, 'step')}" if recovery.audit_every else ""
        message += (
            f" Replay and rollback are on{audits}. Snapshots, one every "
            f"{counted(recovery.snapshot_every, 'step')}, need {byte_size(size)} of {responder.store.place}."
        )
    else:
        message += " Recovery is off: add DualRecovery() to repair faults."
    monitor.sink.event(
        "start",
        message,
        gradients=gradients,
        layers=len(probes.layers),
        recovery=bool(recovery),
        snapshot_bytes=size,
    )


def _warn_of_refused_checkpoint(path: object) -> None:
    warnings.warn(f"{path} was not written, because the state is not known to be good.", LLMFTWarning, stacklevel=2)
