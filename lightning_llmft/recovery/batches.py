"""Private copies of batches, since training steps may change theirs in place."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.recovery.overlaps import find_overlaps


class _CopyTensorsWith(TorchFunctionMode):
    """Lets ``deepcopy`` walk any batch type, while tensors are copied our way."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._copy_tensor = copy_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._copy_tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


class RetainedBatch:
    """A batch held in host memory."""

    def __init__(self, batch: Any) -> None:
        self.size = 0
        # Pairs, since the ids of the tensors do not survive the way to another rank.
        self._homes: list[tuple[Tensor, torch.device]] = []
        copies: dict[int, Any] = {}
        try:
            with _CopyTensorsWith(self._to_host):
                self._batch = copy.deepcopy(batch, copies)
        except (TypeError, copy.Error) as error:
            raise UnsupportedSetup(
                f"DualRecovery cannot copy this batch to run it again ({error}). Keep open files, iterators "
                "and the like out of batches, or use FaultDetector alone."
            ) from error
        # `deepcopy` lists the originals under the id of its memo.
        arrays = [(one, copies[id(one)]) for one in copies.get(id(copies), ()) if isinstance(one, Tensor | np.ndarray)]
        self._overlaps = find_overlaps(arrays) if len(arrays) > 1 else []

    def fresh_copy(self, accelerator: torch.device | None = None) -> Any:
        """Tensors go back where they were. ``accelerator`` takes the place of another rank's."""
        homes = {id(held): home if home.type == "cpu" else accelerator or home for held, home in self._homes}
        views = {key: view for overlap in self._overlaps for key, view in overlap.rebuild(accelerator).items()}
        with _CopyTensorsWith(lambda tensor: _copy_to(tensor, homes[id(tensor)])):
            return copy.deepcopy(self._batch, views)

    def _to_host(self, tensor: Tensor) -> Tensor:
        held = _copy_to(tensor, torch.device("cpu"))
        self._homes.append((held, tensor.device))
        self.size += held.nbytes if held.layout == torch.strided else 0
        return held


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Keeps strides where that is cheap, because they choose kernels; never copies a whole data set."""
    data = tensor.detach()
    # Copies run in stream order, and the host never reads this one, so nobody has to wait for it.
    options: dict[str, Any] = {"copy": True, "non_blocking": data.is_cuda}
    result = None
    if data.layout == torch.strided and not data.is_nested and not data.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(data.shape, data.stride(), strict=True))
        if span <= 4 * data.numel():
            result = data.as_strided((span,), (1,)).to(device, **options).as_strided(data.shape, data.stride())
    return (data.to(device, **options) if result is None else result).requires_grad_(tensor.requires_grad)
