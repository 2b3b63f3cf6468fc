"""An operator's arguments as JSON and plain tensors, within a size, and the arguments made again from those."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.pytorch.operators import Operator

# Of a large product, at most so many rows and columns are kept: those that meet in a wrong element.
_MOST_LINES = 512
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
Size = Annotated[int, Field(ge=0, lt=1 << 48)]


class Operand(BaseModel):
    """A tensor argument, with enough to draw one like it.

    Attributes:
        name: In the file that holds the inputs. A dimension of stride 0 is stored with one element.
        dimension: Where only some lines are stored: along which. Their places are in ``<name>.lines``.
        on_host: Whether it lay on the CPU while the operator ran on another device, as a seed does.
        mean, deviation: Of the finite values, if they are floats.
        least, most: Likewise, of any type. Both are 0 where there are none.
        is_sorted: Whether it is a rising row of integers, such as the ends of groups.
    """

    kind: Literal["tensor"] = "tensor"
    name: str
    dtype: str
    shape: list[Size]
    stride: list[Size]
    on_host: bool
    stored: Literal["whole", "lines", "no"] = "no"
    dimension: int | None = None
    mean: float = 0.0
    deviation: float = 0.0
    least: float = 0.0
    most: float = 0.0
    is_sorted: bool = False


class Constant(BaseModel):
    """``value`` is an attribute of ``torch``, a kind of device, or a float as Python spells it."""

    kind: Literal["torch", "device", "float"]
    value: str


Scalar = Annotated[Operand | Constant, Field(discriminator="kind")] | bool | int | str | None
Argument = Scalar | list[Scalar]


def torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def named(name: str, kinds: type | tuple[type, ...] = _NAMED) -> Any:
    if not isinstance(value := vars(torch).get(name), kinds):
        raise ConfigurationError(f"PyTorch {torch.__version__} knows no {name!r}")
    return value


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


class Packing:
    """Describes a call's ``arguments``, and copies its ``tensors`` to the host until ``room`` bytes are taken."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device):
        self._operator, self._device = operator, device
        self._found: list[tuple[Operand, Tensor]] = []
        names = (one.name for one in operator.overload._schema.arguments)
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        self.arguments = {name: self._described(f"input.{name}", value) for name, value in given.items()}

    def _described(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, stride, is_apart = list(value.shape), list(value.stride()), value.device != self._device
            operand = Operand(name=name, dtype=torch_name(value.dtype), shape=shape, stride=stride, on_host=is_apart)
            self._found.append((operand, compact := _without_repeats(value.detach())))
            _measure(operand, compact)
            return operand
        if isinstance(value, list | tuple):
            return [self._described(f"{name}.{place}", one) for place, one in enumerate(value)]
        if isinstance(value, torch.device):
            return Constant(kind="device", value=value.type)
        if isinstance(value, _NAMED):
            return Constant(kind="torch", value=torch_name(value))
        if isinstance(value, float):  # JSON has no infinity, and 1.0 must not come back as 1
            return Constant(kind="float", value=repr(value))
        return value if isinstance(value, bool | int | str) else None

    def tensors(self, room: int, wrong_places: Sequence[Tensor]) -> dict[str, Tensor]:
        """The smallest come first, since indices and offsets cannot be drawn well."""
        stored: dict[str, Tensor] = {}
        fits = sum(tensor.nbytes for _, tensor in self._found) <= room
        for operand, tensor in sorted(self._found, key=lambda pair: pair[1].nbytes):
            parts, dimension = {operand.name: tensor}, None if fits else self._dimension_of_lines(operand)
            if dimension is not None and tensor.shape[dimension] > _MOST_LINES:
                lines = wrong_places[dimension].unique()[:_MOST_LINES]
                parts = {operand.name: tensor.index_select(dimension, lines), f"{operand.name}.lines": lines}
            if (size := sum(part.nbytes for part in parts.values())) <= room:
                operand.stored, operand.dimension = ("lines", dimension) if len(parts) > 1 else ("whole", None)
                stored |= {name: on_host(part) for name, part in parts.items()}
                room -= size
        return stored

    def _dimension_of_lines(self, operand: Operand) -> int | None:
        """An element of a product needs one row of the left factor, and one column of the right."""
        if self._operator.name not in ("mm", "addmm", "bmm", "baddbmm"):
            return None
        left, right = [one for one, _ in self._found][-2:]
        return -2 if operand is left else -1 if operand is right else None


def _without_repeats(tensor: Tensor) -> Tensor:
    shape = [min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _measure(operand: Operand, tensor: Tensor) -> None:
    if tensor.is_complex() or not tensor.numel():
        return
    while tensor.numel() > 1 << 20:  # a sample, since the device may be nearly full
        longest = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor[(*[slice(None)] * longest, slice(None, None, 2))]
    values = tensor.cpu().double().flatten()
    if not len(values := values[values.abs() < 1e30]):  # a mask holds its type's lowest value
        return
    operand.least, operand.most = float(values.min()), float(values.max())
    if tensor.is_floating_point():
        operand.mean, operand.deviation = float(values.mean()), float(values.std(correction=0))
    else:
        operand.is_sorted = tensor.dim() == 1 and bool((values.diff() >= 0).all())


def operands_in(arguments: Mapping[str, Argument]) -> list[Operand]:
    flat = (one for value in arguments.values() for one in (value if isinstance(value, list) else [value]))
    return [one for one in flat if isinstance(one, Operand)]


def bytes_of(operand: Operand) -> int:
    span = 1 + sum((size - 1) * step for size, step in zip(operand.shape, operand.stride, strict=True))
    return max(span, math.prod(operand.shape)) * named(operand.dtype, torch.dtype).itemsize


def unpacked(value: Any, tensors: Mapping[str, Tensor], device: torch.device, generator: torch.Generator) -> Any:
    """What ``tensors`` lack is drawn. The layout is the original's, so that the same kernel runs."""
    if isinstance(value, list):
        return [unpacked(one, tensors, device, generator) for one in value]
    if isinstance(value, Constant):
        return {"torch": named, "device": lambda _: device, "float": float}[value.kind](value.value)
    if not isinstance(value, Operand):
        return value
    dtype, place = named(value.dtype, torch.dtype), "cpu" if value.on_host else device
    compact = _without_repeats(whole := torch.empty_strided(value.shape, value.stride, dtype=dtype, device=place))
    stored = tensors.get(value.name)
    if stored is None or value.stored != "whole":
        compact.copy_(_drawn(value, compact, generator))
    if stored is not None and value.stored == "whole":
        compact.copy_(stored.reshape(compact.shape))
    elif stored is not None and value.dimension is not None:
        compact.index_copy_(value.dimension, tensors[f"{value.name}.lines"].to(place), stored.to(place))
    return whole


def _drawn(operand: Operand, like: Tensor, generator: torch.Generator) -> Tensor:
    if like.is_floating_point() or like.is_complex():
        values = torch.randn(like.shape, generator=generator).mul_(operand.deviation).add_(operand.mean)
        return values.clamp_(operand.least, operand.most)
    if operand.is_sorted:
        return torch.linspace(operand.least, operand.most, like.numel(), dtype=torch.float64).round()
    # A negative label marks what is ignored, and no other negative one is allowed.
    least = max(int(operand.least), 0) if like.dtype == torch.int64 else int(operand.least)
    return torch.randint(least, max(int(operand.most), least) + 1, like.shape, generator=generator)
