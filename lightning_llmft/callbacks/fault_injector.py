"""The callback that plays faulty hardware."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_llmft.callbacks.base import LLMFTCallback, find_callback
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.callbacks.output import EventLog
from lightning_llmft.core.arguments import Problems
from lightning_llmft.core.errors import LLMFTWarning
from lightning_llmft.core.text import counted, listed
from lightning_llmft.faults.fault import Fault, Flip
from lightning_llmft.faults.injection import Injection
from lightning_llmft.loops.lightning import on_teardown
from lightning_llmft.loops.lightning_faults import follow_passes


class FaultInjector(LLMFTCallback):
    """Flips real bits during training. It never touches the run's random generators.

    Args:
        faults: What to inject.
        seed: For everything that the faults leave open.

    Attributes:
        flips: Every element that changed, with the old and the new value. They also go to the event log.
    """

    def __init__(self, faults: Sequence[Fault], *, seed: int = 0) -> None:
        faults = [faults] if isinstance(faults, Fault) else faults
        with Problems("FaultInjector") as problems:
            problems.list_of("faults", faults, Fault, "Fault objects")
            problems.integer("seed", seed, 0)
        self.faults = list(faults)
        self.seed = seed
        self._injection: Injection | None = None
        self._reset()

    def _reset(self) -> None:
        self.flips: list[Flip] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not on_train_start: the sanity check comes first, and would compile the model without the hooks.
        log = _event_log(trainer)

        exits = ExitStack()
        on_teardown(trainer, exits.close)
        exits.enter_context(self._installed(trainer, lambda flips: log.write_all("flip", map(vars, flips))))

    @contextmanager
    def _installed(self, trainer: Trainer, report: Callable[[list[Flip]], None]) -> Iterator[None]:
        def record(flips: list[Flip]) -> None:
            self.flips += flips
            report(flips)

        module = trainer.lightning_module
        self._injection = Injection(self.faults, self.seed, module, trainer.optimizers, self.flips, record)
        with ExitStack() as exits:
            exits.callback(setattr, self, "_injection", None)
            exits.callback(self._injection.remove)
            exits.callback(follow_passes(trainer, self._injection))
            self._injection.install()
            yield

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._injection:
            self._injection.tick(trainer.global_step)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._injection:
            self._injection.disarm()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        struck = {flip.fault for flip in self.flips}
        missed = [str(fault) for index, fault in enumerate(self.faults) if index not in struck]
        if missed:
            _event_log(trainer).write("never_struck", faults=missed)
            warnings.warn(
                f"{counted(len(missed), 'fault')} never struck: {listed(missed, 10)}. The run had "
                f"{counted(trainer.global_step, 'step')}. A fault also misses if its module does not run or its "
                "tensor does not exist at that moment: frozen weights have no gradient, and an optimizer has no "
                "state before its first update. A stuck bit that has its value already changes nothing.",
                LLMFTWarning,
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        faults = [_stored(fault) for fault in self.faults]
        return self._versioned(faults=faults, flips=[asdict(flip) for flip in self.flips])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Flips follow their faults, wherever those now stand in the list; those of other faults are dropped."""
        self._check_version(state_dict)
        unclaimed = dict(enumerate(self.faults))
        positions = {}
        for old, fields in enumerate(state_dict["faults"]):
            new = next((index for index, fault in unclaimed.items() if _stored(fault) == fields), None)
            if new is not None:
                positions[old] = new
                del unclaimed[new]
        saved = [flip for flip in state_dict["flips"] if flip["fault"] in positions]
        self.flips = [Flip(**flip | {"fault": positions[flip["fault"]]}) for flip in saved]


def _stored(fault: Fault) -> dict[str, Any]:
    """A function is stored by its name, so that the checkpoint loads with weights_only."""
    function = fault.corruption
    name = function if isinstance(function, str) else getattr(function, "__qualname__", type(function).__qualname__)
    return vars(fault) | {"corruption": name}


def _event_log(trainer: Trainer) -> EventLog:
    detector = find_callback(trainer, FaultDetector)
    return EventLog(trainer, detector.event_log if detector else None)
