"""A stand-in for a bad device outside training, for drills, tests and benchmarks."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_llmft.faults.fault import Fault
from lightning_llmft.faults.strike import Strike
from lightning_llmft.pytorch import operators
from lightning_llmft.pytorch.bits import raw_bytes
from lightning_llmft.pytorch.collectives import Collectives


class Struck(NamedTuple):
    """An execution whose result changed."""

    operator: str
    dtype: torch.dtype
    elements: int


@contextmanager
def erring(
    rate: float,
    *,
    seed: int = 0,
    shape: str | None = None,
    family: str | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    repeats_exactly: bool = False,
) -> Iterator[list[Struck]]:
    """Each execution of an operator errs with the chance ``rate``, in this thread and its backward passes.

    That includes the executions that a check adds. The list that it yields grows by those that changed.

    Args:
        shape: Of the error, as for :class:`Fault`. Drawn for each error if not given.
        family: Only ``product``, ``attention`` or ``other`` operators err.
        dtype: Only operators whose first operand has this type. Indices and masks are no operands.
        device: Only operators whose result lies there. ``"cuda"`` means every GPU.
        repeats_exactly: The inputs decide whether and how it errs, so that no repeat shows it.
    """
    fault = Fault(site="operator", rate=rate, shape=shape, operator=family)
    place, alone = None if device is None else torch.device(device), Collectives(torch.device("cpu"))
    chance, serial = random.Random(f"erring/{seed}"), itertools.count()
    struck: list[Struck] = []

    def layer(
        operator: operators.Operator, args: Sequence[Any], kwargs: Mapping[str, Any], execute: Callable[[], Any]
    ) -> Any:
        if family not in (None, operator.family) or (dtype is not None and _operand_type(args) != dtype):
            return execute()
        # Before it runs, since it may write to its inputs.
        key = f"{seed}/{_digest(operator, args, kwargs) if repeats_exactly else next(serial)}"
        output = execute()
        if (random.Random(key) if repeats_exactly else chance).random() >= rate:
            return output
        results = [output] if operator.name == "_int_mm" else operator.results(output, args, kwargs)
        if results := [one for one in results if _lies_on(one, place)]:
            strike = Strike(fault, 0, 0, key, 0, alone)
            (result,) = strike.draw("result").choices(results, [one.numel() for one in results])
            if changes := strike.corrupt(result):
                struck.append(Struck(operator.name, result.dtype, len(changes)))
        return output

    stop = operators.intercept(layer, as_hardware=True)
    try:
        yield struck
    finally:
        stop()


def _operand_type(args: Sequence[Any]) -> torch.dtype | None:
    types = (one.dtype for one in tree_leaves(args) if isinstance(one, Tensor))
    return next((one for one in types if one.is_floating_point or one == torch.int8), None)


def _lies_on(tensor: Tensor, place: torch.device | None) -> bool:
    return place is None or (tensor.device.type == place.type and place.index in (None, tensor.device.index))


def _digest(operator: operators.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64(operator.name.encode())
    for one in tree_leaves((args, kwargs)):
        if isinstance(one, Tensor):
            digest.update(raw_bytes(one).cpu().numpy().data)
        elif isinstance(one, int | float):
            digest.update(repr(one).encode())
    return digest.hexdigest()
