"""Counting a forward pass's matrix arithmetic, to say how much of it is not checked."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_llmft.pytorch.modules import plain_name


def _plain(left: int) -> Callable[..., int]:
    return lambda args, out: out.numel() * args[left].shape[-1]


def _transposed_convolution(args: Any, _: Tensor) -> int:
    return args[0].numel() * math.prod(args[1].shape[1:])


def _attention(args: Any, out: Tensor) -> int:
    query, key = args[:2]
    return (query.numel() + out.numel()) * key.shape[-2]


def _multi_head(args: Any, out: Tensor) -> int:
    query, key = args[:2]
    return 2 * (query.numel() + key.numel()) * query.shape[-1] + 2 * query.numel() * len(key)


def _einsum(args: Any, _: Tensor) -> int:
    operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
    sizes: dict[object, int] = {}
    for labels, operand in zip(args[0].partition("->")[0].replace(" ", "").split(","), operands, strict=True):
        before, dots, after = labels.partition("...")
        middle = range(len(before) + len(after) - operand.dim(), 0) if dots else ()
        for label, size in zip([*before, *middle, *after], operand.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 1))
    return math.prod(sizes.values()) if len(operands) > 1 else 0


# The multiplications of each function, by its name, from its arguments and its result.
_COUNTS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "mv"), _plain(0)),
    **dict.fromkeys(("grouped_mm", "_grouped_mm", "grouped_mm_fallback"), _plain(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _plain(1)),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), lambda args, out: out.numel() * math.prod(args[1].shape[1:])),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed_convolution),
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head,
    "einsum": _einsum,
}


class Census(TorchFunctionMode):
    """Sees PyTorch's functions as they are called, and changes nothing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Held, since offloading replaces them, and another tensor could then get the same id.
        self._weights = list(model.named_parameters())
        self._owners = {id(weight): plain_name(name).rpartition(".")[0] for name, weight in self._weights}
        self._unchecked: Counter[str] = Counter()
        self.checked = 0
        self.in_checked_layer = False

    @contextmanager
    def checking(self, multiplications: int) -> Iterator[None]:
        """Around a checked product, and its checks."""
        self.checked, self.in_checked_layer = self.checked + multiplications, True
        try:
            yield
        finally:
            self.in_checked_layer = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _COUNTS and not self.in_checked_layer:
            every = (*args, *(kwargs or {}).values())
            owners = (
                self._owners.get(id(one._base if one._is_view() else one)) for one in every if isinstance(one, Tensor)
            )
            label = next(
                filter(None, owners), "attention" if "attention" in name else f"{name.strip('_')} without a weight"
            )
            try:
                self._unchecked[label] += _COUNTS[name](every, result[0] if isinstance(result, tuple) else result)
            except (ValueError, IndexError, AttributeError, RuntimeError):  # a form of call that is not foreseen
                self._unchecked[label] += 0
        return result

    def shares(self) -> dict[str, float]:
        total = self.checked + self._unchecked.total()
        return {label: count / total for label, count in self._unchecked.most_common()} if total else {}
