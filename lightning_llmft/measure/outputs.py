"""The largest magnitude of each layer's output, from hooks that do little more than keep a reference."""

import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_llmft.measure import scan
from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.stats import Series
from lightning_llmft.pytorch.modules import compiled_modules, main_output, plain_name
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import Contents, version_of

# A type's lowest value masks a position, as minus infinity does. A flip hardly ever leads exactly there.
_MASKS = np.array([torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)])
# In elements. A larger output is reduced at once: holding it would cost a device memory, and a CPU its cache.
_LARGEST_HELD, _MOST_HELD = 1 << 16, 1 << 20
_PEAKS = scan.Scan(peaks=True)
_is_transformed = torch._C._are_functorch_transforms_active


class OutputProbes:
    """Hooks are on the model only between ``attach`` and ``detach``, so validation never meets them. A copy or a
    pickle that is made in between leaves them out.

    Attributes:
        names: Of the layers that are probed.
        unprobed: How many are not, because they are compiled or fused.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._key = RemovableHandle(OrderedDict()).id
        self.names: list[str] = []
        self.unprobed = 0
        self._index: TensorIndex | None = None
        self._modes = Contents()
        self._hooks: list[tuple[Any, dict[str, Any], Callable[..., None], Callable[..., Any]]] = []
        self._attached = self._hooks
        self._calls: list[str] = []
        self._held: list[Tensor] = []
        self._held_elements = 0
        self._scans: list[Pending[scan.Rows]] = []
        self._last_large: tuple[Callable[[], Tensor | None], int, Tensor] | None = None
        self._grouping: tuple[list[str], tuple[str, ...], np.ndarray, np.ndarray] | None = None

    def find_layers(self, index: TensorIndex) -> None:
        if index is self._index and self._modes.are_same():
            return
        self._index, self._modes = index, Contents()
        # A probe inside compiled code, or inside a frozen encoder layer with its fused fast path, changes
        # which kernels run, and with them the bits.
        hidden = compiled_modules(self._model)
        for module in index.modules:
            is_fusable = isinstance(module, nn.TransformerEncoderLayer)
            if (is_fusable and not module.training) or isinstance(module, torch.jit.ScriptModule):
                hidden.update(module.modules())
            if module._modules:
                self._modes.add_entries(vars(module), ["_compiled_call_impl", "forward", *["training"] * is_fusable])
        covered = {part for module in index.modules for part in _parts_of_adapter(module)}
        # Blocks too: a norm turns a huge value in the residual stream into zeros, which no leaf would show.
        layers = [
            (plain_name(name), module)
            for name, module in self._model.named_modules()
            if type(module).forward is not nn.Module.forward
            and not isinstance(module, Metric)
            and module not in covered
        ]
        probed = [(name, module) for name, module in layers if name and module not in hidden]
        self.names, self.unprobed = [name for name, _ in probed], sum(module in hidden for _, module in layers)
        self._hooks = []
        for name, module in probed:
            table = module._forward_hooks
            # A held output keeps its graph alive, so none is held past the end of the network.
            is_outermost = bool(module._modules) and 2 * sum(1 for _ in module.modules()) > len(index.modules)
            probe = self._probe(name, module, is_outermost)
            self._hooks.append((table, vars(table), probe, functools.partial(self._without_probe, table)))

    def _probe(self, name: str, layer: nn.Module, is_outermost: bool) -> Callable[..., None]:
        def probe(module: nn.Module, _: Any, output: Any) -> None:
            # A shallow copy that was made during the pass has the hook too.
            if is_compiling() or module is not layer or _is_transformed():
                return
            if type(output) is not Tensor and (output := main_output(output)) is not None:
                output = local(output)
            if output is not None and not output.is_nested and (count := output.numel()):
                if count > _LARGEST_HELD:
                    output, count = self._reduced(output), 1
                self._calls.append(name)
                self._held.append(output)
                self._held_elements += count
            if is_outermost or self._held_elements > _MOST_HELD:
                self._scan_held()

        return probe

    def _reduced(self, output: Tensor) -> Tensor:
        # A block often returns its last layer's output, which need not be read twice.
        last, version = self._last_large, version_of(output)
        if last and last[0]() is output and last[1] == version:
            return last[2]
        if not output.is_floating_point() or output.element_size() == 1 or output.layout != torch.strided:
            peak = torch.zeros((), dtype=torch.int32, device="cpu")  # not measurable
        elif scan.on_host(output.device):
            peak = torch.from_numpy(_PEAKS([output]).result().peaks)
        else:
            with torch.no_grad():
                peak = torch.linalg.vector_norm(output, math.inf)
        self._last_large = weakref.ref(output), version, peak
        return peak

    def _scan_held(self) -> None:
        if self._held:
            self._scans.append(_PEAKS(self._held))
            self._held, self._held_elements = [], 0

    def attach(self) -> None:
        # Straight into the tables, since a handle for each layer and pass costs more than a small layer's probe.
        self._attached, key = self._hooks, self._key
        for table, attributes, probe, reduce in self._attached:
            table[key] = probe
            attributes["__reduce_ex__"] = reduce

    def _without_probe(self, hooks: dict[int, Any], _: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter([item for item in hooks.items() if item[0] != self._key])

    def detach(self) -> None:
        for table, attributes, _, _ in self._attached:
            table.pop(self._key, None)
            attributes.pop("__reduce_ex__", None)
        self._attached = []
        self._scan_held()

    def clear(self) -> None:
        self._calls, self._held, self._held_elements, self._scans, self._last_large = [], [], 0, [], None

    def read(self) -> Series:
        """Over all calls since ``clear``, in the order of each layer's first."""
        self._scan_held()
        scans, calls = [pending.result() for pending in self._scans], self._calls
        if not scans:
            return Series((), np.zeros(0))
        peaks, measurable = np.concatenate([rows.peaks for rows in scans]), [rows.measurable for rows in scans]
        if not all(map(np.all, measurable)):
            kept = np.flatnonzero(np.concatenate(measurable))
            peaks, calls = peaks[kept], [calls[at] for at in kept]
        if self._grouping is None or self._grouping[0] != calls:
            names = {name: place for place, name in enumerate(dict.fromkeys(calls))}
            places = np.array([names[name] for name in calls], dtype=np.intp)
            order = np.argsort(places, kind="stable")
            self._grouping = calls.copy(), tuple(names), order, np.searchsorted(places[order], np.arange(len(names)))
        _, layers, order, starts = self._grouping
        peaks[(peaks[:, None] == _MASKS).any(axis=1)] = math.inf
        return Series(layers, np.maximum.reduceat(peaks[order], starts) if layers else peaks)


def _parts_of_adapter(module: nn.Module) -> list[nn.Module]:
    """What a LoRA layer of PEFT's need not have probed. Probing it all would read four times the bytes.

    The layer's output is the sum of the base's and B's, and what leaves the dropout shows in A's, which is narrow.
    """
    base, b, dropout = (module._modules.get(name) for name in ("base_layer", "lora_B", "lora_dropout"))
    return [] if base is None or b is None or dropout is None else [base, *b.children(), *dropout.children()]
