"""Where ``torch.utils.checkpoint`` runs a region: once in the forward pass, and again in the backward pass.

PyTorch has no hook for either, so two private classes and two methods are wrapped. Every caller reaches them through
the module's globals, however it imported ``checkpoint``.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_compiling
from torch.utils import checkpoint as _module
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_checkpoint: Any = _module
_FIRST_HOOKS, _SECOND_HOOKS = _checkpoint._checkpoint_hook, _checkpoint._recomputation_hook
_FORWARD = _checkpoint.CheckpointFunction.forward
_SELECTIVE = _checkpoint._CachingTorchDispatchMode, _checkpoint._CachedTorchDispatchMode


class Call(NamedTuple):
    """One call of ``checkpoint``. With ``stops_early``, its second pass ends at the last tensor that is saved."""

    function: Any
    restores_generators: bool
    stops_early: bool


class Pass(Protocol):
    def save(self, tensor: Tensor) -> None:
        """Autograd keeps this for the backward pass. Reentrant checkpointing does not tell."""

    def end(self, result: Any) -> None:
        """``result`` is what the region returned, which only reentrant checkpointing tells."""

    def abandon(self) -> None: ...


class Watcher(Protocol):
    def begin_first(self, call: Call) -> Pass: ...

    def begin_second(self, first: Any) -> Pass: ...

    def forgives(self, first: Any, error: str) -> bool:
        """The second pass saved tensors of other shapes. Whether to go on with stand-ins, in place of that error."""


# The last one hears of each pass that begins.
watchers: list[Watcher] = []
_installed: list[None] = []


def install() -> Callable[[], None]:
    """Returns the function that undoes it."""

    def wrap(first: type, second: type, forward: Callable[..., Any]) -> None:
        _checkpoint._checkpoint_hook, _checkpoint._recomputation_hook = first, second
        _checkpoint.CheckpointFunction.forward = staticmethod(forward)

    def remove() -> None:
        _installed.pop()
        if not _installed:
            wrap(_FIRST_HOOKS, _SECOND_HOOKS, _FORWARD)

    _installed.append(None)
    wrap(_FirstHooks, _SecondHooks, _reentrant_forward)
    return remove


def is_switched_on(model: nn.Module) -> bool:
    """By transformers' flag or PyTorch's wrapper. A call of ``checkpoint`` in a ``forward`` cannot be seen."""
    return any(
        vars(module).get("gradient_checkpointing") is True or "_checkpoint_wrapped_module" in module._modules
        for module in model.modules()
    )


def unrecorded() -> AbstractContextManager[Any]:
    """For operators of our own within a region. Selective checkpointing would expect them in both passes."""
    if torch._C._len_torch_dispatch_stack() and any(
        isinstance(mode, _SELECTIVE) for mode in _get_current_dispatch_mode_stack()
    ):
        return torch._C._DisableTorchDispatch()
    return nullcontext()


def _watcher() -> Watcher | None:
    return watchers[-1] if watchers and not is_compiling() else None


class _Watched:
    """Saved-tensor hooks, which non-reentrant checkpointing enters for the length of a pass."""

    pack_hook: Callable[[Tensor], Any]
    _pass: Pass | None = None

    def _begin(self, watcher: Watcher) -> Pass | None:
        raise NotImplementedError

    @torch.compiler.disable
    def __enter__(self) -> None:
        if (watcher := _watcher()) and (begun := self._begin(watcher)):
            self._pass, self.pack_hook = begun, functools.partial(_pack, begun.save, self.pack_hook)
        super().__enter__()  # type: ignore[misc]

    @torch.compiler.disable
    def __exit__(self, kind: type | None, *details: object) -> None:
        super().__exit__(kind, *details)  # type: ignore[misc]
        if self._pass and kind in (None, _checkpoint._StopRecomputationError):
            self._pass.end(None)
        elif self._pass:
            self._pass.abandon()


def _pack(save: Callable[[Tensor], None], pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    save(tensor)
    return pack(tensor)


class _FirstHooks(_Watched, _FIRST_HOOKS):  # type: ignore[misc,valid-type]
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self._frame = frame

    def _begin(self, watcher: Watcher) -> Pass:
        frame = self._frame
        cells = dict(zip(frame.recompute_fn.__code__.co_freevars, frame.recompute_fn.__closure__, strict=True))
        call = Call(cells["fn"].cell_contents, cells["preserve_rng_state"].cell_contents, frame.early_stop)
        frame.llmft_first = first = watcher.begin_first(call)
        return first


class _SecondHooks(_Watched, _SECOND_HOOKS):  # type: ignore[misc,valid-type]
    def __init__(self, frame: Callable[[], Any], *args: Any) -> None:
        super().__init__(frame, *args)
        self._frame, self._first = frame, getattr(frame(), "llmft_first", None)

    def _begin(self, watcher: Watcher) -> Pass | None:
        if self._first is None:
            return None
        self._frame().check_recomputed_tensors_match = functools.partial(_check_shapes, self._frame, watcher)
        return watcher.begin_second(self._first)


def _check_shapes(reference: Callable[[], Any], watcher: Watcher, task: Any) -> None:
    """An exception would leave the other ranks waiting in the reduce, so a pass that can run again goes to its end."""
    frame = reference()
    try:
        type(frame).check_recomputed_tensors_match(frame, task)
    except _checkpoint.CheckpointError as error:
        if not (all(frame.x_metadatas) and watcher.forgives(frame.llmft_first, str(error))):
            raise
        for weak_holder, layout in zip(frame.weak_holders, frame.x_metadatas, strict=True):
            if (holder := weak_holder()) is not None:
                holder.handles[task] = handle = _checkpoint._Handle()
                # Zero is a valid index.
                frame.recomputed[task][handle] = torch.zeros(
                    layout["shape"], dtype=layout["dtype"], device=layout["device"]
                )


def _reentrant_forward(ctx: Any, function: Callable[..., Any], restores_generators: bool, *args: Any) -> Any:
    # Without an input that needs a gradient there will be no second pass.
    if any(ctx.needs_input_grad) and (watcher := _watcher()):
        first = watcher.begin_first(Call(function, restores_generators, stops_early=False))
        result = _run(first, _FORWARD, ctx, function, restores_generators, *args)
        ctx.run_function = functools.partial(_run_again, first, function)
        return result
    return _FORWARD(ctx, function, restores_generators, *args)


def _run_again(first: Pass, function: Callable[..., Any], *args: Any) -> Any:
    second = watchers[-1].begin_second(first) if watchers else None
    return _run(second, function, *args) if second else function(*args)


def _run(begun: Pass, function: Callable[..., Any], *args: Any) -> Any:
    try:
        result = function(*args)
    except BaseException:
        begun.abandon()
        raise
    begun.end(result)
    return result


# After a graph break, torch.compile must start at the user's code, as without us.
for _function in (_pack, _FirstHooks.__init__, _SecondHooks.__init__, _reentrant_forward, _run_again, _run):
    skip_code(_function.__code__)
