"""Standing right before and right after the arithmetic of an optimizer's step, inside all of the user's hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.hooks import RemovableHandle

from lightning_llmft.measure.update.optimizers import is_pytorchs


class UpdateHooks:
    """``before`` also gets whether the step is being compiled. Neither function is."""

    def __init__(
        self, optimizer: Optimizer, before: Callable[[Optimizer, bool], None], after: Callable[[Optimizer], None]
    ) -> None:
        self.optimizer = optimizer
        self._before, self._after = torch.compiler.disable(before), torch.compiler.disable(after)
        self._entry = optimizer.register_step_pre_hook(self._enter)
        self._exit = optimizer.register_step_post_hook(self._leave)

    def move_inside(self) -> None:
        """Of the hooks that have been registered since."""
        _move(self._entry, last=True)
        _move(self._exit, last=False)

    def is_followed(self) -> bool:
        """Whether a hook, or a wrapper around this optimizer's step, may run code of the user's after the update."""
        step = vars(self.optimizer).get("step")
        while step is not None and is_pytorchs(step):  # a scheduler's
            step = getattr(step, "__wrapped__", None)
        hooks = (*self.optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values())
        return step is not None or not all(
            getattr(hook, "__module__", "").startswith("lightning_llmft.") for hook in hooks
        )

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure computes and clips the gradients within the step. ``args`` begins with the optimizer."""
        closure, is_compiled = args[1] if len(args) > 1 else kwargs.get("closure"), torch.compiler.is_compiling()
        if closure is None:
            return self._before(optimizer, is_compiled)

        def compute_and_predict() -> Any:
            loss = closure()
            self._before(optimizer, is_compiled)
            return loss

        if len(args) > 1:
            return (args[0], compute_and_predict, *args[2:]), kwargs
        return args, kwargs | {"closure": compute_and_predict}

    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        self._after(optimizer)

    def remove(self) -> None:
        self._entry.remove()
        self._exit.remove()


def _move(handle: RemovableHandle, *, last: bool) -> None:
    if (hooks := handle.hooks_dict_ref()) and handle.id in hooks:
        hooks.move_to_end(handle.id, last)
