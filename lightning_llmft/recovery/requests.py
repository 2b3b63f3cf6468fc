"""Telling a recipe that asks for something else each time from a device that answers differently.

Two attempts are traced operator by operator. Whatever state the recipe reads, it must come in as an operator's
argument. So if every difference flows from an argument that differed, no device has erred.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import Checksums, checksums
from lightning_llmft.pytorch.registers import generator_state, global_generators
from lightning_llmft.pytorch.user_code import users_line

# They compute nothing, and return garbage or their input.
_IDLE = re.compile(r"(new_)?empty.*|resize.*|set_|record_stream|_unsafe_view")
_OVERWRITES = re.compile(r"(_foreach_)?(copy|zero|fill|normal|uniform|bernoulli|random)_")
_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)


class _Call(NamedTuple):
    """``given`` are checksums of the inputs that no call has made, by the key of their storage."""

    name: str
    line: str
    arguments: list[Any]
    inputs: list[int]
    outputs: list[int]
    given: Pending[Checksums]
    results: Pending[Checksums] | None


class Requests(TorchDispatchMode):
    """Records the operators of an attempt. ``state`` holds the keys of the storages that checksums guard."""

    supports_higher_order_operators = True

    def __init__(self, state: Collection[int]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._state = state
        # Weak references keep a key from being used again.
        self._storages: dict[int, StorageWeakRef] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # it comes by again as its parts
        name = func._schema.name.partition("::")[2] if isinstance(func, OpOverload) else "empty"
        is_literal = name.startswith("lift_fresh")
        if _IDLE.fullmatch(name) or (func.is_view and not is_literal):
            return func(*args, **kwargs)
        leaves, is_collective = tree_leaves((args, kwargs)), "c10d" in func.namespace
        tensors = _dense(leaves)
        arguments = [_described(leaf) for leaf in leaves if not isinstance(leaf, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags:
            generators = global_generators({one.device for one in tensors})[2:]
            arguments += [one.read().numpy().tobytes() for one in generators]
        if is_literal:
            arguments += _sums(dict(enumerate(tensors))).result().values()
        # What is cloned may be garbage too.
        is_opaque = is_collective or name == "clone"
        is_reading = not (is_opaque or _OVERWRITES.fullmatch(name) or "out" in kwargs)
        is_forward = torch._C._current_graph_task_id() == -1
        keys = {one.untyped_storage()._cdata: one for one in tensors if is_reading and is_forward}
        given = _sums({key: one for key, one in keys.items() if key not in self._storages and key not in self._state})
        inputs = list(map(self._key, tensors))
        output = func(*args, **kwargs)
        made = _dense(tree_leaves(output)) or (tensors if func._schema.is_mutable or is_collective else [])
        # A collective is still under way, and brings what other ranks have computed.
        results = None if is_opaque else _sums(dict(enumerate(made)))
        self.calls.append(_Call(name, users_line(), arguments, inputs, list(map(self._key, made)), given, results))
        return output

    def _key(self, tensor: Tensor) -> int:
        if (key := tensor.untyped_storage()._cdata) not in self._storages:
            self._storages[key] = StorageWeakRef(tensor.untyped_storage())
        return key


def recipes_difference(one: Requests, other: Requests) -> str | None:
    """Where the recipe first asked for something else. Empty if it never did, and ``None`` if an answer differed."""
    origin, affected = "", set[int]()
    for mine, theirs in zip(one.calls, other.calls, strict=False):
        where = f"at {mine.line}, " if mine.line else ""
        if mine.name != theirs.name:
            return origin or f"{where}one attempt called `{mine.name}` and another `{theirs.name}`"
        ours, given = mine.given.result(), theirs.given.result()
        if mine.arguments != theirs.arguments or any(given.get(key, ours[key]) != ours[key] for key in ours):
            origin = origin or f"{where}`{mine.name}` got other arguments in each attempt"
        elif mine.results and theirs.results:
            if mine.results.result() == theirs.results.result():
                continue
            if affected.isdisjoint(mine.inputs):
                return None
        affected.update(mine.outputs)
    return origin or "one attempt called more operators than another" * (len(one.calls) != len(other.calls))


def _dense(values: list[Any]) -> list[Tensor]:
    tensors = (one for one in values if isinstance(one, Tensor))
    return [one for one in tensors if one.layout == torch.strided and not (one.is_meta or one.is_nested)]


def _sums(tensors: dict[int, Tensor]) -> Pending[Checksums]:
    return checksums({str(key): tensor for key, tensor in tensors.items()})


def _described(argument: object) -> object:
    if isinstance(argument, torch.Generator):
        return generator_state(argument)
    return repr(argument) if isinstance(argument, _PLAIN) else None
