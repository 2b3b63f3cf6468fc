"""What the autograd graph tells about the operators that built it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# On a GPU these add atomically, in an order that varies.
_SCATTERS = ("IndexAdd", "IndexPut", "IndexReduce", "ScatterAdd", "ScatterReduce", "ScatterBackward", "PutBackward")
# These choose, so near a tie they turn round-off into a large difference.
_CHOICES = ("Topk", "Sort", "MaxBackward0", "MinBackward0", "Kthvalue")


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def routes_after_scatter(tensors: Iterable[Tensor], since: int) -> bool:
    """Whether a choice reads the result of a scatter-add, among the nodes from ``since`` on that led to these."""
    waiting: list[tuple[Any, bool]] = [(tensor.grad_fn, False) for tensor in tensors]
    seen = set()
    while waiting:
        node, feeds_choice = entry = waiting.pop()
        if node is None or entry in seen or node._sequence_nr() < since:
            continue
        seen.add(entry)
        if feeds_choice and node.name().startswith(_SCATTERS):
            return True
        feeds_choice = feeds_choice or node.name().startswith(_CHOICES)
        waiting += [(earlier, feeds_choice) for earlier, _ in node.next_functions]
    return False
