"""One pass over a checkpointed region: the tensors that it gave, held until its end and then read in one scan."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from threading import get_ident
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code

from lightning_llmft.measure import scan
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.row_sums import row_sum_errors
from lightning_llmft.pytorch.checkpointing import unrecorded
from lightning_llmft.pytorch.modules import main_output
from lightning_llmft.pytorch.shards import local
from lightning_llmft.pytorch.writes import version_of, versions_of

# In elements. A region with more is scanned in parts, so that holding its outputs costs a device little memory.
_MOST_HELD = 1 << 27
_SCAN = scan.Scan(checksums=True, peaks=True, moments=True)
_NONE = sys.maxsize
_dtype = attrgetter("dtype")
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
# Held in place of a tensor that cannot be read. Its row is not measurable.
UNMEASURABLE = torch.zeros((), dtype=torch.int32, device="cpu")


@dataclass(slots=True, eq=False)
class Layer:
    """A probed module.

    Attributes:
        can_wait: Whether its output keeps its values until a later scan. None until a pass has shown.
        is_last_product: Whether it is a product that comes after all that some region's second pass runs. None
            until it has come there.
    """

    name: str
    module: nn.Module
    is_outermost: bool = False
    can_wait: bool | None = None
    is_last_product: bool | None = None


class Peaks(Protocol):
    """Takes the outputs' peaks, so that nothing is read twice."""

    def measure(self, layer: Layer, output: Any) -> None: ...

    def adopt(self, names: list[str], rows: Pending[scan.Rows]) -> None: ...


class RegionPass:
    """A fault spreads to all that follows it, so a layer's output stands for every tensor that was saved within it.

    The rows are those of the layers' outputs, then of the other tensors, then two for each product.

    Attributes:
        names: Of the layers, in the order in which they returned.
        others: For each other tensor, how many layers had returned before it. These are the saved tensors that no
            output stands for, or what a reentrant region returned.
        products: The layers whose row sums were checked.
        tail: The layers that returned after the last tensor was saved.
        outer: The pass over the region around this one, which holds the layers' outputs too.
    """

    def __init__(
        self,
        peaks: Peaks,
        running: dict[int, "RegionPass"],
        on_end: Callable[["RegionPass", list[Tensor]], None],
        *,
        first: "RegionPass | None" = None,
        stops_early: bool = False,
    ) -> None:
        self.names: list[str] = []
        self.others: list[int] = []
        self.products: list[str] = []
        self.tail: list[Layer] = []
        self.dtypes: set[torch.dtype] = set()
        self.saves = 0
        self._peaks, self._running, self._stops_early = peaks, running, stops_early
        self._on_end: Callable[[RegionPass, list[Tensor]], None] | None = on_end
        self._held: list[tuple[Layer, Tensor, int]] = []
        self._room = _MOST_HELD
        self._saved: list[tuple[Tensor, int, int, int]] = []
        self._superseded = _NONE
        self._numbers: list[int] = []
        self._wanted: list[int] | None = first._numbers if first else None
        self._errors: list[Tensor] = []
        self._scans: list[Pending[scan.Rows]] = []
        self._interrupted = running.get(get_ident())
        # A second pass is no part of whichever pass asked for a gradient.
        self.outer = None if first else self._interrupted
        running[get_ident()] = self

    def call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = min(len(self._saved), self._superseded)
        output = layer.module._call_impl(*args, **kwargs)
        tensor = output if type(output) is Tensor else _plain(output)
        if tensor is None or tensor.is_nested or not (count := tensor.numel()):
            return output
        if layer.can_wait is False or tensor.is_inference() or layer.is_last_product:
            tensor = self._measure_now(layer, args, tensor)
        self._superseded = min(self._superseded, start)
        self.tail.append(layer)
        entry = layer, tensor, tensor._version
        holder: RegionPass | None = self
        while holder:
            holder._held.append(entry)
            holder._room -= count
            if holder._room < 0:
                holder._scan([])
            holder = holder.outer
        return output

    def save(self, tensor: Tensor) -> None:
        if self._wanted is None:
            # Only now is it certain that a second pass gets past the layers that have returned.
            del self._saved[self._superseded :]
            self._superseded, self.tail = _NONE, []
        if self._wanted is None or self.saves in self._wanted:
            self._saved.append((tensor, tensor._version, self.saves, len(self.names) + len(self._held)))
        self.saves += 1

    skip_code(call.__code__)  # after a graph break, torch.compile must start at `forward`, as without us
    skip_code(save.__code__)

    @torch.compiler.disable
    def _measure_now(self, layer: Layer, args: tuple[Any, ...], output: Tensor) -> Tensor:
        """Returns what to hold."""
        with unrecorded():
            is_checked = layer.is_last_product and self._stops_early and args and not _is_wrapped(output)
            if is_checked and (errors := row_sum_errors(layer.module, args[0], output)):
                self.products.append(layer.name)
                self._errors += errors
            if layer.can_wait is not False and not output.is_inference():
                return output
            self._peaks.measure(layer, output)
        return UNMEASURABLE

    @torch.compiler.disable
    def end(self, result: Any) -> None:
        outputs = [tensor for _, tensor, _ in self._held]
        held, others = set(map(id, outputs)), []
        for tensor, version, number, place in self._saved:
            if self._wanted is not None or (id(tensor) not in held and _is_activation(tensor)):
                others.append(local(tensor) if tensor._version == version else UNMEASURABLE)
                self.others.append(place)
                self._numbers.append(number)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and id(tensor) not in held:
                others.append(local(tensor))
                self.others.append(len(self.names) + len(outputs))
        on_end = self._on_end
        assert on_end is not None
        try:
            self._scan(others + self._errors)
        finally:
            self.abandon()
        on_end(self, outputs + others)

    def abandon(self) -> None:
        """Autograd keeps this object as long as the graph, so it must let go of every tensor."""
        self._held, self._saved, self._errors, self._on_end = [], [], [], None
        if self._interrupted:
            self._running[get_ident()] = self._interrupted
        else:
            self._running.pop(get_ident(), None)
        self._interrupted = None

    @torch.compiler.disable
    def _scan(self, others: list[Tensor]) -> None:
        layers, tensors, versions = map(list, zip(*self._held, strict=True)) if self._held else ([], [], [])
        if versions_of(tensors) != versions:
            for at, layer in enumerate(layers):
                if version_of(tensors[at]) != versions[at]:
                    layer.can_wait, tensors[at] = False, UNMEASURABLE
        if tensors := tensors + others:
            if any(map(_is_wrapped, tensors)):
                tensors = [UNMEASURABLE if _is_wrapped(tensor) else tensor for tensor in tensors]
            names = [layer.name for layer in layers]
            self.names += names
            self.dtypes.update(map(_dtype, tensors))
            with unrecorded():
                self._scans.append(_SCAN(tensors))
                self._peaks.adopt(names, self._scans[-1])
        self._held, self._room = [], _MOST_HELD

    def rows(self) -> scan.Rows:
        if len(self._scans) == 1:
            return self._scans[0].result()
        parts = [pending.result() for pending in self._scans] or [scan.Rows(*[np.zeros(0)] * len(scan.Rows._fields))]
        return scan.Rows(*map(np.concatenate, zip(*parts, strict=True)))


@torch.compiler.disable
def _plain(output: Any) -> Tensor | None:
    main = main_output(output)
    return None if main is None else local(main)


def _is_activation(tensor: Tensor) -> bool:
    """Weights have checksums of their own, and what has no gradient may be a buffer or a kernel's scratch memory."""
    return tensor.grad_fn is not None and not isinstance(tensor._base, nn.Parameter) and not tensor.is_nested
