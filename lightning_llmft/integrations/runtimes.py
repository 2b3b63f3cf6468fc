"""Accelerate and Fabric behind one interface, for a hand-written loop."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError, UnsupportedSetup
from lightning_llmft.integrations.host import local_folder
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.sources import attributes
from lightning_llmft.io.phases import phase
from lightning_llmft.pytorch.bits import real_values
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.registers import Register
from lightning_llmft.recovery.checkpoints import WEIGHTS_ONLY, verify_checkpoint

STATE_FILE = "llmft_state.pt"
_STATE_KEY = "llmft"
# Just under the ten minutes after which NCCL gives up without naming a cause.
PATIENCE = timedelta(minutes=9)


class Keeper(Protocol):
    """Whoever owns the state that goes into the framework's checkpoints."""

    @property
    def step(self) -> int: ...

    def may_save(self, path: object) -> bool:
        """Verifies the live state."""

    def shared_state(self) -> dict[str, Any]:
        """Every rank must call it."""

    def seal(self, path: Path, *, weights_only: bool) -> None:
        """The checkpoint is written. Every rank must call it."""

    def load_state(self, state: dict[str, Any] | None) -> None: ...

    def note_unverified(self, path: object) -> None: ...

    def finish(self) -> None: ...


class Runtime:
    scaler: Any
    # Whether `backward` takes DeepSpeed's update.
    steps_deepspeed = False

    def __init__(
        self,
        wrapper: nn.Module,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        collectives: Collectives,
        folder: object,
    ) -> None:
        self.wrapper, self.optimizers, self.collectives = wrapper, list(optimizers), collectives
        self._schedulers = list(schedulers)
        self.folder = local_folder(folder)

    def install(self, keeper: Keeper, exits: ExitStack) -> None:
        raise NotImplementedError

    def syncs(self) -> bool:
        """Whether an update follows this micro-batch, where the loop does not say."""
        return True

    def backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def clip(self, max_norm: float, parallelism: Parallelism) -> Tensor | None:
        raise NotImplementedError

    def holds_gradients(self) -> bool:
        gradients = (weight.grad for weight in self.wrapper.parameters())
        return any(real_values(gradient).any() for gradient in gradients if gradient is not None)

    def schedulers(self) -> list[Any]:
        return self._schedulers

    def registers(self) -> list[Register]:
        return []

    def note_position(self) -> None:
        """A step has ended, and no batch of the next one is drawn yet."""

    def log(self, metrics: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def save_as_it_stands(self, path: Path) -> Path:
        raise NotImplementedError

    def _require_every_rank(self, call: str) -> None:
        if not self.collectives.has_company(PATIENCE):
            raise UnsupportedSetup(
                f"`{call}` was called on rank 0 alone. Call it on every rank, so that they verify the state together."
            )


def runtime_for(
    framework: Any, model: nn.Module, optimizers: Sequence[Any], schedulers: Sequence[Any], folder: object
) -> Runtime:
    kinds = (("accelerate", "Accelerator"), ("lightning.fabric", "Fabric"), ("lightning_fabric", "Fabric"))
    for home, name in kinds:
        if isinstance(framework, getattr(sys.modules.get(home), name, ())):
            kind = AccelerateRuntime if name == "Accelerator" else FabricRuntime
            return kind(framework, model, optimizers, schedulers, folder)
    raise ConfigurationError(
        f"Guard: the first argument must be an Accelerator or a Fabric, got {type(framework).__name__}. A Lightning "
        "Trainer takes the callbacks itself, and a transformers Trainer takes them through `attach`."
    )


def accelerate_collectives(accelerator: Any) -> Collectives:
    if (kind := accelerator.distributed_type.value) in ("XLA", "MEGATRON_LM"):
        raise UnsupportedSetup(f"lightning_llmft does not support {kind}. Use one device, DDP, FSDP or DeepSpeed.")
    device = accelerator.device
    if device.type == "cpu":
        device = torch.device("cpu")
    elif device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Collectives(device, accelerator.num_processes)


def accelerate_registers(accelerator: Any, optimizers: Sequence[Any]) -> list[Register]:
    return [
        attributes(accelerator, "step"),
        attributes(accelerator.gradient_state, "sync_gradients"),
        *(attributes(optimizer, "_is_overflow") for optimizer in optimizers if hasattr(optimizer, "_is_overflow")),
    ]


def save_into_folder(folder: Path, keeper: Keeper, collectives: Collectives, *, weights_only: bool = False) -> None:
    """Adds the callbacks' state as a file of its own, so that the checkpoint also loads without them."""
    state = keeper.shared_state()
    if collectives.rank == 0:
        torch.save(state, folder / STATE_FILE)
    keeper.seal(folder, weights_only=weights_only)


def load_from_folder(folder: Path, keeper: Keeper, collectives: Collectives) -> None:
    if not verify_checkpoint(folder, collectives):
        keeper.note_unverified(folder)
    path = folder / STATE_FILE
    keeper.load_state(
        collectives.broadcast(torch.load(path, weights_only=True) if collectives.rank == 0 and path.exists() else None)
    )


class AccelerateRuntime(Runtime):
    steps_deepspeed = True

    def __init__(
        self, accelerator: Any, model: nn.Module, optimizers: Sequence[Any], schedulers: Sequence[Any], folder: object
    ) -> None:
        self._accelerator, self.scaler = accelerator, accelerator.scaler
        # Either may have been given as it was before `prepare`.
        wrapper = next((one for one in accelerator._models if any(model is m for m in one.modules())), model)
        prepared = {id(getattr(one, "optimizer", None)): one for one in accelerator._optimizers}
        optimizers = [prepared.get(id(optimizer), optimizer) for optimizer in optimizers]
        super().__init__(
            wrapper,
            optimizers,
            schedulers,
            accelerate_collectives(accelerator),
            folder or accelerator.project_dir or ".",
        )
        self.note_position()

    def install(self, keeper: Keeper, exits: ExitStack) -> None:
        accelerator, folders = self._accelerator, []
        original_save = accelerator.save_state

        @phase("checkpoint")
        def save(*args: Any, **kwargs: Any) -> Any:
            # With automatic names, only the hooks are told the folder.
            with accelerator.register_save_state_pre_hook(lambda *found: folders.append(Path(found[-1]))):
                location = original_save(*args, **kwargs)
            save_into_folder(folders.pop(), keeper, self.collectives)
            return location

        def verify_and_save(_: object, *args: Any, **kwargs: Any) -> Any:
            self._require_every_rank("accelerator.save_state")
            return save(*args, **kwargs) if keeper.may_save(args[0] if args else "The checkpoint") else None

        @phase("setup")
        def load(original: Callable[..., Any], input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as hooks:
                hooks.callback(self.note_position)
                if input_dir is not None and user_path(input_dir).is_dir():
                    load_from_folder(user_path(input_dir), keeper, self.collectives)
                else:
                    hook = accelerator.register_load_state_pre_hook
                    hooks.enter_context(hook(lambda _, at: load_from_folder(Path(at), keeper, self.collectives)))
                return original(input_dir, *args, **kwargs)

        def end(original: Callable[[], None]) -> None:
            keeper.finish()
            original()

        self._save = save
        for name, around in (("save_state", verify_and_save), ("load_state", load), ("end_training", end)):
            exits.callback(wrap(accelerator, name, around))

    def syncs(self) -> bool:
        return self._accelerator.sync_gradients

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def clip(self, max_norm: float, parallelism: Parallelism) -> Tensor | None:
        return self._accelerator.clip_grad_norm_(self.wrapper.parameters(), max_norm)

    def schedulers(self) -> list[Any]:
        every = (getattr(one, "scheduler", one) for one in (*self._accelerator._schedulers, *self._schedulers))
        return list({id(one): one for one in every}.values())

    def registers(self) -> list[Register]:
        return [*accelerate_registers(self._accelerator, self.optimizers), attributes(self, "_positions")]

    def note_position(self) -> None:
        loaders = (one for one in self._accelerator._dataloaders if getattr(one, "use_stateful_dataloader", False))
        # A state that was loaded shows only once a batch has been drawn.
        self._positions = [(one, getattr(one, "next_iter_state", None) or one.state_dict()) for one in loaders]

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._accelerator.log(metrics, step=step)

    def save_as_it_stands(self, path: Path) -> Path:
        # `accumulate` has counted the micro-batch that was about to run.
        self._accelerator.step = 0
        with ExitStack() as exits:
            for loader, position in self._positions:
                exits.callback(wrap(loader, "state_dict", lambda _, position=position: position))
            return Path(self._save(str(path)))


class FabricRuntime(Runtime):
    def __init__(
        self, fabric: Any, model: nn.Module, optimizers: Sequence[Any], schedulers: Sequence[Any], folder: object
    ) -> None:
        if "XLA" in (name := type(fabric.strategy).__name__):
            raise UnsupportedSetup(f"lightning_llmft does not support {name}. Use one device, DDP, FSDP or DeepSpeed.")
        if "_forward_module" not in model._modules or not all(hasattr(one, "_strategy") for one in optimizers):
            raise ConfigurationError("Guard: pass the model and the optimizer that `fabric.setup` returned.")
        self._fabric, self.scaler = fabric, getattr(fabric.strategy.precision, "scaler", None)
        collectives = Collectives(fabric.device, fabric.world_size)
        logged_to = collectives.broadcast(getattr(fabric.loggers[0], "log_dir", None) if fabric.loggers else None)
        super().__init__(model, optimizers, schedulers, collectives, folder or logged_to or ".")

    def install(self, keeper: Keeper, exits: ExitStack) -> None:
        original_save = self._fabric.save

        @phase("checkpoint")
        def save(path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            own = keeper.shared_state() | ({} if _holds_optimizer(state) else {WEIGHTS_ONLY: True})
            original_save(path, {**state, _STATE_KEY: own}, *args, **kwargs)
            keeper.seal(Path(path), weights_only=WEIGHTS_ONLY in own)

        def verify_and_save(_: object, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            self._require_every_rank("fabric.save")
            if keeper.may_save(path):
                save(path, state, *args, **kwargs)

        @phase("setup")
        def load(original: Callable[..., Any], path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
            if "://" in str(path) or not verify_checkpoint(Path(path), self.collectives):
                keeper.note_unverified(path)
            rest = original(path, state, *args, **kwargs)
            if isinstance(state, dict) and any(one is self.wrapper for one in state.values()):
                keeper.load_state(rest.pop(_STATE_KEY, None))
            return rest

        self._save = save
        exits.callback(wrap(self._fabric, "save", verify_and_save))
        exits.callback(wrap(self._fabric, "load", load))

    def backward(self, loss: Tensor) -> None:
        self._fabric.backward(loss)

    def clip(self, max_norm: float, parallelism: Parallelism) -> Tensor | None:
        fabric, (first, *others) = self._fabric, self.optimizers
        for optimizer in others:
            fabric.strategy.precision.unscale_gradients(optimizer.optimizer)
        if not others or parallelism.fsdp1:
            return fabric.clip_gradients(self.wrapper, first, max_norm=max_norm, error_if_nonfinite=False)
        fabric.strategy.precision.unscale_gradients(first.optimizer)
        return nn.utils.clip_grad_norm_(self.wrapper.parameters(), max_norm)

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._fabric.log_dict(metrics, step=step)

    def save_as_it_stands(self, path: Path) -> Path:
        state: dict[str, Any] = {"model": self.wrapper}
        for name, parts in (("optimizer", self.optimizers), ("scheduler", self._schedulers)):
            state |= {f"{name}_{number}" if number else name: part for number, part in enumerate(parts)}
        self._save(path, state)
        return path


def _holds_optimizer(value: Any) -> bool:
    if isinstance(value, dict):
        return "param_groups" in value or any(map(_holds_optimizer, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_optimizer, value))
    return hasattr(value, "param_groups")
