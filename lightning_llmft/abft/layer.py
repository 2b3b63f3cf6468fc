"""What all checked layers do: keep their tables, choose a scheme, and repair or report a mismatch."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_llmft.abft import convolution
from lightning_llmft.abft import product as matrix
from lightning_llmft.abft.backends import Excess
from lightning_llmft.abft.census import Census
from lightning_llmft.abft.findings import Check, Detection, PassState, Unread
from lightning_llmft.abft.product import Schemes
from lightning_llmft.abft.roofline import fastest, measure_roofline
from lightning_llmft.errors import LLMFTWarning, UnrecoverableFault
from lightning_llmft.measure.scan import checksums
from lightning_llmft.pytorch.bits import words
from lightning_llmft.pytorch.multiplications import Call, Convolution, on_gradients
from lightning_llmft.pytorch.offloading import HOOKED_FORWARD
from lightning_llmft.pytorch.products import Tap, matrix_size, tap_of
from lightning_llmft.pytorch.writes import version_of
from lightning_llmft.records import BEYOND_ROUND_OFF
from lightning_llmft.text import times

_MOST_ATTEMPTS = 4
# Within this factor, a roofline that was measured in half a second cannot decide.
_NEAR_THE_RIDGE = 3.0
_PLAIN = (Tensor, nn.Parameter)
_updates: Counter[str] = Counter()


@dataclass
class Shared:
    """What the layers of one model have in common.

    Attributes:
        training: Set while an engine will read the results, and run the step again if need be.
        expects_edits: Set between a Trainer's batches, where callbacks swap weights through ``.data``.
        timed: The quicker scheme for each shape, where they are timed.
        say_of_copies: Until it has been said that a layer's tables cannot be kept.
    """

    scheme: str
    always_times: bool
    record: Callable[[Detection], None]
    timed: dict[tuple[object, ...], str] = field(default_factory=dict)
    state: PassState = field(default_factory=PassState)
    training: Unread | None = None
    census: Census | None = None
    expects_edits: bool = False
    say_of_copies: Callable[[str], None] | None = None


@functools.cache
def follow_optimizers() -> None:
    """A fused optimizer writes weights and leaves their versions as they are."""
    register_optimizer_step_post_hook(lambda *_: _updates.update(["all"]))


def _forward_key(module: nn.Module) -> str:
    """Within accelerate's hook, the inputs and the weights are on the device that computes."""
    return HOOKED_FORWARD if HOOKED_FORWARD in vars(module) else "forward"


def forward_of(module: nn.Module) -> Any:
    """What stands in for the method of its class, if anything does."""
    return vars(module).get(_forward_key(module))


def has_own_forward(module: nn.Module) -> bool:
    """A copy of a protected model has it too, as a partial. accelerate keeps it as a bound method."""
    forward = forward_of(module)
    function = forward.func if isinstance(forward, functools.partial) else getattr(forward, "__func__", None)
    return forward is None or function is type(module).forward


class ReplacedForward:
    """Stands in a module's own ``forward``. A copy or a pickle of the model gets the plain method back."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__ = getattr(module, key := _forward_key(module))  # transformers reads the signature
        vars(module)[key] = self

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
        elif vars(self.module).get(HOOKED_FORWARD) is self:
            vars(self.module)[HOOKED_FORWARD] = self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self.module).forward, self.module)


class CheckedLayer(ReplacedForward):
    """Attributes:
    schemes: The one that it uses for each size of input that it has seen.
    products: How many it has checked.
    is_offloaded: Whether its weight comes anew for each call. It is checked against that copy, which it must not keep.
    """

    # Whether a low intensity is enough to choose `fused`, without timing it.
    _TRUSTS_INTENSITY = True

    def __init__(self, name: str, module: nn.Module, shared: Shared) -> None:
        super().__init__(module)
        self.name, self._shared = name, shared
        self.schemes: dict[Any, str] = {}
        self.products = 0
        self.slack = 1.0
        self._marks: tuple[object, ...] = ()
        self._by_dtype: dict[torch.dtype, Any] = {}
        self._sums: Any = None
        self.is_offloaded = self.has_overflowed = self._has_warned = False

    def prepare(self) -> None:
        """Takes the weights as they are now for right."""
        raise NotImplementedError

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, LLMFTWarning, stacklevel=3)

    def _warn_of(self, operand: Tensor) -> None:
        self._warn(f"{self.name} got a {type(operand).__name__} of {operand.dtype}, whose product cannot be checked.")

    def _renew(self, marks: tuple[object, ...]) -> None:
        """Before new tables are made. They hold until ``marks`` change."""
        if marks != self._marks or self._shared.expects_edits:
            self._marks, self._by_dtype, self._sums = marks, {}, checksums(self._stored())
        else:
            self._require_unchanged()
        self.schemes = {}

    def forget(self) -> None:
        self._marks, self._by_dtype = (), {}

    def _stored(self) -> dict[str, Any]:
        return {key: tensor for key, tensor in self.module._parameters.items() if tensor is not None}

    def _require_unchanged(self) -> None:
        if not self._marks:
            return
        now, before = checksums(self._stored()).result(), self._sums.result()
        for key in (key for key in now if now[key] != before[key]):
            raise UnrecoverableFault(
                f"{f'{self.name}.{key}'.lstrip('.')} has changed in memory, and PyTorch knows of no write to it. Load "
                "the weights again. If your own code changed it, through `.data` or in inference mode, call "
                "`refresh()` on the handle or the MatmulChecker afterwards."
            )

    def _choose(self, product: Schemes, x: Any, size: Any, device: torch.device, plain: Callable[[], Tensor]) -> str:
        scheme = self._shared.scheme
        if scheme == "global" or self.is_offloaded or not product.can_fuse(size):
            scheme = "global"
        elif scheme == "auto":
            share = product.intensity(size) / measure_roofline(device, product.dtype).ridge
            scheme = "fused" if share < 1 else "global"
            is_open = share < _NEAR_THE_RIDGE and (share > 1 / _NEAR_THE_RIDGE or not self._TRUSTS_INTENSITY)
            if is_open or self._shared.always_times:
                timed, shape = self._shared.timed, (size, *product.shape)
                if shape not in timed:
                    runs = {"global": lambda: product.check(x, plain(), size), "fused": lambda: product.fused(x, size)}
                    timed[shape] = min(runs, key=lambda name: fastest(runs[name], device))
                scheme = timed[shape]
        if len(self.schemes) < 4096:
            self.schemes[size] = scheme
        return scheme

    def _run(
        self, product: Schemes, scheme: str, x: Any, size: Any, plain: Callable[[Any], Tensor], tap: Tap | None
    ) -> tuple[Tensor, Excess]:
        if scheme == "fused" and product.can_fuse(size):
            if tap is None:
                return product.fused(x, size)
            # Python cannot reach into the kernel, so what the tap does to a first result is repeated inside it.
            clean, _ = product.fused(x, size)
            tap("forward", struck := clean.clone())
            return product.fused(x, size, words(clean) ^ words(struck))
        y = plain(x)
        if tap:
            tap("forward", y)
        return y, product.check(x, y, size)

    def _mismatch(self, scheme: str, excess: Excess) -> float:
        """Nonzero if the product must be repaired now, and not by the pass that it is in."""
        if (unread := self._shared.state.unread) is not None:
            unread.add(Check(self.name, "forward", scheme), excess if self.slack == 1 else excess / self.slack)
            return 0.0
        return largest if (largest := _largest(excess)) > self.slack else 0.0

    def _repair(
        self, scheme: str, first: float, again: Callable[[], tuple[Tensor, Excess]], in_fp32: Callable[[], Tensor]
    ) -> Tensor:
        def record(*, repaired: bool) -> None:
            found = Detection(layer=self.name, product="forward", scheme=scheme, excess=first, repaired=repaired)
            self._shared.record(found)

        for attempt in range(1, _MOST_ATTEMPTS):
            y, result = again()
            if (excess := _largest(result)) <= self.slack:
                record(repaired=True)
                return y
            if attempt == 1:
                try:
                    self._require_unchanged()
                except UnrecoverableFault:
                    if not self._shared.expects_edits:
                        record(repaired=False)
                        raise
                    self.forget()
                    y, result = again()
                    return (
                        y
                        if (excess := _largest(result)) <= self.slack
                        else self._repair(scheme, excess, again, in_fp32)
                    )
                if _overflows(y, in_fp32):
                    self.has_overflowed = True
                    return y
                self._by_dtype.clear()  # the tables may be what was struck
        record(repaired=False)
        if excess > BEYOND_ROUND_OFF:
            raise UnrecoverableFault(
                f"The product of {self.name or 'the layer'} was wrong in {_MOST_ATTEMPTS} attempts on {y.device}, "
                f"by {times(excess)} what round-off explains, so the fault is persistent.",
                persistent=True,
            )
        self.widen(excess)
        return y

    def widen(self, excess: float) -> None:
        """After a small mismatch that repeats."""
        self.slack, name = 2 * excess, self.name or "the layer"
        message = f"The product of {name} is off by {times(excess)} what round-off should explain, every time."
        advice = "Either this device rounds coarsely, or a small fault is stuck. It is allowed twice that from now on."
        warnings.warn(f"{message} {advice}", LLMFTWarning, stacklevel=2)

    def _train(self, call: Call, y: Tensor, unread: Unread) -> Tensor:
        """The tables are made afresh: optimizers and rollbacks write weights in ways that leave no mark."""
        size = matrix_size(call.weight.shape)
        kind: Any = convolution if isinstance(call, Convolution) else matrix

        def report(product: str, excess: Excess) -> None:
            excess = excess.amax() if isinstance(excess, Tensor) and excess.numel() > 1 else excess
            unread.add(Check(self.name, product, "global"), excess if self.slack == 1 else excess / self.slack)

        if tap := tap_of(self.module, size):
            tap("forward", y)
        # Some models clamp an overflow. If a fault made it, the probes see the infinity.
        report("forward", kind.forward_check(call, y, may_overflow=y.dtype == torch.float16))
        if not y.requires_grad:
            return y
        check = kind.backward_check(call, y.dtype)

        def on_gradient(product: str, result: Tensor, gradient: Tensor) -> None:
            if strike := tap_of(self.module, size):
                strike(product, result)
            if (excess := check(product, result, gradient)) is not None:
                self.products += 1
                report(product, excess)

        if not on_gradients(call, y, on_gradient):
            self._warn(f"The backward products of {self.name} are batched ones here, which are not checked.")
        return y


def marks_of(tensors: Iterable[Any]) -> tuple[object, ...]:
    """They change when PyTorch knows of a change to one of ``tensors``."""
    marks: tuple[object, ...] = ()
    for tensor in tensors:
        if tensor is not None:
            marks += (tensor.data_ptr(), version_of(tensor), tensor.shape, tensor.stride(), tensor.dtype)
            if tensor.requires_grad:
                marks += (_updates["all"],)
    return marks


def is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and not (tensor.is_nested or tensor.is_sparse)


@torch.no_grad()
def _overflows(y: Tensor, in_fp32: Callable[[], Tensor]) -> bool:
    """Whether ``y`` is infinite just where its type cannot hold the true value, as fp16 often cannot."""
    if y.isfinite().all():
        return False
    with torch.autocast(y.device.type, enabled=False):
        return bool((y.isfinite() | (in_fp32().abs() > 0.99 * torch.finfo(y.dtype).max)).all())


def _largest(excess: Excess) -> float:
    return float(excess.max()) if isinstance(excess, Tensor) else excess
