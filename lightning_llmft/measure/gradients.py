"""Scanning gradients: the finished ones, a rank's own before the reduce, and those that must not change."""

import functools
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_llmft.measure.index import TensorIndex, TrainingState
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import Checksums, Rows, Scan, checksums
from lightning_llmft.pytorch.parallelism import Parallelism, on_own_gradient, put_first
from lightning_llmft.pytorch.shards import are_plain, local
from lightning_llmft.pytorch.writes import listen, storage_key, versions_of

_MOMENTS, _WITH_CHECKSUMS = Scan(peaks=True, moments=True), Scan(checksums=True, peaks=True, moments=True)
# A sum of larger terms may overflow on its way, and a reduce may multiply by a factor of the recipe's.
_SAFE_IN_FP16, _SUM_MARGIN = 1e3, 100.0
_layout = attrgetter("layout")


def scan_gradients(
    gradients: list[Tensor], weights: Sequence[Tensor | None], *, with_checksums: bool = False
) -> Pending[Rows]:
    """A row's dot product is its slope, ⟨gradient, weight⟩, or 0 where sharding has freed the weight already."""
    if not (are_plain(gradients) and set(map(_layout, gradients)) <= {torch.strided}):
        pairs = list(map(_as_arrays, gradients, weights))
        gradients, weights = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return (_WITH_CHECKSUMS if with_checksums else _MOMENTS)(gradients, weights)


def _as_arrays(gradient: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    gradient, weight = local(gradient), None if weight is None else local(weight)
    if gradient.layout == torch.strided or weight is None:
        return gradient, weight
    sparse = gradient.detach().to_sparse_coo().coalesce()
    return sparse.values(), weight.detach().to_dense()[tuple(sparse.indices())]


class OwnGradients:
    """A rank's own gradients, scanned before the reduce averages a fault away.

    Hooks collect them, and one scan takes all that a wrapper reduces together.

    Attributes:
        scans: In the order of arrival, the names and their rows.
        thorough: Also take checksums, so that even the smallest difference between two attempts has a rank.
        watches_reduce: Also scan what the reduce gave, before the recipe can change it.
    """

    def __init__(self, state: TrainingState, parallelism: Parallelism) -> None:
        self._state, self._parallelism = state, parallelism
        self.scans: list[tuple[list[str], Pending[Rows]]] = []
        self.thorough = self.watches_reduce = False
        self._reduced: Pending[Rows] | None = None
        self._index: TensorIndex | None = None
        self._units: dict[nn.Module | None, list[tuple[str, nn.Module]]] = {}
        # Weights outside every sharded unit are the same tensors in each pass, so their hooks stay.
        self._lasting, self._of_pass = ExitStack(), ExitStack()
        self._is_attached = False
        self._hooked: dict[int, Tensor] = {}
        self._arrived: list[tuple[str, Tensor, Tensor]] = []
        self._graph_task: int | None = None
        self._watched_task: int | None = None

    def attach(self) -> None:
        if (index := self._state.latest_index) is not self._index:
            self.close()
            self._index, self._units = index, self._parallelism.modules_by_unit()
            self._hook_weights(self._units.pop(None, []), self._lasting)
        self._is_attached = True
        for unit, modules in self._units.items():
            assert unit is not None
            self._of_pass.enter_context(unit.register_forward_pre_hook(functools.partial(self._on_gather, modules)))

    @torch.compiler.disable
    def _on_gather(self, modules: list[tuple[str, nn.Module]], *_: Any) -> None:
        """FSDP's gathered copies are in place only once their unit's forward pass begins."""
        if torch.is_grad_enabled():
            self._hook_weights(modules, self._of_pass)

    def _hook_weights(self, modules: list[tuple[str, nn.Module]], hooks: ExitStack) -> None:
        waiting: set[str] = set()
        names: list[str] = []
        for prefix, module in modules:
            for key, weight in module._parameters.items():
                if weight is not None and weight.requires_grad and id(weight) not in self._hooked:
                    self._hooked[id(weight)] = weight
                    hooks.callback(self._hooked.pop, id(weight))
                    names.append(prefix + key)
                    arrive = functools.partial(self._arrive, names, waiting, prefix + key, weight)
                    # First, because DeepSpeed's own hook takes the gradient away.
                    hooks.enter_context(put_first(on_own_gradient(weight, arrive)))

    def _arrive(self, unit: list[str], waiting: set[str], name: str, weight: Tensor, gradient: Tensor) -> None:
        if not self._is_attached:
            return
        self._arrived.append((name, weight, gradient))
        if self.watches_reduce and (task := torch._C._current_graph_task_id()) != self._watched_task:
            # Queued from the queue, so that it runs after the callbacks in which a wrapper awaits the result.
            self._watched_task, later = task, torch.autograd.Variable._execution_engine.queue_callback
            later(lambda: later(lambda: later(self._scan_reduced)))
        if not waiting:
            waiting.update(unit)
        waiting.discard(name)
        if not waiting or self._parallelism.reduces_in_place:
            self._scan_arrived()
        elif (task := torch._C._current_graph_task_id()) != self._graph_task:
            # In case some never come. DDP queues its own callback, which writes the averages back, after this one.
            self._graph_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._scan_arrived)

    def _scan_arrived(self) -> None:
        if self._arrived:
            (names, weights, gradients), self._arrived = map(list, zip(*self._arrived, strict=True)), []
            self.scans.append((names, scan_gradients(gradients, weights, with_checksums=self.thorough)))

    def _scan_reduced(self) -> None:
        gradients = self._state.latest_index.gradients()[2]
        self._reduced = scan_gradients(gradients, [None] * len(gradients))

    def reduce_exceeded(self, bound: float) -> bool:
        """Whether the last watched reduce gave more than a sum of terms within ``bound`` can."""
        if self._reduced is None or self._parallelism.compresses_gradients or not bound < _SAFE_IN_FP16:
            return False
        return not (self._reduced.result().peaks <= _SUM_MARGIN * bound).all()

    def detach(self) -> None:
        self._is_attached, self._arrived = False, []
        self._of_pass.close()

    def clear(self) -> None:
        self.scans, self._reduced = [], None

    def close(self) -> None:
        self.detach()
        self._lasting.close()
        self._index = None


class GradientWatch:
    """Tells whether the gradients have changed since it was made.

    Their versions show that for nothing. Checksums cost a scan and a wait, so they are taken only if ``thorough``,
    or just before some code gets at a gradient in a way that versions do not count.
    """

    def __init__(self, state: TrainingState, *, thorough: bool) -> None:
        self._state = state
        self._marks = self._read_marks()
        self._sums = checksums(state.gradients()) if thorough else None
        self._storages: set[int] | None = None
        self._thread = os.getpid(), threading.get_ident()
        self._listening = ExitStack()
        if not thorough:
            self._listening.callback(listen(self._on_access))

    def _read_marks(self) -> tuple[list[int], list[int]]:
        gradients = self._state.latest_index.gradients()[2]
        return list(map(id, gradients)), versions_of(gradients)

    def _on_access(self, storage: int, _: bool) -> None:
        if self._sums is not None or self._thread != (os.getpid(), threading.get_ident()):
            return
        if self._storages is None:
            self._storages = set(map(storage_key, self._state.latest_index.gradients()[2]))
        if storage in self._storages and not self.was_written():
            self._sums = checksums(self._state.gradients())

    def was_written(self) -> bool:
        """Perhaps with the same bits, as by a clip that only measures."""
        return self._marks != self._read_marks()

    def has_changed(self) -> bool:
        self.close()
        if self._sums is None:
            return self.was_written()
        now: Checksums = checksums(self._state.gradients()).result()
        return now != self._sums.result()

    def close(self) -> None:
        self._listening.close()
