"""Counting the operators of forward and backward passes that the operator checks can run twice, and the others."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_llmft.pytorch.operators import described, is_passed_by

# They make, fill or move values, and compute none.
_NO_ARITHMETIC = re.compile(
    r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|zero|fill|arange|scalar_tensor|lift_fresh(_copy)?"
    r"|clone|copy|_to_copy|_unsafe_view|_pin_memory|set|resize|record_stream|_?(un)?squeeze|t|transpose|_foreach_.*"
)


class OperatorCensus(TorchDispatchMode):
    """It makes autograd choose other formulas, so it is only for a step that is thrown away."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.checked = 0
        self.others: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs := kwargs or {}))
        is_in_pass = torch.is_grad_enabled() or torch._C._current_graph_task_id() >= 0  # the optimizer is in neither
        if not (is_in_pass and any(isinstance(one, Tensor) and one.is_floating_point() for one in tree_leaves(output))):
            return output
        if not isinstance(func, OpOverload):
            self.others[func.__name__] += 1
        elif (operator := described(func)) and not is_passed_by(operator, args, kwargs):
            self.checked += 1
        elif not (func.is_view or "c10d" in func.namespace):
            name = func._schema.name.removeprefix("aten::").removesuffix("_")
            self.others.update([name] * (not _NO_ARITHMETIC.fullmatch(name)))
        return output
