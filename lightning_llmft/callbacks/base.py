"""What the callbacks share."""

from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.integrations.lightning.host import collectives_of, require_known_strategy
from lightning_llmft.integrations.lightning.standalone import StandaloneCallback
from lightning_llmft.integrations.parts import only_one
from lightning_llmft.pytorch.collectives import Collectives

C = TypeVar("C", bound=Callback)


def find_callback(trainer: Trainer, kind: type[C]) -> C | None:
    return only_one(trainer.callbacks, kind)  # type: ignore[attr-defined]


def require_same_on_all_ranks(callbacks: Iterable[object], collectives: Collectives) -> None:
    """Ranks that decide differently would wait for each other for ever."""
    own = sorted(callback._described() for callback in callbacks if isinstance(callback, LLMFTCallback))
    everyone = collectives.gather(own)
    for rank in (rank for rank, found in enumerate(everyone) if found != everyone[0]):
        first, other = (
            ", ".join(one for one in mine if one not in theirs) or "nothing"
            for mine, theirs in ((everyone[0], everyone[rank]), (everyone[rank], everyone[0]))
        )
        raise ConfigurationError(
            f"Every rank needs the same callbacks, but rank 0 has {first} where rank {rank} has {other}. To strike "
            "one rank, give all of them Fault(rank=...)."
        )


class LLMFTCallback(Callback, StandaloneCallback):
    """Versions the checkpoint state, and tells a new run from a resumed one. It serves both of Lightning's packages."""

    _STATE_VERSION: ClassVar[int] = 1
    _SAME_ON_ALL_RANKS: ClassVar[tuple[str, ...]] = ()
    # A run without this callback gets one with its defaults.
    _NEEDS: ClassVar[type["LLMFTCallback"] | None] = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            require_known_strategy(trainer)
            callbacks = [one for one in trainer.callbacks if isinstance(one, LLMFTCallback)]  # type: ignore[attr-defined]
            if self is callbacks[0]:
                require_same_on_all_ranks(callbacks, collectives_of(trainer))
            # A checkpoint, if there is one, is loaded after this.
            if trainer.global_step == 0:
                self._reset()
        self._bring_default(trainer, pl_module, stage)

    def _point_to_attach(self, *_: Any, **__: Any) -> None:
        name = type(self).__name__
        raise ConfigurationError(
            f"{name} is no TrainerCallback, since those cannot run a step again. Do not give it to the Trainer, "
            f"but call `lightning_llmft.attach(trainer, callbacks=[{name}(...)])` before `trainer.train()`."
        )

    # The first hooks that transformers' Trainer may call.
    on_init_end = on_train_begin = on_prediction_step = on_log = _point_to_attach

    def _described(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._SAME_ON_ALL_RANKS)})"
        )

    def _reset(self) -> None:
        raise NotImplementedError

    def _bring_default(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._NEEDS and find_callback(trainer, self._NEEDS) is None:
            default = self._NEEDS()
            # A new list, because Lightning is iterating over the old one.
            callbacks: list[Callback] = list(trainer.callbacks)  # type: ignore[attr-defined]
            callbacks.insert(callbacks.index(self), default)
            trainer.callbacks = callbacks  # type: ignore[attr-defined]
            default.setup(trainer, pl_module, stage)

    def _versioned(self, **state: Any) -> dict[str, Any]:
        return {"version": self._STATE_VERSION, **state}

    def _check_version(self, state: dict[str, Any]) -> None:
        if state.get("version") != self._STATE_VERSION:
            raise ConfigurationError(
                f"The checkpoint holds {type(self).__name__} state of version {state.get('version')!r}, and this "
                f"release reads version {self._STATE_VERSION}. Upgrade lightning-llmft."
            )
