"""Magnitudes of the loss, gradients, layer outputs and state, measured without waiting for the device."""

import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_llmft.detection.measures import extremes, gradient_measures, largest, measurable
from lightning_llmft.detection.own_gradients import OwnGradients
from lightning_llmft.measure.garbage import without_collections
from lightning_llmft.measure.pending import Pending, scalars
from lightning_llmft.measure.stats import REDUCED, Series, Sizes, StepStats
from lightning_llmft.pytorch.modules import compiled_modules, main_output, plain_name
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.state import Slot, version_of
from lightning_llmft.records import Mismatch

# A type's lowest value masks a position, as minus infinity does. A flip hardly ever leads exactly there.
_MASKS = {torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


class ProductChecks(Protocol):
    """Checks of the matrix products in a pass."""

    def attach(self) -> None: ...

    def detach(self) -> None: ...

    def clear(self) -> None: ...

    def take(self) -> Pending[list[Mismatch]]: ...

    def note(self, mismatches: list[Mismatch]) -> None:
        """These are no overflows."""

    def allow(self, mismatches: list[Mismatch]) -> None:
        """These are small, and repeat."""


def measure_state(slots: Mapping[str, Slot], known: Mapping[str, Tensor]) -> Callable[[], Sizes]:
    """Largest magnitudes of the given weights and optimizer tensors, if not ``known``. Call the result to read them."""
    groups = {
        statistic: measurable(
            {
                name: known.get(name, slot.tensor)
                for name, slot in slots.items()
                if slot.kind == kind and (kind == "parameter" or slot.tensor.dim())  # step counters say nothing
            }
        )
        for statistic, kind in (("weight_max", "parameter"), ("moment_max", "optimizer"))
    }
    pending = {
        statistic: (tuple(tensors), scalars(extremes(list(tensors.values())))) for statistic, tensors in groups.items()
    }
    return lambda: {name: Series(names, largest(values.result())) for name, (names, values) in pending.items()}


def _parts_of_adapter(module: nn.Module) -> list[nn.Module]:
    """What a LoRA layer of PEFT's need not have probed. Probing it all would read four times the bytes.

    The layer's output is the sum of the base's and B's, and what leaves the dropout shows in A's, which is narrow.
    """
    base, b, dropout = (module._modules.get(name) for name in ("base_layer", "lora_B", "lora_dropout"))
    return [] if base is None or b is None or dropout is None else [base, *b.children(), *dropout.children()]


class Probes:
    """Watches layer outputs while a micro-batch runs, and reads a whole window in one transfer.

    Hooks are on the model only between ``attach`` and ``detach``, so validation never meets them. A copy or a
    pickle that is made in between leaves them out.
    """

    def __init__(self, model: nn.Module, parallelism: Parallelism, products: ProductChecks | None = None) -> None:
        self._model = model
        self.own = OwnGradients(parallelism) if parallelism.reduces_gradients else None
        self.products = products
        self._helpers = [helper for helper in (self.own, products) if helper]
        self._key = RemovableHandle(OrderedDict()).id
        self._attached: list[tuple[Any, Callable[..., None]]] = []
        self._outputs: list[tuple[str, Sequence[Tensor]]] = []
        self._latest: tuple[Callable[[], Tensor | None], int] = (lambda: None, 0)
        self._losses: list[Tensor] = []
        self.layers: list[tuple[str, nn.Module]] = []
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
        covered = {part for module in self._model.modules() for part in _parts_of_adapter(module)}
        # Blocks too: a norm turns a huge value in the residual stream into zeros, which no leaf would show.
        layers = [
            (plain_name(name), module)
            for name, module in self._model.named_modules()
            if type(module).forward is not nn.Module.forward
            and not isinstance(module, Metric)
            and module not in covered
        ]
        self.layers = [(name, module) for name, module in layers if name and module not in hidden]
        self._probes = [(module._forward_hooks, self._probe_of(name, module)) for name, module in self.layers]
        self.unprobed = sum(module in hidden for _, module in layers)

    def clear(self) -> None:
        self._outputs, self._losses = [], []
        for helper in self._helpers:
            helper.clear()

    def _probe_of(self, name: str, layer: nn.Module) -> Callable[..., None]:
        def probe(module: nn.Module, _: Any, output: Any) -> None:
            # A shallow copy that was made during the pass has the hook too.
            if not torch.compiler.is_compiling() and module is layer:
                self._note_output(name, output)

        return probe

    def attach(self) -> None:
        # Straight into the tables, since a handle for each layer and pass costs more than a small layer's probe.
        self._attached = self._attached or self._probes
        for hooks, probe in self._attached:
            hooks[self._key] = probe
            vars(hooks)["__reduce_ex__"] = functools.partial(self._without_probe, hooks)
        for helper in self._helpers:
            helper.attach()

    def _without_probe(self, hooks: dict[int, Any], _: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter([item for item in hooks.items() if item[0] != self._key])

    def detach(self) -> None:
        for hooks, _ in self._attached:
            hooks.pop(self._key, None)
            vars(hooks).pop("__reduce_ex__", None)
        self._attached = []
        for helper in self._helpers:
            helper.detach()

    def _note_output(self, name: str, output: Any) -> None:
        tensor = main_output(output)
        if tensor is None or tensor.is_nested or tensor.layout != torch.strided:
            return
        tensor = local(tensor)
        if tensor.numel() and tensor.element_size() > 1 and not torch._C._are_functorch_transforms_active():
            # A block often returns its last layer's output, which need not be read twice.
            version = version_of(tensor)
            repeated = self._outputs and self._latest[0]() is tensor and self._latest[1] == version
            pair = self._outputs[-1][1] if repeated else torch.aminmax(tensor.detach())
            self._outputs.append((name, pair))
            self._latest = weakref.ref(tensor), version

    def note_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._losses.append(local(loss).detach().sum())

    @without_collections()
    def read(self, weights: Mapping[str, Tensor], loss_scale: Tensor | None) -> StepStats:
        """The step's one host sync."""
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        dense = measurable(gradients)
        own = self.own.measured if self.own else []
        arrivals = tuple(dict.fromkeys(name for name, _ in own))
        arrived = set(arrivals)
        # No hook runs inside some compiled code. Such gradients are measured as the reduce left them.
        rest = dense if not own else {name: dense[name] for name in dense if name not in arrived}
        parts = [
            self._losses,
            [] if loss_scale is None else [loss_scale],
            *gradient_measures(dense, {name: (weights[name], gradients[name]) for name in rest}),
            [value for _, values in own for value in values],
            [value for _, pair in self._outputs for value in pair],
        ]
        checks = self.products.take() if self.products else None
        numbers = iter(scalars([value for part in parts for value in part]).result())
        losses, scale, norms, pairs, dots, own_numbers, outputs = ([next(numbers) for _ in part] for part in parts)

        layers: dict[str, float] = {}
        for (name, _), size in zip(self._outputs, largest(outputs).tolist(), strict=True):
            value = math.inf if size in _MASKS else size
            layers[name] = value if math.isnan(value) else max(layers.get(name, 0.0), value)
        applied = Series(tuple(dense), largest(pairs))
        with np.errstate(all="ignore"):
            peak_of = applied.by_name()
            names, table = applied.names, np.array([norms, [peak_of[name] for name in rest], dots])
            if own:
                names, table = _merged([*rest, *(name for name, _ in own)], table, own_numbers)
            # A norm overflows fp32 long before its elements do; the largest element is then close enough.
            table[0] = np.where(np.isinf(table[0]), table[1], table[0])
            divisor = scale[0] if scale else 1.0
            lengths, peaks, slopes = table / divisor
            sizes = {
                "loss": Series(("loss",) if losses else (), np.abs([np.mean(losses)] if losses else [])),
                "total_norm": Series(("all parameters",), np.array([np.linalg.norm(lengths)])),
                "grad_norm": Series(names, lengths),
                "grad_max": Series(names, peaks),
                "output_max": Series(tuple(layers), np.array(list(layers.values()))),
            }
            if self.own:
                sizes[REDUCED] = Series(applied.names, applied.values / divisor)
        own_sums = [pending.result() for pending in self.own.sums] if self.own and self.own.thorough else None
        mismatches = tuple(checks.result()) if checks else ()
        reading = StepStats(
            losses, sizes, Series(names, slopes), scale[0] if scale else None, arrivals, own_sums, mismatches
        )
        if self.products and not reading.is_overflow:
            self.products.note(list(mismatches))
        return reading


def _merged(names: list[str], table: np.ndarray, own_numbers: list[float]) -> tuple[tuple[str, ...], np.ndarray]:
    """One norm, peak and slope for each name, from those of every micro-batch. Sums of slopes keep their laws."""
    own = np.reshape(own_numbers, (-1, 4))
    rows = np.concatenate([table, [own[:, 0], largest(own[:, 1:3]), own[:, 3]]], axis=1)
    unique, columns = np.unique(names, return_inverse=True)
    merged = np.zeros((3, len(unique)))
    for combine, result, row in zip((np.maximum, np.maximum, np.add), merged, rows, strict=True):
        combine.at(result, columns, row)
    return tuple(unique.tolist()), merged
