"""The callback that plays faulty hardware."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_llmft.arguments import Problems
from lightning_llmft.callbacks.base import LLMFTCallback, find_callback
from lightning_llmft.callbacks.fault_detector import FaultDetector
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.faults.fault import SITES, Fault, Flip
from lightning_llmft.faults.injection import Injection
from lightning_llmft.integrations.lightning.faults import follow_passes
from lightning_llmft.integrations.lightning.host import LightningHost, collectives_of, on_teardown, parallelism_of
from lightning_llmft.integrations.parts import FaultInjectorPart
from lightning_llmft.integrations.reporter import EventLog
from lightning_llmft.integrations.run_state import training_state
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.text import counted, listed

# What a stored fault that lacks these fields means.
_LATER_FIELDS = {"rank": None, "stage": "before_reduce", "product": "forward"}
_LATER_FIELDS |= dict.fromkeys(("operator", "direction", "shape"))
# For each fault in operators, since a bad device never stops erring.
_MOST_KEPT = 10_000

_INFERENCE_SITES = ("matmul", "activation", "weight")


class FaultInjector(LLMFTCallback, FaultInjectorPart):
    """Flips real bits during training or inference. It never touches the run's random generators.

    Args:
        faults: What to inject.
        seed: For everything that the faults leave open.

    Attributes:
        flips: Every element that changed, with the old and the new value. They also go to the event log. Other
            ranks' flips join them at each checkpoint and at the end. Once it holds 10,000 of one ``operator`` fault,
            the later ones go to the event log alone.
    """

    def __init__(self, faults: Sequence[Fault], *, seed: int = 0) -> None:
        faults = [faults] if isinstance(faults, Fault) else faults
        with Problems("FaultInjector") as problems:
            problems.list_of("faults", faults, Fault, "Fault objects")
            problems.integer("seed", seed, 0)
        self.faults = list(faults)
        self.seed = seed
        self._injection: Injection | None = None
        self._log: EventLog | None = None
        self._calls = 0
        self._reset()

    def _reset(self) -> None:
        self.flips: list[Flip] = []
        self._unshared: list[Flip] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not on_train_start: the sanity check comes first, and would compile the model without the hooks.
        detector = find_callback(trainer, FaultDetector)
        exits = ExitStack()
        on_teardown(trainer, exits.close)
        exits.enter_context(
            self._installed(trainer, EventLog(LightningHost(trainer), detector.event_log if detector else None))
        )

    @contextmanager
    def _installed(self, trainer: Trainer, log: EventLog | None) -> Iterator[None]:
        with ExitStack() as exits:
            module, parallelism = trainer.lightning_module, parallelism_of(trainer)
            optimizers = training_state(module, lambda: trainer.optimizers, parallelism).optimizers
            injection = self._install(module, optimizers, parallelism, collectives_of(trainer), log, exits)
            exits.callback(follow_passes(trainer, injection))
            yield

    def _install(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        parallelism: Parallelism,
        collectives: Collectives,
        log: EventLog | None,
        exits: ExitStack,
        sites: Collection[str] = SITES,
    ) -> Injection:
        kept = Counter(flip.fault for flip in self.flips)

        def record(flips: list[Flip]) -> None:
            if flips[0].site != "operator" or kept[flips[0].fault] < _MOST_KEPT:
                kept[flips[0].fault] += len(flips)
                self.flips += flips
                self._unshared += flips
            if log:
                log.write_all("flip", map(vars, flips))

        injection = Injection(
            self.faults, self.seed, model, optimizers, parallelism, collectives, self.flips, record, sites
        )
        self._injection, self._log, self._calls = injection, log, 0
        for name in ("_injection", "_log"):
            exits.callback(setattr, self, name, None)
        exits.callback(injection.remove)
        injection.install()
        return injection

    def _share_flips(self, collectives: Collectives) -> None:
        """Rank 0 writes the checkpoint, and a fault that struck elsewhere must stay spent."""
        parts, self._unshared = collectives.gather(self._unshared), []
        if others := [flip for rank, flips in enumerate(parts) if rank != collectives.rank for flip in flips]:
            self.flips = sorted(self.flips + others, key=lambda flip: (flip.step, flip.rank))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._injection and trainer.world_size > 1:
            self._share_flips(collectives_of(trainer))
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._injection:
            self._injection.tick(trainer.global_step)

    @contextmanager
    def inference(self, model: nn.Module) -> Iterator["FaultInjector"]:
        """Strikes ``model`` within the ``with`` block. A fault's ``step`` counts its calls, from 0."""
        with Problems("FaultInjector.inference") as problems:
            problems.require(isinstance(model, nn.Module), f"`model` must be a module, got {type(model).__name__}")
            for fault in self.faults:
                problems.require(
                    fault.site in _INFERENCE_SITES and fault.product == "forward",
                    f"the fault ({fault}) needs training; inference has the sites {', '.join(_INFERENCE_SITES)}",
                )
        self._reset()
        with ExitStack() as exits:
            self._install(
                model, [], Parallelism(model), Collectives(torch.device("cpu")), None, exits, _INFERENCE_SITES
            )
            exits.callback(model.register_forward_pre_hook(lambda *_: self._next_call()).remove)
            yield self
            self._warn_of_missed(self._calls)

    def _next_call(self) -> None:
        assert self._injection is not None
        self._injection.tick(self._calls)
        self._injection.begin_pass()
        self._calls += 1

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Outside a fit only products are struck, so that a Trainer can evaluate what the other faults have done.
        if trainer.state.fn != "fit" and any(fault.site == "matmul" for fault in self.faults):
            on_teardown(trainer, (exits := ExitStack()).close)
            self._install(pl_module, [], parallelism_of(trainer), collectives_of(trainer), None, exits, ["matmul"])

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._injection:
            self._injection.disarm() if trainer.state.fn == "fit" else self._next_call()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._warn_of_missed(self._calls)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share_flips(collectives_of(trainer))
        self._warn_of_missed(trainer.global_step)

    def _warn_of_missed(self, steps: int) -> None:
        struck = self._injection.struck if self._injection else range(len(self.faults))
        if missed := [str(fault) for index, fault in enumerate(self.faults) if index not in struck]:
            if self._log:
                self._log.write_all("never_struck", [{"faults": missed}])
            warnings.warn(
                f"{counted(len(missed), 'fault')} never struck: {listed(missed, 10)}. The run had "
                f"{counted(steps, 'step')}. A fault also misses if its module does not run or its "
                "tensor does not exist at that moment: frozen weights have no gradient, and an optimizer has no "
                "state before its first update. A stuck bit that has its value already changes nothing, "
                "a rank may hold no part of a sharded tensor, and a pass may run no operator of the kind, or fewer "
                "than the passes before it.",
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
            new = next((index for index, fault in unclaimed.items() if _stored(fault) == _LATER_FIELDS | fields), None)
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
