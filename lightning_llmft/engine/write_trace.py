"""Which tensors of the state Python code may have written to, known without reading any."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lightning_llmft.measure.index import TensorIndex, TrainingState
from lightning_llmft.measure.stamps import tensor_versions
from lightning_llmft.pytorch.writes import listen, storage_key, version_of

PARAMETER_GROUPS = "the optimizer's parameter groups"


class WriteTrace:
    """Versions count PyTorch's own writes. Any other needs the memory, and asking for that is heard.

    Attributes:
        index: The one that the versions belong to.
    """

    def __init__(self, state: TrainingState, before_access: Callable[[int], None]) -> None:
        self._state, self._before_access = state, before_access
        self.note_versions(state.index())
        self._reached: set[int] | None = None
        self._listening: ExitStack | None = None
        self._listening_between_steps = ExitStack()

    def note_versions(self, index: TensorIndex) -> None:
        """Writes up to now no longer count."""
        self.index, self._versions = index, tensor_versions(index.tensors)

    def is_unwritten(self, name: str) -> bool:
        place = self.index.places[name]
        return bool(self._versions[place] == version_of(self.index.tensors[place]))

    def listen(self) -> None:
        """From now on, ``before_access`` gets the key of each storage that some code asks for."""
        if self._listening is None:
            self._listening = ExitStack()
            self.index.forget_storages()
            self._listening.callback(listen(self._on_access))

    def count_accesses(self) -> None:
        """Until ``touched`` is called, asking for a tensor's memory counts as a write."""
        self.listen()
        if self._reached is None:  # not in a pass, where custom kernels ask for many pointers just to read
            self._listening_between_steps.callback(listen(self._on_access, ["data_ptr"]))
            self._listening_between_steps.enter_context(register_optimizer_step_pre_hook(self._on_other_update))
        self._reached = set()

    def _on_access(self, storage: int, is_moved: bool) -> None:
        if is_moved:
            self.index.forget_storages()
        else:
            self._before_access(storage)
        if self._reached is not None:
            self._reached.add(storage)

    def _on_other_update(self, optimizer: Optimizer, *_: object) -> None:
        """A fused optimizer leaves the versions as they are."""
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self._on_access(storage_key(weight), False)

    def touched(self) -> list[str]:
        self._listening_between_steps.close()
        state, old, reached, self._reached = self._state, self.index, self._reached, None
        # Where no user code is known to have run, a weight that was frozen or thawed can wait for the next scan.
        new = old if reached is None and old.holds(state.all_optimizers, state.parameter_groups()) else state.index()
        names = [name for key in reached or () for name in old.storages.get(key, ())]
        if len(written := np.flatnonzero(tensor_versions(old.tensors) != self._versions)):
            names += [old.names[place] for place in written]
            old.forget_storages()  # `set_` and `resize_` count as writes
        if new is not old:
            was, now = ({name: id(slot.tensor) for name, slot in one.slots.items()} for one in (old, new))
            names += [name for name in was | now if was.get(name) != now.get(name)]
        return names + [PARAMETER_GROUPS] * (new is not old and new.group_layout != old.group_layout)

    def close(self) -> None:
        self._listening_between_steps.close()
        if self._listening:
            self._listening.close()
