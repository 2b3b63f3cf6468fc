"""What an evidence file holds, and how a wrong result becomes one. docs/formats.md has the fields."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from lightning_llmft.evidence.operands import Argument, Packing, Size, on_host, torch_name
from lightning_llmft.pytorch.bits import words
from lightning_llmft.pytorch.operators import Operator
from lightning_llmft.pytorch.products import fp32_precision

FORMAT, VERSION = "lightning-llmft evidence", 1
# Of one file's tensors.
MOST_BYTES = 128_000_000
_MOST_LISTED, _MOST_STORED = 64, 1 << 16


class Element(BaseModel):
    """The values are spelt as Python does, since JSON has no NaN. ``bits`` counts from the least significant."""

    index: list[Size]
    wrong: str
    right: str
    bits: list[int]


class Differences(BaseModel):
    """``count`` elements of a result differ. ``elements`` are the first of them."""

    dtype: str
    shape: list[Size]
    count: int
    elements: list[Element]


class Call(BaseModel):
    """``result`` says which of the operator's results was wrong, and ``has_majority`` whether the right one is sure.

    ``repeats_exactly`` if only a known answer showed the fault, and no second execution.
    """

    operator: str
    arguments: dict[str, Argument]
    result: Size
    has_majority: bool
    fp32_precision: str
    repeats_exactly: bool = False


class Record(BaseModel):
    """``tensor`` names the weight or optimizer tensor that was wrong, where it was no operator's result."""

    format: str = FORMAT
    version: int = VERSION
    kind: Literal["operator", "state", "other"]
    summary: str = ""
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    host: str | None = None
    device: str | None = None
    rank: int | None = None
    step: int | None = None
    drill: bool = False
    platform: dict[str, str | None] = {}
    tensor: str | None = None
    call: Call | None = None
    differences: Differences | None = None


class Case(NamedTuple):
    """A record, with the ``tensors`` that may reveal weights and data. There may be none."""

    record: Record
    tensors: dict[str, Tensor]

    def described(self, **fields: Any) -> "Case":
        return Case(self.record.model_copy(update=fields), self.tensors)


def operator_case(
    operator: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    wrong: Tensor,
    right: Tensor,
    *,
    result: int = 0,
    has_majority: bool = True,
    repeats_exactly: bool = False,
    with_tensors: bool = True,
) -> Case:
    """Copies at once what it keeps, since the pass goes on with these tensors."""
    packing = Packing(operator, args, kwargs, wrong.device)
    differences, places, tensors = _compared(wrong, right)
    if with_tensors:
        tensors |= packing.tensors(_room_beside(tensors), places)
    call = Call(
        operator=operator.overload.name(),
        arguments=packing.arguments,
        result=result,
        has_majority=has_majority,
        fp32_precision=fp32_precision(wrong.device),
        repeats_exactly=repeats_exactly,
    )
    record = Record(kind="operator", call=call, differences=differences)
    return Case(record, _with_results(tensors, wrong, right) if with_tensors else {})


def state_case(name: str, wrong: Tensor, right: Tensor, *, with_tensors: bool = True) -> Case:
    differences, _, tensors = _compared(wrong, right)
    record = Record(kind="state", tensor=name, differences=differences)
    return Case(record, _with_results(tensors, wrong, right) if with_tensors else {})


def _compared(wrong: Tensor, right: Tensor) -> tuple[Differences, Sequence[Tensor], dict[str, Tensor]]:
    """With the places of the elements that differ, by dimension, and what a file keeps of them."""
    shape, wrong, right = list(wrong.shape), torch.atleast_1d(wrong.detach()), torch.atleast_1d(right.detach())
    indices = (words(wrong) != words(right)).nonzero()
    count, indices = len(indices), indices[:_MOST_STORED]
    places = indices.unbind(1)
    tensors = {"differing.index": on_host(indices)}
    tensors |= {
        f"differing.{name}": on_host(words(one)[places]).view(one.dtype)
        for name, one in (("wrong", wrong), ("right", right))
    }
    index, bad, good = (one[:_MOST_LISTED] for one in tensors.values())
    rows = zip(index.tolist(), bad.tolist(), good.tolist(), (words(bad) ^ words(good)).tolist(), strict=True)
    width = 8 * wrong.element_size()
    elements = [
        Element(index=at, wrong=repr(was), right=repr(due), bits=[bit for bit in range(width) if mask >> bit & 1])
        for at, was, due, mask in rows
    ]
    return Differences(dtype=torch_name(wrong.dtype), shape=shape, count=count, elements=elements), places, tensors


def _room_beside(tensors: Mapping[str, Tensor]) -> int:
    return MOST_BYTES - sum(tensor.nbytes for tensor in tensors.values())


def _with_results(tensors: dict[str, Tensor], wrong: Tensor, right: Tensor) -> dict[str, Tensor]:
    fits = 2 * wrong.nbytes <= _room_beside(tensors)
    return tensors | ({"result.wrong": on_host(wrong), "result.right": on_host(right)} if fits else {})
