"""Putting checks on a model's layers and taking them off, and repeating a forward pass that failed them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_llmft.abft.calling import CheckedCalls
from lightning_llmft.abft.census import Census
from lightning_llmft.abft.convolution import checks_weight_gradient
from lightning_llmft.abft.findings import Detection, Unread
from lightning_llmft.abft.layer import (
    CheckedLayer,
    ReplacedForward,
    Shared,
    follow_optimizers,
    forward_of,
    has_own_forward,
)
from lightning_llmft.abft.linear import CheckedLinear
from lightning_llmft.arguments import Problems
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.pytorch.modules import compiled_modules, plain_name
from lightning_llmft.pytorch.offloading import computing_devices, offloaded_tensors
from lightning_llmft.pytorch.products import call_their_taps, calls_products, described, has_products
from lightning_llmft.pytorch.shards import is_distributed
from lightning_llmft.text import counted, listed, say

SCHEMES = ("auto", "global", "fused")
_CPU = torch.device("cpu")
# Caches that only append, or write each position once. Others roll or overwrite what they hold.
_REWINDABLE_CACHES = ("DynamicCache", "StaticCache", "EncoderDecoderCache")
_REWINDABLE = (*_REWINDABLE_CACHES, "DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer")


def protect(model: nn.Module, scheme: str = "auto", *, tune: bool = False, verbose: bool = True) -> "Protection":
    """Checks the products of ``model``'s linear layers, convolutions and experts, and computes a wrong one again.

    Args:
        model: Changed in place. Its parameters, their names and their ties stay as they are.
        scheme: ``global`` keeps every output's bits. ``fused`` multiplies in kernels of its own, where it can.
            ``auto`` takes ``fused`` for the shapes that wait for memory on this device.
        tune: Under ``auto``, time both schemes for every new shape, not only for close calls, and keep the faster.
        verbose: After the first forward pass, print what is checked and what is not; and then each repair.
    """
    with Problems("protect") as problems:
        problems.require(isinstance(model, nn.Module), f"`model` must be a module, got {type(model).__name__}")
        problems.one_of("scheme", scheme, SCHEMES)
        problems.flag("tune", tune)
        problems.flag("verbose", verbose)
        problems.require(not tune or scheme == "auto", '`tune` applies only to the scheme "auto"')
    follow_optimizers()
    protection = Protection(model, scheme, tune, say if verbose else None)
    protection.refresh()
    return protection


class Protection:
    """The handle that ``protect`` returns. It is a context manager too.

    Attributes:
        detections: Every mismatch so far.
        unchecked: After the first forward pass, what it left unchecked, each with its share of the matrix arithmetic.
    """

    def __init__(
        self,
        model: nn.Module,
        scheme: str,
        tune: bool,
        say: Callable[[str], None] | None,
        detections: list[Detection] | None = None,
        rank: int = 0,
    ) -> None:
        self._model, self._say, self._rank = model, say, rank
        self._shared = Shared(scheme, tune, self._record, say_of_copies=None if rank else say)
        self.detections: list[Detection] = [] if detections is None else detections
        self.unchecked: dict[str, float] = {}
        if any(isinstance(forward_of(module), CheckedLayer) for module in model.modules()):
            raise ConfigurationError("This model's products are checked already. Call `remove()` on that handle first.")
        chosen, self._skipped = _layers_of(model)
        if not chosen:
            found = f" It cannot check {listed(self._skipped)}." if self._skipped else ""
            raise ConfigurationError(
                f"The model has no nn.Linear, convolution or experts whose products can be checked.{found}"
            )
        self._layers: list[CheckedLayer] = []
        self._add(chosen)
        self._has_census = False
        self._outer = [
            _OuterPass(module, self)
            for module in model.modules()
            if has_own_forward(module)
            and type(module).forward is not nn.Module.forward
            and any(inner in call_their_taps for inner in module.modules())
            and not compiled_modules(module)
        ]
        # A CPU has no queue to wait for, so there each product is judged, and repaired, at once.
        self._defers = self._find_devices()

    def refresh(self) -> None:
        """Takes the model as it is now for right: after writes through ``.data``, or after layers were added."""
        self._add(_layers_of(self._model)[0] if self._layers else {})
        self._defers = self._find_devices() or self._defers
        self._forget()
        for layer in self._layers:
            layer.prepare()

    def _add(self, modules: dict[str, nn.Module]) -> None:
        for name, module in modules.items():
            self._layers.append((CheckedCalls if calls_products(module) else CheckedLinear)(name, module, self._shared))
        call_their_taps.update(modules.values())

    def _forget(self) -> None:
        for layer in self._layers:
            layer.forget()

    def remove(self) -> None:
        for replaced in (*self._layers, *self._outer):
            replaced.remove()
        for layer in self._layers:
            call_their_taps.discard(layer.module)
        self._layers, self._outer = [], []

    def __enter__(self) -> "Protection":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _outermost(self, module: nn.Module, run: Callable[[], Any], arguments: list[Any]) -> Any:
        """One call of the outermost module that holds checked layers."""
        if not self._has_census:
            return self._with_census(module, run, arguments)
        # A pass may hold collectives, which one rank must not repeat alone.
        has_company = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if not self._defers or self._shared.training is not None or has_company or not can_rewind(arguments):
            return run()
        state, unread = self._shared.state, Unread()
        rewind, state.unread = remember(arguments, self._devices), unread
        try:
            output = run()
        finally:
            state.unread = None
        if not (mismatches := unread.take().result()):
            return output
        # Once more, and this time each layer waits for its verdict.
        rewind()
        known = len(self.detections)
        output = run()
        again = {found.layer for found in self.detections[known:]}
        again |= {layer.name for layer in self._layers if layer.has_overflowed}
        for found in mismatches:
            if found.layer not in again:
                self._record(Detection(**found._asdict(), repaired=True))
        return output

    def _record(self, found: Detection) -> None:
        self.detections.append(found)
        if self._say and found.repaired:
            place = f"rank {self._rank}: " if self._rank else ""
            self._say(f"{place}{described(found.layer, found.product, found.excess)}. It was computed again.")

    def _find_devices(self) -> bool:
        """Returns whether any is an accelerator."""
        self._devices = computing_devices(self._model, _CPU) - {_CPU}
        offloaded = {id(one.table) for one in offloaded_tensors(self._model)}
        for layer in self._layers:
            layer.is_offloaded = id(layer.module._parameters) in offloaded
        return bool(self._devices)

    def _with_census(self, module: nn.Module, run: Callable[[], Any], arguments: list[Any]) -> Any:
        self._has_census = True
        self._defers = self._find_devices() or self._defers
        # Being watched takes nn.MultiheadAttention off its fast path, whose bits are the ones to keep.
        apart = any(isinstance(inner, nn.MultiheadAttention) and not inner.training for inner in module.modules())
        if apart and (any(inner.training for inner in module.modules()) or not can_rewind(arguments)):
            # A pass apart would leave traces.
            if self._say and self._rank == 0:
                self._say(self._summary(0, "an unknown share of the arithmetic", ["attention", *self._skipped]))
            return self._outermost(module, run, arguments)
        census = self._shared.census = Census(self._model)
        with ExitStack() as exits:
            exits.callback(setattr, self._shared, "census", None)
            if apart:
                exits.callback(remember(arguments, self._devices))
            with census:
                output = self._outermost(module, run, arguments)
        self.unchecked.update(census.shares())
        if self._say and self._rank == 0:
            parts = [f"{name} ({share:.1%})" for name, share in self.unchecked.items()]
            parts += [name for name in (*self._skipped, *self._gaps()) if name not in self.unchecked]
            share = f"{1 - sum(self.unchecked.values()):.1%} of the first pass's matrix arithmetic"
            self._say(self._summary(len(self._idle()), share, parts))
        if not self._defers:
            for outer in self._outer:
                outer.remove()
        return self._outermost(module, run, arguments) if apart else output

    def _idle(self) -> list[str]:
        """They multiply in kernels of their own, or their parent takes their weights and never calls them."""
        return [layer.name for layer in self._layers if isinstance(layer, CheckedCalls) and not layer.products]

    def _gaps(self) -> Iterator[str]:
        """Within the layers that are checked."""
        calling = [layer for layer in self._layers if isinstance(layer, CheckedCalls)]
        yield from self._idle()
        convolutions = (
            layer.module for layer in calling if layer.products and isinstance(layer.module, nn.modules.conv._ConvNd)
        )
        narrow = (one for one in convolutions if not checks_weight_gradient(one.in_channels // one.groups))
        if self._shared.training is not None and any(one.weight.requires_grad for one in narrow):
            yield "the weight gradients of convolutions with one input channel in a group"

    def _summary(self, idle: int, share: str, unchecked: list[str]) -> str:
        text = f"checksums cover {counted(len(self._layers) - idle, 'layer')}, with {share}."
        if offloaded := sum(layer.is_offloaded for layer in self._layers):
            text += f" The weights of {offloaded:,} are offloaded, and are taken for right as they are loaded."
        return f"{text} Unchecked: {listed(unchecked, 5)}." if unchecked else text


class _OuterPass(ReplacedForward):
    def __init__(self, module: nn.Module, protection: Protection) -> None:
        super().__init__(module)
        self._protection, self._state = protection, protection._shared.state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._state.is_open or not self._protection._layers:
            return self.__wrapped__(*args, **kwargs)
        self._state.is_open = True
        try:
            return self._protection._outermost(
                self.module, lambda: self.__wrapped__(*args, **kwargs), [*args, *kwargs.values()]
            )
        finally:
            self._state.is_open = False


def _layers_of(model: nn.Module) -> tuple[dict[str, nn.Module], list[str]]:
    """Those that can be checked, and the names of the others."""
    hidden = compiled_modules(model)
    for module in model.modules():
        # These multiply their layers' weights themselves.
        bypasses = isinstance(module, nn.TransformerEncoderLayer) and not module.training
        if bypasses or isinstance(module, nn.MultiheadAttention):
            hidden.update(module.modules())
    chosen, skipped = {}, []
    for path, module in model.named_modules():
        if not has_products(module):
            continue
        if calls_products(module):
            can_check = has_own_forward(module)
        else:
            home = type(module).forward.__module__
            is_plain = home in ("torch.nn.modules.linear", "transformers.pytorch_utils") and has_own_forward(module)
            # A weight that is computed at each call, or spread over ranks, is not the matrix that is multiplied.
            weight = module._parameters.get("weight")
            is_held = (
                weight is not None
                and "bias" in module._parameters
                and (not is_distributed(weight) or not module._forward_hooks or hasattr(module, "reshard"))
            )
            can_check = is_plain and is_held
        if can_check and module not in hidden:
            chosen[plain_name(path)] = module
        else:
            skipped.append(plain_name(path))
    return chosen, skipped


def can_rewind(arguments: Iterable[Any]) -> bool:
    return all(type(holder).__name__ in _REWINDABLE for argument in arguments for holder in _holders(argument))


def remember(arguments: Iterable[Any], devices: Iterable[torch.device]) -> Callable[[], None]:
    """A cache that grows replaces its tensors, and one of fixed size writes the same places again."""
    on_host, generators = (
        torch.get_rng_state(),
        {one: torch.get_device_module(one).get_rng_state(one) for one in devices},
    )
    holders = [holder for argument in arguments for holder in _holders(argument)]
    saved = [{key: _kept(value) for key, value in vars(holder).items()} for holder in holders]

    def rewind() -> None:
        torch.set_rng_state(on_host)
        for device, state in generators.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for holder, entries in zip(holders, saved, strict=True):
            vars(holder).clear()
            vars(holder).update({key: restore() for key, restore in entries.items()})

    return rewind


def _holders(value: Any) -> list[Any]:
    if not any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__):
        return []
    members = (one for inner in vars(value).values() for one in (inner if isinstance(inner, list) else [inner]))
    return [value, *(holder for member in members for holder in _holders(member))]


def _kept(value: Any) -> Callable[[], Any]:
    if isinstance(value, Tensor) and value.numel() == 1:  # a length, which is counted in place
        count = value.clone()
        return lambda: value.copy_(count)
    if isinstance(value, list | dict):
        members = value.copy()
        return members.copy
    return lambda: value
