"""A window's losses, gradients and layer outputs, measured on the device and read in one wait."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from lightning_llmft.measure.gradients import OwnGradients, scan_gradients
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.measure.outputs import OutputProbes
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.recomputation import Recomputation
from lightning_llmft.measure.scan import Rows
from lightning_llmft.measure.stats import REDUCED, Series, StepStats
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.shards import local
from lightning_llmft.records import Mismatch

# Of a gradient's norm. A sum that a law makes vanish is round-off, whose logarithm would swing widely.
_VANISHED_SUM = 1e-4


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


class Probes:
    """Measures each pass between ``attach`` and ``detach``, and reads all passes since ``clear`` together."""

    def __init__(self, state: TrainingState, parallelism: Parallelism, products: ProductChecks | None = None) -> None:
        self._state = state
        self.outputs = OutputProbes(state.model)
        self.own = OwnGradients(state, parallelism) if parallelism.reduces_gradients else None
        self.products = products
        self.operators = OperatorChecks(state.model)
        self._helpers: list[Any] = [helper for helper in (self.operators, self.outputs, self.own, products) if helper]
        self._is_attached = False
        self._losses: list[Tensor] = []
        self._has_dropped = False
        self._raw: list[tuple[tuple[str, ...], Pending[Rows]]] = []
        self._noted: tuple[tuple[str, ...], list[Tensor], Pending[Rows]] | None = None
        self._measured: tuple[tuple[str, ...], bytes, tuple[str, ...]] = (), b"", ()
        self._merging: tuple[list[str], tuple[str, ...], np.ndarray] | None = None
        self.recomputation: Recomputation | None = None
        self.find_layers()

    def compare_recomputed(self, stateful: Collection[str]) -> None:
        """``stateful`` names the tensors that the recipe changes within a pass, and may grow."""
        self.recomputation = Recomputation(self.outputs, stateful)
        self._helpers.append(self.recomputation)

    def find_layers(self) -> None:
        self.outputs.find_layers(self._state.latest_index)

    def attach(self) -> None:
        if not self._is_attached:
            self._is_attached = True
            for helper in self._helpers:
                helper.attach()

    def detach(self) -> None:
        if self._is_attached:
            self._is_attached = False
            for helper in self._helpers:
                helper.detach()

    def clear(self) -> None:
        self._losses, self._has_dropped, self._raw, self._noted = [], False, [], None
        for helper in self._helpers:
            helper.clear()

    def abandon(self) -> None:
        """Takes the hooks off, without a result."""
        if self._is_attached:
            self._is_attached = False
            for helper in self._helpers:
                with suppress(RuntimeError):
                    helper.detach()
        self.clear()

    def close(self) -> None:
        self.detach()
        self.clear()
        if self.own:
            self.own.close()
        if self.recomputation:
            self.recomputation.close()

    def note_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._losses.append(local(loss).detach().sum())
        self._has_dropped |= loss is None

    def note_raw_gradients(self) -> None:
        """Before user code gets them, which may drop or replace those that are not finite."""
        if self._is_attached and not self.own:
            names, _, gradients = self._state.latest_index.gradients()
            self._raw.append((names, scan_gradients(gradients, [None] * len(gradients))))

    def note_gradients(self) -> None:
        """``read`` reports them as they are now, whatever user code does to them until then."""
        names, weights, gradients = self._state.latest_index.gradients()
        self._noted = names, weights, scan_gradients(gradients, weights)
        self._raw.append((names, self._noted[2]))

    @property
    def has_losses(self) -> bool:
        return bool(self._losses)

    def drop_passes(self) -> None:
        """The recipe has thrown their gradients away."""
        self._losses, self._has_dropped = [], True
        if self.own:
            self.own.clear()

    def read(self, loss_scale: Tensor | None) -> StepStats:
        """The step's one wait for the device."""
        names, weights, gradients = self._state.latest_index.gradients()
        numbers = self._losses if loss_scale is None else [*self._losses, loss_scale]
        checks = self.products.take() if self.products else None
        if self._noted:
            losses = scan_gradients(numbers, [None] * len(numbers)).result().sums.tolist()
            names, gradients, rows = self._as_noted(names, weights, gradients)
        else:
            rows = scan_gradients([*gradients, *numbers], [*weights, *[None] * len(numbers)]).result()
            losses = rows.sums[len(names) :].tolist()
        scale = None if loss_scale is None else losses.pop()
        names, applied = self._measurable(names, gradients, rows)
        own = [(own_names, pending.result()) for own_names, pending in self.own.scans] if self.own else []
        with np.errstate(all="ignore"):
            own_names, table = self._with_own(names, applied, own) if own else (names, applied)
            # A norm overflows long before its elements do; the largest element is then close enough.
            norms, peaks, slopes, sums = table / (scale or 1.0)
            norms = np.where(np.isinf(norms), peaks, norms)
            sizes = {
                "loss": Series(("loss",) if losses else (), np.abs([sum(losses) / len(losses)] if losses else [])),
                "total_norm": Series(("all parameters",), np.sqrt([norms @ norms])),
                "grad_norm": Series(own_names, norms),
                "grad_max": Series(own_names, peaks),
                "output_max": self.outputs.read(),
                "grad_sum": Series(own_names, np.abs(sums) / norms + _VANISHED_SUM),
            }
            if self.own:
                sizes[REDUCED] = Series(names, applied[1] / (scale or 1.0))
        arrivals = tuple(dict.fromkeys(name for arrived, found in own for name in compress(arrived, found.measurable)))
        own_sums = None
        if self.own and self.own.thorough:
            own_sums = [pair for arrived, found in own for pair in zip(arrived, found.checksums.tolist(), strict=True)]
        mismatches = tuple(checks.result()) if checks else ()
        stats = StepStats(losses, sizes, Series(own_names, slopes), scale, arrivals, own_sums, mismatches)
        if self.recomputation and (differences := self.recomputation.read()):
            stats = replace(stats, differences=differences)
        if (self._raw or self._has_dropped or 0.0 in losses or not stats.has_gradient) and stats.is_finite:
            stats = replace(stats, hidden=self._hidden(stats))
        if self.products and not stats.is_overflow:
            self.products.note(list(mismatches))
        return stats

    def _as_noted(
        self, names: tuple[str, ...], weights: list[Tensor], gradients: list[Tensor]
    ) -> tuple[tuple[str, ...], list[Tensor], Rows]:
        """The weights stand for the sizes of their gradients."""
        assert self._noted is not None
        if not _are_finite(rows := self._noted[2].result()):
            now = scan_gradients(gradients, weights).result()
            if _are_finite(now):  # the recipe has replaced what was not
                return names, weights, now
        return self._noted[0], self._noted[1], rows

    def _hidden(self, stats: StepStats) -> str:
        outputs = stats.sizes["output_max"]
        is_dropped = self._has_dropped or 0.0 in stats.losses or not stats.has_gradient
        if is_dropped and len(places := np.flatnonzero(np.isnan(outputs.values))):  # a mask may be infinite
            return f"the output of {outputs.names[places[0]]}"
        for names, scan in self._raw if (stats.loss_scale or 1.0) <= 1 else ():
            rows = scan.result()
            if wrong := Series(names, np.where(rows.measurable, rows.peaks, 0)).non_finite():
                return f"the gradient of {wrong[-1]}"
        return ""

    def _measurable(
        self, names: tuple[str, ...], gradients: list[Tensor], rows: Rows
    ) -> tuple[tuple[str, ...], np.ndarray]:
        """Without the shards that are empty on this rank."""
        kept = rows.measurable[: len(names)].copy()
        if len(zeros := np.flatnonzero(rows.peaks[: len(names)] == 0)):
            kept[zeros] &= np.array([local(gradients[at]).numel() > 0 for at in zeros])
        if self._measured[0] is not names or self._measured[1] != kept.tobytes():
            self._measured = names, kept.tobytes(), tuple(compress(names, kept))
        return self._measured[2], _table(rows)[:, np.flatnonzero(kept)]

    def _with_own(
        self, names: tuple[str, ...], applied: np.ndarray, own: Sequence[tuple[list[str], Rows]]
    ) -> tuple[tuple[str, ...], np.ndarray]:
        """One norm, peak, slope and sum for each name, from those of every micro-batch. Adding keeps their laws."""
        arrived = [name for own_names, rows in own for name in compress(own_names, rows.measurable)]
        # No hook runs inside some compiled code. Such gradients are measured as the reduce left them.
        unseen = set(names).difference(arrived)
        rest = [place for place, name in enumerate(names) if name in unseen] if unseen else []
        every = [names[place] for place in rest] + arrived
        if self._merging is None or self._merging[0] != every:
            unique, columns = np.unique(every, return_inverse=True)
            self._merging = every, tuple(unique.tolist()), columns
        _, merged_names, columns = self._merging
        table = np.concatenate([applied[:, rest], *(_table(rows)[:, rows.measurable] for _, rows in own)], axis=1)
        merged = np.zeros((4, len(merged_names)))
        for combine, result, row in zip((np.maximum, np.maximum, np.add, np.add), merged, table, strict=True):
            combine.at(result, columns, row)
        return merged_names, merged


def _are_finite(rows: Rows) -> bool:
    return bool(np.isfinite(rows.peaks[rows.measurable]).all())


def _table(rows: Rows) -> np.ndarray:
    """Norms, peaks, slopes and sums."""
    return np.stack([np.sqrt(rows.squares), rows.peaks, rows.dots, rows.sums])
