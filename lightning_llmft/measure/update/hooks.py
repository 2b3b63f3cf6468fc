"""Standing right before and right after the arithmetic of an optimizer's step, inside all of the user's hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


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
