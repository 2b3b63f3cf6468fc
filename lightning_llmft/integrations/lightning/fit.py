"""Giving a Lightning fit its session."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning.pytorch import Trainer

from lightning_llmft.engine.policy import AlarmPolicy
from lightning_llmft.integrations.lightning.host import on_teardown
from lightning_llmft.integrations.lightning.loop import LightningLoop
from lightning_llmft.integrations.lightning.manual import ManualLoop
from lightning_llmft.integrations.parts import Parts
from lightning_llmft.integrations.session import Session
from lightning_llmft.recovery.snapshots import KEPT


def protect_fit(trainer: Trainer, make_policy: Callable[[Session], AlarmPolicy] | None = None) -> None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    parts = Parts.among(callbacks, callbacks)
    assert parts is not None
    # A snapshot that the ranks do not confirm comes a step or two later.
    depth = KEPT * (parts.recovery.snapshot_every + 2) if parts.recovery else 0
    depth = depth or int(bool(parts.detector and parts.detector.stop_on_alarm))
    on_teardown(trainer, (exits := ExitStack()).close)
    kind = ManualLoop if parts.recovery and not trainer.lightning_module.automatic_optimization else LightningLoop
    Session(kind(trainer, parts.observers, depth), parts, exits, make_policy)
