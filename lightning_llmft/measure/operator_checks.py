"""Running each operator of a pass twice. Two results from the same inputs, beyond round-off, prove a fault."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_llmft.measure.round_off import LARGEST_NOISE, Spread, have_same_bits
from lightning_llmft.pytorch.modules import compiled_modules
from lightning_llmft.pytorch.operators import Operator, intercept, watch_custom_functions
from lightning_llmft.text import counted

# After a difference. A device that errs in two of these still leaves a majority.
_EXECUTIONS = 5
# A fault that repeats exactly is in every pass, so a few passes are enough to look for it.
_SHIFT_EVERY = 4
# Of the rows of a product. Primes, so that no period of a fault maps onto itself.
_SHIFTS = (3, 7, 13)
_PLAIN_PRODUCTS = ("mm", "addmm", "bmm")
_MOST_KEPT = 100


class WrongResult(NamedTuple):
    """``is_settled`` if most executions agreed on the right one."""

    operator: str
    shape: tuple[int, ...]
    is_backward: bool
    elements: int
    error: float
    is_settled: bool
    device: torch.device

    def __str__(self) -> str:
        shape, direction = "×".join(map(str, self.shape)) or "scalar", "backward" if self.is_backward else "forward"
        error = f"by up to {self.error:.0%}" if 0.01 <= self.error < math.inf else "beyond round-off"
        return (
            f"the operator {self.operator} ({shape}, {direction} pass) gave two results on the same inputs, with "
            f"{counted(self.elements, 'element')} off {error}"
        )


class Sighting(NamedTuple):
    """A wrong result while its inputs are at hand. ``place`` says which of the operator's results it is."""

    result: WrongResult
    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: int
    wrong: Tensor
    right: Tensor


def gravest(results: Sequence[WrongResult]) -> WrongResult:
    return min(results, key=lambda result: result.is_settled)


class _Call(NamedTuple):
    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    execute: Callable[..., Any]
    rewind: Callable[[], None] = lambda: None

    def argument(self, name: str) -> Any:
        return self.operator.argument(name, self.args, self.kwargs)

    def results(self, output: Any) -> list[Tensor]:
        return self.operator.results(output, self.args, self.kwargs)


class OperatorChecks:
    """Checks the passes between ``attach`` and ``detach`` while it ``is_on``. Each operator then costs a wait.

    Attributes:
        repairs: Whether the pass goes on with the majority's result. If not, it keeps its first, right or wrong.
        noise: Of each operator that does not repeat bit for bit, as a share of its result's scale.
        has_varied: Whether any has ever differed by round-off.
        coarsest: The largest machine epsilon among the results so far; 0 before any.
        unseen: Autograd functions whose kernels may bypass the checks.
        too_large: Operators whose second result found no memory.
        witness: Is shown each wrong result that is the gravest so far of those not taken yet.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.is_allowed = self.is_on = self.repairs = self.has_varied = False
        self.wrong: list[WrongResult] = []
        self.noise: dict[str, float] = {}
        self.coarsest = 0.0
        self.unseen: set[str] = set()
        self.too_large: set[str] = set()
        self.witness: Callable[[Sighting], None] | None = None
        self._seen: set[tuple[str, torch.dtype]] = set()
        self._passes, self._shifts_rows = 0, False
        self._stops: list[Callable[[], None]] = []

    @property
    def is_possible(self) -> bool:
        """Compiled code would be compiled anew, and its kernels still not be seen."""
        return self.is_allowed and not compiled_modules(self._model)

    @property
    def has_routing(self) -> bool:
        """Whether the model makes choices, which a round-off near a tie can turn."""
        names = (name for name, _ in self._model.named_modules())
        return any(name == "topk" for name, _ in self._seen) or any(map(re.compile("expert|moe|router").search, names))

    def attach(self) -> None:
        if self.is_on and self.is_possible:
            self._shifts_rows, self._passes = self._passes % _SHIFT_EVERY == 0, self._passes + 1
            self._stops = [intercept(self._run), watch_custom_functions(self.unseen)]

    def detach(self) -> None:
        if self._stops:
            while self._stops:
                self._stops.pop()()
            self.coarsest = max((torch.finfo(dtype).eps for _, dtype in self._seen), default=0.0)

    def clear(self) -> None:
        """What was found stays until it is taken, since a proof outlasts its pass."""

    def take(self) -> list[WrongResult]:
        found, self.wrong = self.wrong, []
        return found

    def _run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], execute: Any) -> Any:
        call = _Call(operator, args, kwargs, execute)
        try:
            rewind = _rewinder(call)
        except torch.OutOfMemoryError:
            self.too_large.add(operator.name)
            rewind = None
        output = execute()
        if rewind and (results := call.results(output)):
            self._seen.add((operator.name, results[0].dtype))
            try:
                self._check(call._replace(rewind=rewind), results)
            except torch.OutOfMemoryError:
                self.too_large.add(operator.name)
        return output

    def _check(self, call: _Call, results: list[Tensor]) -> None:
        is_in_place = bool(call.operator.written)

        def again() -> list[Tensor]:
            call.rewind()
            found = call.results(call.execute())
            return [one.clone() for one in found] if is_in_place else found

        first = kept = [one.clone() for one in results] if is_in_place else results
        try:
            second = again()
            if not all(map(have_same_bits, first, second)):
                kept = self._inquire(call, [first, second], again)
            elif self._shifts_rows and call.operator.name in _PLAIN_PRODUCTS and not is_in_place:
                self._check_shifted(call, first[0])
        finally:
            for result, values in zip(results, kept, strict=True):
                if values is not result:
                    result.copy_(values)

    def _inquire(self, call: _Call, runs: list[list[Tensor]], again: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Returns the results to go on with."""
        operator, known = call.operator, self.noise.get(call.operator.name)
        least_scale = _scale_of_terms(call)

        def spreads() -> list[Spread]:
            return [Spread(ones, _written(call, ones[0]), least_scale) for ones in zip(*runs, strict=True)]

        def are_close(spread: Spread) -> bool:
            return spread.is_empty or (known is not None and not spread.beyond_round_off(known).any())

        if all(map(are_close, spreads())):
            return runs[0]
        runs += [again() for _ in range(_EXECUTIONS - len(runs))]
        kept = list(runs[0])
        for place, spread in enumerate(spreads()):
            is_settled = spread.noise <= LARGEST_NOISE
            if spread.is_empty or (operator.accumulates and not is_settled):
                self.has_varied |= not spread.is_empty
                continue
            # Under loss scaling, a partial sum in fp16 overflows in one order and not in another.
            may_overflow = operator.accumulates and kept[place].dtype == torch.float16
            wrong = spread.beyond_round_off(known or 0.0, may_overflow=may_overflow)
            if known is None and not operator.accumulates:
                wrong |= spread.far_from_themselves()
            if is_wrong := bool(wrong.any()) or not is_settled:
                self._note(call, place, [run[place] for run in runs], spread, wrong, is_settled)
            elif not spread.has_one_outlier:
                self.noise[operator.name] = max(self.noise.get(operator.name, 0.0), spread.noise)
            self.has_varied |= not is_wrong
            if self.repairs and is_settled and (is_wrong or spread.has_one_outlier):
                kept[place] = spread.median
        return kept

    def _check_shifted(self, call: _Call, result: Tensor) -> None:
        """No repeat can show a fault that repeats exactly. But it stays in its place when the rows move."""
        *biases, left, right = call.args[:3] if call.operator.name == "addmm" else call.args[:2]
        if (rows := result.shape[-2]) <= max(_SHIFTS) or not left.numel() or any(one.dim() > 1 for one in biases):
            return

        def shifted(shift: int) -> Tensor:
            moved = torch.empty_like(left)  # of the same layout, for the same kernel
            moved[..., shift:, :], moved[..., :shift, :] = left[..., : rows - shift, :], left[..., rows - shift :, :]
            return call.execute(*biases, moved, right, *call.args[len(biases) + 2 :]).roll(-shift, -2)

        if have_same_bits(result, other := shifted(_SHIFTS[0])):
            return
        # Rows at the edge of a tile are summed in another order.
        scale = 1e-3 * left.shape[-1] * float(left.abs().max()) * float(right.abs().max())
        known = self.noise.get(call.operator.name, 0.0)
        if not math.isfinite(scale) or not Spread([result, other], None, scale).beyond_round_off(known).any():
            return
        spread = Spread(runs := [result, other, *map(shifted, (*_SHIFTS[1:], 1))], None, scale)
        if (wrong := spread.beyond_round_off(known, may_overflow=result.dtype == torch.float16)).any():
            self._note(call, 0, runs, spread, wrong, is_settled=not wrong[0].any())

    def _note(
        self, call: _Call, place: int, runs: list[Tensor], spread: Spread, wrong: Tensor, is_settled: bool
    ) -> None:
        if len(self.wrong) < _MOST_KEPT or not is_settled:
            is_backward = torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled()
            elements, error = int(wrong.sum(1).max()), spread.largest_error(wrong) if wrong.any() else math.inf
            shape, device = tuple(runs[0].shape), runs[0].device
            result = WrongResult(call.operator.name, shape, is_backward, elements, error, is_settled, device)
            self.wrong.append(result)
            if self.witness and gravest(self.wrong) is result:
                self._show(call, Sighting(result, *call[:3], place, runs[int(wrong.sum(1).argmax())], spread.median))

    def _show(self, call: _Call, sighting: Sighting) -> None:
        assert self.witness is not None
        if call.operator.written:  # the result has taken the place of an input
            call.rewind()
        self.witness(sighting)
        if call.operator.written and call.operator.is_random:  # or the generator would stay rewound
            call.execute()


def _nothing() -> None:
    pass


def _rewinder(call: _Call) -> Callable[[], None] | None:
    """What takes one execution back, or ``None`` if that cannot be done."""
    operator = call.operator
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None
    if not (operator.written or operator.is_random):
        return _nothing
    targets = operator.targets(call.args, call.kwargs)
    is_expanded = any(
        step == 0 < size - 1 for one in targets for size, step in zip(one.shape, one.stride(), strict=True)
    )
    if is_expanded or len(call.results(None)) != len(targets):
        return None
    copies = [target.clone() for target in targets]
    steps = [functools.partial(target.copy_, copy) for target, copy in zip(targets, copies, strict=True)]
    if not all(map(have_same_bits, targets, copies)):  # a wrong copy would outvote the right result
        return None
    if operator.is_random:
        device = next(one.device for one in call.args if isinstance(one, Tensor))
        if device.type not in ("cpu", "cuda"):
            return None
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        steps.append(functools.partial(generator.set_state, generator.get_state()))  # type: ignore[arg-type]

    def rewind() -> None:
        for step in steps:
            step()

    return rewind


def _scale_of_terms(call: _Call) -> float:
    """A scatter's round-off grows with the terms that meet in one element, even if they cancel there."""
    if not call.operator.accumulates or call.operator.family != "other":
        return 0.0
    tensors = [one for one in tree_leaves(call.args) if isinstance(one, Tensor) and one.numel()]
    terms = [
        float(one.abs().nan_to_num(0.0, 0.0).mean(dtype=torch.float32)) for one in tensors if one.is_floating_point()
    ]
    meeting = [int(one.unique(return_counts=True)[1].max()) for one in tensors if not one.is_floating_point()]
    if call.operator.name == "scatter_add" and meeting:  # its index is repeated along the other dimensions
        index = torch.atleast_1d(call.argument("index"))
        meeting = [math.ceil(meeting[0] * index.shape[call.argument("dim")] / index.numel())]
    return max(terms, default=0.0) * min(meeting, default=1)


def _written(call: _Call, result: Tensor) -> Tensor | None:
    """The elements that belong to some group or sequence. The others hold whatever was in their memory."""

    def up_to(end: Tensor, dimension: int) -> Tensor:
        shape = [-1 if one == dimension else 1 for one in range(result.dim())]
        return torch.arange(result.shape[dimension], device=result.device).view(shape) < end

    if "grouped_mm" in call.operator.name and (ends := call.argument("offs")) is not None:
        if result.dim() == 3:
            return (ends.diff(prepend=ends.new_zeros(1)) > 0).view(-1, 1, 1)
        return up_to(ends[-1], call.args[0].dim() - 2)
    names = ("cum_seq_q", "cum_seq_k", "cu_seqlens_q", "cu_seqlens_k")
    bounds = [one[-1] for name in names if isinstance(one := call.argument(name), Tensor) and one.numel()]
    return up_to(torch.stack(bounds).min(), 0) if bounds and result.dim() == 3 else None
