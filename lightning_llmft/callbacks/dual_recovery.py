"""The callback that proves or clears alarms by re-execution, and repairs what was broken."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.base import LLMFTCallback
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.integrations.parts import DualRecoveryPart
from lightning_llmft.records import Action, Incident, Verdict


class DualRecovery(LLMFTCallback, DualRecoveryPart):
    """Replays a suspect step, and rolls back corrupt state. The run ends as if nothing had happened.

    To the detector's metrics it adds ``llmft/incidents``, one count for each verdict (``llmft/transient``,
    ``llmft/corrupt_state``, ``llmft/reproducible``, ``llmft/persistent``), ``llmft/skips``, ``llmft/replays``,
    ``llmft/rerun_steps`` and ``llmft/snapshots``.

    Args:
        audit_every: Also replay every Nth step without an alarm. At 1 every step runs twice.
        probation: After a fault, everything is checked until this many steps have passed without another, and the
            steps since the older snapshot are run again. 0: neither.
        snapshot_every: Steps between snapshots, and so the longest usual rollback.
        snapshot_dir: Keep snapshots in this folder in place of host memory.
        max_host_gb: Host memory that snapshots may take, in gigabytes. By default most of what is free.
        max_skips: Non-finite steps that may be skipped within any 100 steps before the run stops.
        track: State that steps change and the self-test cannot rewind by itself: generators, objects, or
            names of the module's attributes.
        observers: Callbacks that only look, as instances, classes or class names. They do not see
            re-executed steps.
        on_incident: Called with each ``Incident``, on rank 0.
        on_unrecoverable: ``"raise"`` stops with ``UnrecoverableFault``; ``"warn"`` goes on with detection alone.
        max_strikes: Faults that one device may have, over all restarts, before the next counts as ``persistent``.
        strike_log: The file that counts them. By default ``llmft-strikes.jsonl`` in ``trainer.default_root_dir``.

    Attributes:
        incidents: The incidents so far, up to the latest 10,000.
        replaying: True while a step is being run again, for code with side effects of its own.
    """

    _NEEDS = FaultDetector
    _SAME_ON_ALL_RANKS = ("audit_every", "probation", "snapshot_every", "max_skips", "on_unrecoverable", "max_strikes")

    def __init__(
        self,
        *,
        audit_every: int | None = None,
        probation: int = 200,
        snapshot_every: int = 50,
        snapshot_dir: str | Path | None = None,
        max_host_gb: float | None = None,
        max_skips: int = 10,
        track: Sequence[Any] = (),
        observers: Sequence[Any] = (),
        on_incident: Callable[[Incident], object] | None = None,
        on_unrecoverable: str = "raise",
        max_strikes: int | None = None,
        strike_log: str | Path | None = None,
    ) -> None:
        with Problems("DualRecovery") as problems:
            problems.integer("audit_every", audit_every, 1, optional=True)
            problems.integer("probation", probation, 0)
            problems.integer("snapshot_every", snapshot_every, 1)
            problems.path("snapshot_dir", snapshot_dir)
            problems.positive("max_host_gb", max_host_gb, optional=True)
            problems.integer("max_skips", max_skips, 0, maximum=99)
            problems.list_of("track", track, object, "objects or attribute names")
            problems.require(
                isinstance(observers, list | tuple)
                and all(isinstance(one, str | type) or hasattr(one, "on_train_end") for one in observers),
                f"`observers` must be a list of callbacks, classes or class names, got {observers!r}",
            )
            problems.integer("max_strikes", max_strikes, 0, optional=True)
            problems.path("strike_log", strike_log)
            problems.require(
                on_incident is None or callable(on_incident),
                f"`on_incident` must be a function, got {on_incident!r}",
            )
            problems.one_of("on_unrecoverable", on_unrecoverable, ("raise", "warn"))
        self.audit_every = audit_every
        self.probation = probation
        self.snapshot_every = snapshot_every
        self.snapshot_dir = None if snapshot_dir is None else Path(snapshot_dir)
        self.max_host_gb = max_host_gb
        self.max_skips = max_skips
        self.track = list(track)
        self.observers = list(observers)
        self.on_incident = on_incident
        self.on_unrecoverable = on_unrecoverable
        self.max_strikes = max_strikes
        self.strike_log = None if strike_log is None else Path(strike_log)
        self._loop: Any = None
        self._reset()

    @property
    def replaying(self) -> bool:
        return self._loop is not None and self._loop.is_reexecuting

    def _reset(self) -> None:
        self.incidents: list[Incident] = []

    def state_dict(self) -> dict[str, Any]:
        # Plain strings, so that the checkpoint loads with weights_only.
        incidents = [
            asdict(item) | {"verdict": item.verdict.value, "action": item.action.value} for item in self.incidents
        ]
        return self._versioned(incidents=incidents)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self.incidents = [
            Incident(**item | {"verdict": Verdict(item["verdict"]), "action": Action(item["action"])})
            for item in state_dict["incidents"]
        ]
