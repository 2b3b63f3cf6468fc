"""Running each operator many times on the same inputs.

The checks in training learn each operator's noise, and wait for each result. Here the work is our own, so its round-off
is known beforehand and no device can teach another. The comparisons stay on the device until many are read at once.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from lightning_llmft.measure.round_off import Spread
from lightning_llmft.pytorch.bits import as_words
from lightning_llmft.pytorch.operators import Operator, intercept
from lightning_llmft.screen.findings import Finding, WrongCall, shape_of
from lightning_llmft.screen.formats import Format
from lightning_llmft.text import counted

# Most operators of a step are small ones, but most of its arithmetic is not.
_EXECUTIONS = {"product": 16, "attention": 16, "other": 4}
# Of an operator in another format than the one under test: the fewest that have a majority.
_FEWEST = 3
_MOST_BYTES_PENDING = 2**30
_NARROW_TYPES = (torch.float8_e4m3fn, torch.int8, torch.int16, torch.int32)
_ODD_MULTIPLIER = 0x2545F491


class _Pending(NamedTuple):
    """For each of an operator's results: all its executions, and a flag on the device for whether they differ."""

    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    stacks: list[Tensor]
    flags: list[Tensor]


class Repeats:
    """Checks one piece of work.

    Attributes:
        executions: In the format under test, by family. An error in any one of them would have shown.
        proof: The first wrong result. Nothing is checked after it.
        doubt: A difference of round-off size in an operator that should have none.
    """

    def __init__(self, device: torch.device, format: Format, *, takes_digest: bool = False) -> None:
        self._device, self._format, self._takes_digest = device, format, takes_digest
        self.executions: Counter[str] = Counter()
        self.proof: Finding | None = None
        self.doubt: Finding | None = None
        self._pending: list[_Pending] = []
        self._pending_bytes = 0
        self._checksums: list[Tensor] = []

    @contextmanager
    def checking(self) -> Iterator[None]:
        """An error is dropped if there is a proof, since a wrong result may be its cause."""
        stop = intercept(self._layer)
        try:
            try:
                yield
            finally:
                stop()
                self._settle()
        except Exception:
            if not self.proof:
                raise

    def digest(self) -> int | None:
        """Of the results before the first operator that may be noisy. Like devices must give the same."""
        return (
            xxhash.xxh3_64_intdigest(str(torch.stack(self._checksums).tolist()).encode()) if self._checksums else None
        )

    def _layer(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], execute: Callable) -> Any:
        self._takes_digest &= not operator.accumulates
        if operator.written or self._pending_bytes > _MOST_BYTES_PENDING:
            self._settle()  # evidence needs the inputs as they were
        written = {place for place, _ in operator.written}

        def spared(args: Sequence[Any]) -> Sequence[Any]:
            return [one.clone() if place in written else one for place, one in enumerate(args)] if written else args

        before = spared(args)
        output = execute()
        first = _results(operator, output, args, kwargs)
        if self.proof or not first or first[0].device.type != self._device.type:
            return output
        is_tested = self._is_in_format(operator, args)
        runs = [first]
        for _ in range((_EXECUTIONS[operator.family] if is_tested else _FEWEST) - 1):
            own = spared(before)
            runs.append(_results(operator, execute(*own, **kwargs), own, kwargs))
        if is_tested:
            self.executions[operator.family] += len(runs)
        words = [torch.stack([as_words(one) for one in ones]) for ones in zip(*runs, strict=True)]
        stacks = [stack.view(result.dtype) for stack, result in zip(words, first, strict=True)]
        self._pending.append(_Pending(operator, before, kwargs, stacks, [(one[1:] != one[0]).any() for one in words]))
        self._pending_bytes += sum(one.nbytes for one in stacks)
        if self._takes_digest:
            self._checksums += [_checksum(one[0]) for one in words]
        return output

    def _is_in_format(self, operator: Operator, args: Sequence[Any]) -> bool:
        if self._format.is_for_products and operator.family != "product":
            return False
        operand = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        return isinstance(operand, Tensor) and operand.dtype == self._format.dtype

    def _settle(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if not pending:
            return
        flags = iter(torch.stack([flag for call in pending for flag in call.flags]).tolist())
        for call in pending:
            for result in range(len(call.stacks)):
                if next(flags) and not self.proof:
                    self._judge(call, result)

    def _judge(self, call: _Pending, result: int) -> None:
        operator, stack = call.operator, call.stacks[result]
        name = f"{operator.name} ({self._format.name} work, {shape_of(stack[0])})"
        if elements := _wrong_elements(stack, operator.accumulates):
            text = f"{name} gave two results on the same inputs, with {counted(elements, 'element')} wrong"
            self.proof = Finding("repeat", text)
            with suppress(RuntimeError, MemoryError):  # a proof outlasts the device
                self.proof = Finding("repeat", text, _wrong_call(call, result))
        elif not (operator.accumulates or self.doubt):
            text = f"{name} should repeat bit for bit, but differed by as little as round-off would"
            self.doubt = Finding("repeat", text)


def _results(operator: Operator, output: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Also integers and bytes, which the checks in training leave out."""
    if isinstance(output, Tensor) and output.dtype in _NARROW_TYPES:
        return [output]
    return operator.results(output, args, kwargs)


def _checksum(words: Tensor) -> Tensor:
    """Each word has an odd weight of its own, so that errors do not cancel."""
    flat = words.flatten().view(torch.int32) if words.element_size() == 8 else words.flatten()
    weights = torch.arange(1, 2 * len(flat), 2, dtype=torch.int32, device=flat.device) * _ODD_MULTIPLIER
    return (weights * flat).sum()


def _wrong_elements(stack: Tensor, may_be_noisy: bool) -> int:
    """Only the two extremes of each element are compared. From more, ``Spread`` would measure a noise and allow it."""
    if not stack.is_floating_point() or stack.element_size() == 1:
        return int((as_words(stack) != as_words(stack)[0]).any(0).sum())
    least, most = stack.detach().nan_to_num(math.inf, math.inf, -math.inf).aminmax(dim=0)
    spread = Spread([least, most])
    if may_be_noisy:
        return int(spread.beyond_round_off(known_noise=torch.finfo(stack.dtype).eps).any(0).sum())
    return int((spread.beyond_round_off(known_noise=0.0) | spread.far_from_themselves()).any(0).sum())


def _wrong_call(call: _Pending, result: int) -> WrongCall:
    """With the execution that is furthest from the majority."""
    stack = call.stacks[result]
    words = as_words(stack).reshape(len(stack), -1)
    differs = (words != words[0]).any(0)
    values, right = words[:, differs], words[0].clone()
    right[differs] = middle = values.sort(dim=0).values[len(stack) // 2]
    distances = (values.view(stack.dtype).float() - middle.view(stack.dtype).float()).abs().nan_to_num(math.inf)
    wrong = stack[int(distances.amax(1).argmax())]
    has_majority = bool((2 * (values == middle).sum(0) > len(stack)).all())
    right = right.view(stack.dtype).view(wrong.shape)
    return WrongCall(call.operator, call.args, call.kwargs, wrong, right, result, has_majority)
