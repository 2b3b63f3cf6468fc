"""Optimizers that the framework does not know of, and that step within a protected step."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lightning_llmft.engine.events import Rewinds
from lightning_llmft.engine.ports import Sink
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.recovery.ports import RepeatableLoop
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import Saved, SavedParts, Scope, save
from lightning_llmft.recovery.python_state.state import PythonState
from lightning_llmft.recovery.step_log import StepLog


class OtherOptimizers:
    """Each is met just before its first step, and from then on rewound like an attribute."""

    def __init__(self, loop: RepeatableLoop, sink: Sink, log: StepLog, state: PythonState) -> None:
        self._loop, self._sink, self._log, self._python_state = loop, sink, log, state
        self._is_unrepeated = False
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._told: set[str] = set()
        self.close = register_optimizer_step_pre_hook(self._before_step).remove

    def take_unrepeated(self) -> bool:
        """Whether one has changed the model at a point of the step that does not run again."""
        found, self._is_unrepeated = self._is_unrepeated, False
        return found

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._log.running or optimizer in self._loop.state.all_optimizers:
            return
        name, index = type(optimizer).__name__, self._loop.state.latest_index
        if torch._C._current_graph_task_id() != -1:
            raise UnsupportedSetup(
                f"DualRecovery cannot recover exactly when {name} updates during the backward pass, before the "
                "gradients are judged: use an optimizer that updates in `step`. FaultDetector alone works here."
            )
        if not self._loop.is_in_repeatable_code:
            weights = (id(weight) for group in optimizer.param_groups for weight in group["params"])
            if not set(map(id, index.tensors)).isdisjoint(weights):
                self._is_unrepeated = True
        elif optimizer not in self._known:
            self._known.add(optimizer)
            self._follow(optimizer, set(map(id, index.trained.values())))
            if name not in self._told:
                self._told.add(name)
                message = f"steps use another optimizer, {name}; replays rewind that too."
                self._sink.event(Rewinds([name], message=message))

    def _follow(self, optimizer: Optimizer, trained: set[int]) -> None:
        is_first = True

        def save_all(parts: Any, scope: Scope) -> Saved:
            state, groups = parts
            weights = [weight for group in groups for weight in group["params"]]
            saved = [save(part, scope, "") for part in (state, *groups, *weights)]
            # At first sight the gradients are this step's own, which a replay makes again.
            saved += [_SavedGradient(one, scope, is_first) for one in weights if id(one) not in trained]
            return SavedParts(parts, saved)

        table = Table("", {type(optimizer).__name__: (optimizer.state, optimizer.param_groups)}, save_all)
        self._python_state.follow_while_alive(optimizer, table)
        is_first = False


class _SavedGradient(SavedParts):
    def __init__(self, weight: torch.Tensor, scope: Scope, is_dropped: bool) -> None:
        super().__init__(weight, [save(None if is_dropped else weight.grad, scope, "")])

    def restore(self) -> Any:
        self.value.grad = self.parts[0].restore()
        return self.value
