"""The largest magnitude of each layer's output, from probes that do little more than keep a reference."""

import math
import weakref
from collections.abc import Callable
from threading import get_ident
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_compiling, is_dynamo_compiling
from torchmetrics import Metric

from lightning_llmft.measure import scan
from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.measure.passes import UNMEASURABLE, Layer, RegionPass
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.stats import Series
from lightning_llmft.pytorch.modules import compiled_modules, main_output, plain_name
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import Contents, version_of, versions_of

# A type's lowest value masks a position, as minus infinity does. A flip hardly ever leads exactly there.
_MASKS = np.array([torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)])
# In elements. A larger output is reduced at once: holding it would cost a device memory, and a CPU its cache.
_LARGEST_HELD, _MOST_HELD = 1 << 16, 1 << 20
_PEAKS = scan.Scan(peaks=True)
_is_transformed = torch._C._are_functorch_transforms_active
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
# A module calls what it finds here in place of its `_call_impl`. A forward hook would send every call down that
# method's slow path, which adds a twentieth to a host-bound step. Copies and pickles leave this attribute out.
_CALL = "_compiled_call_impl"
# Held in place of an output whose peak is known already.
_KNOWN = torch.zeros((), device="cpu")


class OutputProbes:
    """Probes are on the model only between ``attach`` and ``detach``, so validation never meets them.

    Attributes:
        names: Of the layers that are probed.
        unprobed: How many are not, because they are compiled or fused.
        running: By thread, the pass over a checkpointed region that takes the outputs.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.names: list[str] = []
        self.unprobed = 0
        self.running: dict[int, RegionPass] = {}
        self._index: TensorIndex | None = None
        self._modes = Contents()
        self._probes: list[tuple[dict[str, Any], MethodType]] = []
        self._attached = self._probes
        self._known_peaks: dict[int, float] = {}
        self._on_trial: list[tuple[Layer, Tensor, int]] = []
        self._calls: list[str] = []
        self._held: list[Tensor] = []
        self._versions: list[int] = []
        self._layers: dict[str, Layer] = {}
        self._room = _MOST_HELD
        self._scans: list[Pending[scan.Rows]] = []
        self._adopted: list[tuple[int, list[str], Pending[scan.Rows]]] = []
        self._last_large: tuple[Callable[[], Tensor | None], int, Tensor | float] | None = None
        self._grouping: tuple[list[str], tuple[str, ...], np.ndarray, np.ndarray] | None = None

    def find_layers(self, index: TensorIndex) -> None:
        if index is self._index and self._modes.are_same():
            return
        self._index, self._modes = index, Contents()
        # A probe inside compiled code, or inside a frozen encoder layer with its fused fast path, changes
        # which kernels run, and with them the bits.
        hidden, modules = compiled_modules(self._model), list(self._model.modules())
        for module in modules:
            is_fusable = isinstance(module, nn.TransformerEncoderLayer)
            if (is_fusable and not module.training) or isinstance(module, torch.jit.ScriptModule):
                hidden.update(module.modules())
            if module._modules:
                self._modes.add_entries(vars(module), [_CALL, "forward", *["training"] * is_fusable])
        covered = {part for module in modules for part in _parts_of_adapter(module)}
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
        self._probes, self._layers = [], {}
        for name, module in probed:
            # A held output keeps its graph alive, so none is held past the end of the network.
            is_outermost = bool(module._modules) and 2 * sum(1 for _ in module.modules()) > len(modules)
            self._add_probe(Layer(name, module, is_outermost))

    def probe_base_of(self, adapter: Layer) -> None:
        """From the next pass on. For an adapter that ends a region, whose own output no second pass reaches."""
        if (parts := _parts_of_adapter(adapter.module)) and (name := f"{adapter.name}.base_layer") not in self._layers:
            self._add_probe(Layer(name, parts[0]))

    def _add_probe(self, layer: Layer) -> None:
        self._layers[layer.name] = layer
        self._probes.append((vars(layer.module), self._probed_call(layer)))

    def _probed_call(self, layer: Layer) -> MethodType:
        original, running = layer.module, self.running

        # A bound method of this name, so that a class which copies or pickles it all the same gets its own.
        def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is not original or is_dynamo_compiling():
                return module._call_impl(*args, **kwargs)
            if running and (region := running.get(get_ident())):
                return region.call(layer, args, kwargs)
            output = module._call_impl(*args, **kwargs)
            # The usual case makes no further call: between two layers every cache is cold.
            is_plain = layer.can_wait and type(output) is Tensor
            if is_plain and 0 < (count := output.numel()) <= _LARGEST_HELD and count < self._room:
                try:
                    self._versions.append(output._version)
                except RuntimeError:  # made in inference mode
                    self._versions.append(0)
                self._calls.append(layer.name)
                self._held.append(output)
                self._room -= count
            else:
                self.measure(layer, output)
            return output

        skip_code(_call_impl.__code__)  # after a graph break, torch.compile must start at `forward`, as without us
        return MethodType(_call_impl, original)

    def measure(self, layer: Layer, output: Any) -> None:
        if is_compiling() or _is_transformed():
            return
        if type(output) is not Tensor and (output := main_output(output)) is not None:
            output = local(output)
        if output is not None and not output.is_nested and (count := output.numel()):
            if count > _LARGEST_HELD or not (layer.can_wait or layer.is_outermost):
                if count <= _LARGEST_HELD and layer.can_wait is None:
                    self._on_trial.append((layer, output.detach(), version_of(output)))
                output, count = self._reduced(output), 1
            self._calls.append(layer.name)
            self._held.append(output)
            self._versions.append(version_of(output))
            self._room -= count
        if layer.is_outermost or self._room <= 0:
            self._scan_held()

    def _reduced(self, output: Tensor) -> Tensor:
        # A block often returns its last layer's output, which need not be read twice.
        last, version = self._last_large, version_of(output)
        if not (last and last[0]() is output and last[1] == version):
            last = self._last_large = weakref.ref(output), version, _peak(output)
        if isinstance(last[2], Tensor):
            return last[2]
        self._known_peaks[len(self._calls)] = last[2]
        return _KNOWN

    def _scan_held(self) -> None:
        if held := self._held:
            if versions_of(held) != self._versions:
                self._drop_overwritten()
            if any(map(_is_wrapped, held)):
                held = [UNMEASURABLE if _is_wrapped(output) else output for output in held]
            self._scans.append(_PEAKS(held))
            self._held, self._versions, self._room = [], [], _MOST_HELD

    def _drop_overwritten(self) -> None:
        """Their peaks are lost for this pass. From now on these layers are measured at once."""
        for at, name in enumerate(self._calls[-len(self._held) :]):
            if version_of(self._held[at]) != self._versions[at]:
                self._held[at] = UNMEASURABLE
                if layer := self._layers.get(name):
                    layer.can_wait = False

    def adopt(self, names: list[str], rows: Pending[scan.Rows]) -> None:
        """A region's scan, whose first rows are these layers' outputs."""
        self._adopted.append((len(self._calls), names, rows))

    def _with_adopted(self, peaks: np.ndarray, measurable: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
        calls = self._calls.copy()
        for place, names, _ in reversed(self._adopted):
            calls[place:place] = names
        places = np.repeat([place for place, _, _ in self._adopted], [len(names) for _, names, _ in self._adopted])
        parts = [(pending.result(), len(names)) for _, names, pending in self._adopted]
        peaks = np.insert(peaks, places, np.concatenate([rows.peaks[:count] for rows, count in parts]))
        measurable = np.insert(measurable, places, np.concatenate([rows.measurable[:count] for rows, count in parts]))
        return calls, peaks, measurable

    def attach(self) -> None:
        self._attached = self._probes
        for attributes, call in self._attached:
            if attributes.get(_CALL) is None:
                attributes[_CALL] = call

    def detach(self) -> None:
        for attributes, call in self._attached:
            if attributes.get(_CALL) is call:  # unless the pass has compiled the module
                del attributes[_CALL]
        for layer, output, version in self._on_trial:
            layer.can_wait = layer.can_wait is not False and version_of(output) == version
        self._attached, self._on_trial = [], []
        self._scan_held()

    def clear(self) -> None:
        self._calls, self._held, self._room, self._scans, self._last_large = [], [], _MOST_HELD, [], None
        self._known_peaks, self._versions, self._adopted = {}, [], []

    def read(self) -> Series:
        """Over all calls since ``clear``, in the order of each layer's first."""
        self._scan_held()
        if not (self._scans or self._adopted):
            return Series((), np.zeros(0))
        scans, calls = [pending.result() for pending in self._scans], self._calls
        peaks = np.concatenate([np.zeros(0), *(rows.peaks for rows in scans)])
        measurable = np.concatenate([np.zeros(0, bool), *(rows.measurable for rows in scans)])
        peaks[list(self._known_peaks)] = list(self._known_peaks.values())
        if self._adopted:
            calls, peaks, measurable = self._with_adopted(peaks, measurable)
        if not measurable.all():
            kept = np.flatnonzero(measurable)
            peaks, calls = peaks[kept], [calls[at] for at in kept]
        if self._grouping is None or self._grouping[0] != calls:
            names = {name: place for place, name in enumerate(dict.fromkeys(calls))}
            places = np.array([names[name] for name in calls], dtype=np.intp)
            order = np.argsort(places, kind="stable")
            self._grouping = calls.copy(), tuple(names), order, np.searchsorted(places[order], np.arange(len(names)))
        _, layers, order, starts = self._grouping
        peaks[(peaks[:, None] == _MASKS).any(axis=1)] = math.inf
        return Series(layers, np.maximum.reduceat(peaks[order], starts) if layers else peaks)


def _peak(output: Tensor) -> Tensor | float:
    if (peak := scan.peak_on_host(output)) is not None:
        return peak
    if not output.is_floating_point() or output.element_size() == 1 or output.layout != torch.strided:
        return UNMEASURABLE
    with torch.no_grad():
        return torch.linalg.vector_norm(output, math.inf)


def _parts_of_adapter(module: nn.Module) -> list[nn.Module]:
    """What a LoRA layer of PEFT's need not have probed. Probing it all would read four times the bytes.

    The layer's output is the sum of the base's and B's, and what leaves the dropout shows in A's, which is narrow.
    """
    base, b, dropout = (module._modules.get(name) for name in ("base_layer", "lora_B", "lora_dropout"))
    return [] if base is None or b is None or dropout is None else [base, *b.children(), *dropout.children()]
