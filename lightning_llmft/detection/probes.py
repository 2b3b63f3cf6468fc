"""Magnitudes of the loss, gradients, layer outputs and state, measured without waiting for the device."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_llmft.core.bits import real_values
from lightning_llmft.core.compiled import compiled_modules
from lightning_llmft.core.outputs import main_output
from lightning_llmft.core.pending import scalars
from lightning_llmft.core.state import Slot, plain_name, version_of

# A type's lowest value masks a position, as minus infinity does. A flip hardly ever leads exactly there.
_MASKS = {torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
# BLAS counts elements in 32 bits.
_LONGEST_DOT = 2**30


class Series(NamedTuple):
    """One statistic of many tensors."""

    names: tuple[str, ...]
    values: np.ndarray

    def by_name(self) -> dict[str, float]:
        return dict(zip(self.names, self.values.tolist(), strict=True))


# Series by the name of their statistic.
Sizes = dict[str, Series]


@dataclass(frozen=True)
class Reading:
    """What one forward and backward pass over a window measured. Gradients are unscaled.

    Attributes:
        slopes: ⟨gradient, weight⟩ of each tensor: how the loss would change if that tensor were scaled.
    """

    losses: list[float]
    sizes: Sizes
    slopes: Series
    loss_scale: float | None

    @property
    def loss(self) -> float | None:
        return sum(self.losses) / len(self.losses) if self.losses else None

    @property
    def loss_is_finite(self) -> bool:
        return all(map(math.isfinite, self.losses))

    @property
    def non_finite_gradients(self) -> list[str]:
        names, values = self.sizes["grad_max"]
        return [names[index] for index in np.flatnonzero(~np.isfinite(values))]

    @property
    def is_finite(self) -> bool:
        return self.loss_is_finite and not self.non_finite_gradients

    @property
    def is_overflow(self) -> bool:
        """Whether this is what a loss scaler provokes on purpose. Below a scale of 1 nothing is provoked."""
        scaled = self.loss_scale is not None and self.loss_scale > 1
        return scaled and self.loss_is_finite and not self.is_finite


def _extremes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Two numbers a tensor, whose larger magnitude is the tensor's."""
    if len(tensors) > 1 and tensors[0].is_cuda:
        return [value for largest in torch._foreach_norm(list(tensors), math.inf) for value in (largest, largest)]
    # On CPUs the infinity norm takes ten times as long.
    return [value for tensor in tensors for value in torch.aminmax(tensor)]


def _largest(extremes: Sequence[float]) -> np.ndarray:
    return np.abs(np.array(extremes, dtype=np.float64)).reshape(-1, 2).max(axis=1)


def _measurable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    values = {name: real_values(tensor) for name, tensor in tensors.items()}
    return {
        name: value
        for name, value in values.items()
        if value.is_floating_point() and value.element_size() > 1 and value.numel()
    }


def _slope(weight: Tensor) -> Tensor:
    gradient, weight = cast(Tensor, weight.grad).detach(), weight.detach()
    if gradient.layout != torch.strided:
        sparse = gradient.to_sparse_coo().coalesce()
        gradient, weight = sparse.values(), weight.to_dense()[tuple(sparse.indices())]
    left, right = (real_values(tensor).reshape(-1) for tensor in (gradient, weight.to(gradient.dtype)))
    if len(left) <= _LONGEST_DOT:
        return torch.dot(left, right)
    return torch.stack(list(map(torch.dot, left.split(_LONGEST_DOT), right.split(_LONGEST_DOT)))).sum()


def measure_state(slots: Mapping[str, Slot]) -> Callable[[], Sizes]:
    """Largest magnitudes of the given weights and optimizer tensors. Call the result to read them."""
    groups = {
        statistic: _measurable(
            {
                name: slot.tensor
                for name, slot in slots.items()
                if slot.kind == kind and (kind == "parameter" or slot.tensor.dim())  # step counters say nothing
            }
        )
        for statistic, kind in (("weight_max", "parameter"), ("moment_max", "optimizer"))
    }
    pending = {
        statistic: (tuple(tensors), scalars(_extremes(list(tensors.values())))) for statistic, tensors in groups.items()
    }
    return lambda: {name: Series(names, _largest(values.result())) for name, (names, values) in pending.items()}


class Probes:
    """Watches layer outputs while a micro-batch runs, and reads a whole window in one transfer.

    Hooks are on the model only between ``attach`` and ``detach``, so validation, copies and checkpoints
    never meet them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._handles: list[RemovableHandle] = []
        self._outputs: list[tuple[str, Sequence[Tensor]]] = []
        self._latest: tuple[Callable[[], Tensor | None], int] = (lambda: None, 0)
        self._losses: list[Tensor] = []
        self.layers: dict[nn.Module, str] = {}
        self.unprobed = 0
        self.find_layers()

    def find_layers(self) -> None:
        # A probe inside compiled code, or inside a frozen encoder layer with its fused fast path, changes
        # which kernels run, and with them the bits.
        hidden = compiled_modules(self._model)
        for module in self._model.modules():
            fused = isinstance(module, nn.TransformerEncoderLayer) and not module.training
            if fused or isinstance(module, torch.jit.ScriptModule):
                hidden.update(module.modules())
        # Blocks too: a norm turns a huge value in the residual stream into zeros, which no leaf would show.
        layers = {
            module: plain_name(name)
            for name, module in self._model.named_modules()
            if type(module).forward is not nn.Module.forward
        }
        self.layers = {module: name for module, name in layers.items() if name and module not in hidden}
        self.unprobed = len(hidden.intersection(layers))

    def clear(self) -> None:
        self._outputs, self._losses = [], []

    def attach(self) -> None:
        def probe(module: nn.Module, _: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                self._note_output(module, output)

        if not self._handles:
            self._handles = [module.register_forward_hook(probe) for module in self.layers]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _note_output(self, module: nn.Module, output: Any) -> None:
        tensor = main_output(output)
        if tensor is None or module not in self.layers or tensor.is_nested or tensor.layout != torch.strided:
            return
        if tensor.numel() and tensor.element_size() > 1 and not torch._C._are_functorch_transforms_active():
            # A block often returns its last layer's output, which need not be read twice.
            version = version_of(tensor)
            repeated = self._outputs and self._latest[0]() is tensor and self._latest[1] == version
            extremes = self._outputs[-1][1] if repeated else torch.aminmax(tensor.detach())
            self._outputs.append((self.layers[module], extremes))
            self._latest = weakref.ref(tensor), version

    def note_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._losses.append(loss.detach().sum())

    def read(self, weights: Mapping[str, Tensor], loss_scale: Tensor | None) -> Reading:
        """The step's one host sync."""
        dense = _measurable({name: weight.grad for name, weight in weights.items() if weight.grad is not None})
        tensors = list(dense.values())
        # Half-precision norms would overflow.
        wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        norms = torch._foreach_norm(tensors, 2, dtype=torch.float64 if wide else torch.float32) if tensors else []
        outputs = [value for _, extremes in self._outputs for value in extremes]
        dots = [_slope(weights[name]) for name in dense]
        parts = [self._losses, [] if loss_scale is None else [loss_scale], norms, _extremes(tensors), dots, outputs]
        numbers = iter(scalars([value for part in parts for value in part]).result())
        losses, scale, norm, gradient, dot, output = ([next(numbers) for _ in part] for part in parts)

        layers: dict[str, float] = {}
        for (name, _), size in zip(self._outputs, _largest(output).tolist(), strict=True):
            value = math.inf if size in _MASKS else size
            layers[name] = value if math.isnan(value) else max(layers.get(name, 0.0), value)
        names, largest = tuple(dense), _largest(gradient)
        with np.errstate(all="ignore"):
            # A norm overflows fp32 long before its elements do; the largest element is then close enough.
            lengths = np.where(np.isinf(norm), largest, norm)
            divisor = scale[0] if scale else 1.0
            lengths, largest, slopes = (values / divisor for values in (lengths, largest, np.array(dot)))
            sizes = {
                "loss": Series(("loss",) if losses else (), np.abs([np.mean(losses)] if losses else [])),
                "total_norm": Series(("all parameters",), np.array([np.linalg.norm(lengths)])),
                "grad_norm": Series(names, lengths),
                "grad_max": Series(names, largest),
                "output_max": Series(tuple(layers), np.array(list(layers.values()))),
            }
        return Reading(losses, sizes, Series(names, slopes), scale[0] if scale else None)
