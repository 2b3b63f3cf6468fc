"""A linear layer's forward method, with its product checked."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_llmft.abft.census import Census
from lightning_llmft.abft.findings import Check, Detection, PassState, Unread
from lightning_llmft.abft.product import Product, watch_backward
from lightning_llmft.abft.roofline import fastest, intensity, measure_roofline
from lightning_llmft.abft.tables import DTYPES, input_rounding
from lightning_llmft.errors import LLMFTWarning, UnrecoverableFault
from lightning_llmft.measure.scan import checksums
from lightning_llmft.pytorch.offloading import HOOKED_FORWARD
from lightning_llmft.pytorch.products import is_transposed, taps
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
    """

    scheme: str
    always_times: bool
    record: Callable[[Detection], None]
    timed: dict[tuple[object, ...], str] = field(default_factory=dict)
    state: PassState = field(default_factory=PassState)
    training: Unread | None = None
    census: Census | None = None
    expects_edits: bool = False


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
    schemes: The one that it uses for each number of rows that it has seen.
    products: How many it has checked.
    is_offloaded: Whether its weight comes anew for each call. It is checked against that copy, which it must not keep.
    """

    def __init__(self, name: str, module: nn.Module, shared: Shared) -> None:
        super().__init__(module)
        self.name, self._shared = name, shared
        self._is_transposed = is_transposed(module)
        self.schemes: dict[int, str] = {}
        self.products = 0
        self.slack = 1.0
        self._marks: tuple[object, ...] = ()
        self._by_dtype: dict[torch.dtype, Product] = {}
        self._sums: Any = None
        self.is_offloaded = self.has_overflowed = self._has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():  # compiled after it was protected
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        (x,) = args or kwargs.values()
        # Not as attributes, which a module looks up slowly.
        weight: Any = self.module._parameters.get("weight")
        bias = self.module._parameters.get("bias")
        kind = "cpu" if x.is_cpu else x.device.type
        is_autocast = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_autocast else x.dtype
        if type(x) not in _PLAIN or type(weight) not in _PLAIN or dtype not in DTYPES or x.is_nested or x.is_sparse:
            return self._unchecked(x)
        depth = weight.shape[0 if self._is_transposed else 1]
        if not x.numel() or x.shape[-1:] != (depth,) or x.is_cpu != weight.is_cpu:
            return self.__wrapped__(x)  # nothing to check, or the library's own error
        rows = x.numel() // depth
        if (census := self._shared.census) is not None and not census.in_checked_layer:
            census.checked, census.in_checked_layer = census.checked + rows * weight.numel(), True
            try:
                return self(x)
            finally:
                census.in_checked_layer = False
        self.products += 1
        if (training := self._shared.training) is not None:
            return self._train(x, weight, bias, dtype, rows, training)
        product = self.product(dtype, weight, bias)
        if self.is_offloaded:
            self.forget()
        is_plain = not is_autocast and not (
            torch.is_grad_enabled()
            and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
        )
        scheme = (self.schemes.get(rows) or self._choose(product, x, rows)) if is_plain else "global"
        y, excess = self._run(product, scheme, x, rows)
        if type(excess) is not float or excess > self.slack:
            if (unread := self._shared.state.unread) is not None:
                unread.add(Check(self.name, "forward", scheme), excess if self.slack == 1 else excess / self.slack)
            elif (excess := _largest(excess)) > self.slack:
                return self._repair(product, scheme, x, rows, excess)
        return y

    def _unchecked(self, x: Tensor) -> Tensor:
        self._warn(f"{self.name} got a {type(x).__name__} of {x.dtype}, whose product cannot be checked.")
        return self.__wrapped__(x)

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, LLMFTWarning, stacklevel=3)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.T if self._is_transposed else weight

    def product(self, dtype: torch.dtype, weight: Any, bias: Any) -> Product:
        """Kept until PyTorch knows of a change to the weight or the bias."""
        marks: tuple[object, ...] = (weight.data_ptr(), version_of(weight), weight.shape, weight.stride(), weight.dtype)
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            marks += (_updates["all"],)
        if not weight.is_cpu:
            marks += (input_rounding(weight.device),)
        if bias is not None:
            marks += (bias.data_ptr(), version_of(bias))
        if marks != self._marks or (dtype not in self._by_dtype and self._shared.expects_edits):
            self._marks, self._by_dtype, self.schemes = marks, {}, {}
            self._sums = checksums(self._stored())
        elif (known := self._by_dtype.get(dtype)) is not None:
            return known
        else:
            self._require_unchanged()
            self.schemes = {}
        self._by_dtype[dtype] = Product(self._matrix(weight), bias, dtype)
        return self._by_dtype[dtype]

    def forget(self) -> None:
        self._marks, self._by_dtype = (), {}

    def _stored(self) -> dict[str, Any]:
        return {key: tensor for key in ("weight", "bias") if (tensor := getattr(self.module, key)) is not None}

    def _require_unchanged(self) -> None:
        now, before = checksums(self._stored()).result(), self._sums.result()
        for key in (key for key in now if now[key] != before[key]):
            raise UnrecoverableFault(
                f"{f'{self.name}.{key}'.lstrip('.')} has changed in memory, and PyTorch knows of no write to it. Load "
                "the weights again. If your own code changed it, through `.data` or in inference mode, call "
                "`refresh()` on the handle or the MatmulChecker afterwards."
            )

    def _choose(self, product: Product, x: Tensor, rows: int) -> str:
        scheme = self._shared.scheme
        if scheme == "global" or self.is_offloaded or not product.can_fuse(rows):
            scheme = "global"
        elif scheme == "auto":
            share = intensity(rows, product.count, product.depth, product.dtype)
            share /= measure_roofline(x.device, product.dtype).ridge
            scheme = "fused" if share < 1 else "global"
            if self._shared.always_times or 1 / _NEAR_THE_RIDGE < share < _NEAR_THE_RIDGE:
                scheme = self._quicker(product, x, rows)
        if len(self.schemes) < 4096:
            self.schemes[rows] = scheme
        return scheme

    def _quicker(self, product: Product, x: Tensor, rows: int) -> str:
        timed, shape = self._shared.timed, (rows, product.count, product.depth, x.dtype, x.device, self._is_transposed)
        if shape not in timed:
            runs = {
                "global": lambda: product.check(x, self.__wrapped__(x), rows),
                "fused": lambda: product.fused(x, rows),
            }
            timed[shape] = min(runs, key=lambda name: fastest(runs[name], x.device))
        return timed[shape]

    def _run(self, product: Product, scheme: str, x: Tensor, rows: int) -> tuple[Tensor, Tensor | float]:
        tap = taps.get(id(self.module))
        if scheme == "fused" and product.can_fuse(rows):
            return product.fused(x, rows, tap)
        y = self.__wrapped__(x)
        if tap:
            tap("forward", y)
        return y, product.check(x, y, rows)

    def _repair(self, product: Product, scheme: str, x: Tensor, rows: int, first: float) -> Tensor:
        def record(*, repaired: bool) -> None:
            found = Detection(layer=self.name, product="forward", scheme=scheme, excess=first, repaired=repaired)
            self._shared.record(found)

        for attempt in range(1, _MOST_ATTEMPTS):
            y, result = self._run(product, scheme, x, rows)
            if (excess := _largest(result)) <= self.slack:
                record(repaired=True)
                return y
            if attempt == 1:
                try:
                    self._require_unchanged()
                except UnrecoverableFault:
                    if self._shared.expects_edits:
                        self.forget()
                        return self(x)
                    record(repaired=False)
                    raise
                if self._overflows(x, y):
                    self.has_overflowed = True
                    return y
                # The tables may be what was struck.
                self._by_dtype.clear()
                product = self.product(product.dtype, self.module.weight, self.module.bias)
        record(repaired=False)
        if excess > BEYOND_ROUND_OFF:
            raise UnrecoverableFault(
                f"The product of {self.name} was wrong in {_MOST_ATTEMPTS} attempts on {x.device}, by {times(excess)} "
                "what round-off explains, so the fault is persistent.",
                persistent=True,
            )
        self.widen(excess)
        return y

    def widen(self, excess: float) -> None:
        """After a small mismatch that repeats."""
        self.slack = 2 * excess
        message = f"The product of {self.name} is off by {times(excess)} what round-off should explain, every time."
        advice = "Either this device rounds coarsely, or a small fault is stuck. It is allowed twice that from now on."
        warnings.warn(f"{message} {advice}", LLMFTWarning, stacklevel=2)

    @torch.no_grad()
    def _overflows(self, x: Tensor, y: Tensor) -> bool:
        """Whether ``y`` is infinite just where its type cannot hold the true value, as fp16 often cannot."""
        if y.isfinite().all():
            return False
        bias = self._stored().get("bias")
        with torch.autocast(x.device.type, enabled=False):
            true = nn.functional.linear(
                x.float(), self._matrix(self._stored()["weight"]).float(), None if bias is None else bias.float()
            )
        return bool((y.isfinite() | (true.abs() > 0.99 * torch.finfo(y.dtype).max)).all())

    def _train(self, x: Tensor, weight: Any, bias: Any, dtype: torch.dtype, rows: int, unread: Unread) -> Tensor:
        """The tables are made afresh: optimizers and rollbacks write weights in ways that leave no mark."""

        def report(product: str, excess: Tensor | float) -> None:
            self.products += product != "forward"
            excess = excess.amax() if isinstance(excess, Tensor) else excess
            unread.add(Check(self.name, product, "global"), excess if self.slack == 1 else excess / self.slack)

        matrix = self._matrix(weight)
        y, excess = self._run(Product(matrix, bias, dtype), "global", x, rows)
        if dtype == torch.float16 and isinstance(excess, Tensor):
            # An overflow, which some models clamp. If a fault made it, the probes see the infinity.
            excess = excess.masked_fill(y.detach().reshape(rows, -1).isinf().any(1, keepdim=True), 0)
        report("forward", excess)
        if y.requires_grad and not watch_backward(x, matrix, y, report, lambda: taps.get(id(self.module))):
            self._warn(f"The backward products of {self.name} are batched ones here, which are not checked.")
        return y


def _largest(excess: Tensor | float) -> float:
    return float(excess.max()) if isinstance(excess, Tensor) else excess
