"""Queues the bounds of a table on a CUDA device, and later their comparison, each without a wait."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_llmft.measure import scan, scan_triton
from lightning_llmft.measure.update.bounds_native import SORT, UNFIT
from lightning_llmft.measure.update.bounds_reference import PARTS, Settings


def predict(table: np.ndarray, chunks: int, groups: Sequence[Settings], device: torch.device) -> Tensor | None:
    """None where Triton does not work."""
    numbers = np.array([[0 if _is_on_device(value) else float(value) for value in group] for group in groups], float)
    uploaded = scan_triton.upload(np.concatenate([numbers.view(np.int64).ravel(), table.ravel()]), device)
    settings = uploaded[: numbers.size].view(torch.float64)
    for column, values in enumerate(zip(*groups, strict=True)):
        is_shared = len(set(map(id, values))) == 1
        for row, value in enumerate(values[:1] if is_shared else values):
            if _is_on_device(value):
                rows = slice(None) if is_shared else row
                settings.view(numbers.shape)[rows, column] = value.detach().reshape(())
    bounds = torch.empty(chunks, PARTS, 2, dtype=torch.int32, device=device)
    return bounds if _launch("predict_chunks", table, chunks, uploaded[numbers.size :], settings, bounds) else None


def compare(table: np.ndarray, bounds: Tensor) -> Tensor | None:
    wrong = torch.zeros(len(table), PARTS, dtype=torch.int32, device=bounds.device)
    uploaded = scan_triton.upload(table, bounds.device)
    return wrong if _launch("compare_chunks", table, len(bounds), uploaded, bounds, wrong) else None


def _is_on_device(value: float | Tensor) -> bool:
    return isinstance(value, Tensor) and not scan.on_host(value.device)


def _launch(kernel: str, table: np.ndarray, chunks: int, *arrays: Tensor) -> bool:
    """Once for each sort. Most tables have one, so a program simply leaves the chunks of the others alone."""
    sorts = sorted(set(table[:, SORT].tolist()) - {UNFIT})
    launches = [(f"update.bounds_kernels.{kernel}", chunks, *arrays, len(table), sort) for sort in sorts]
    return scan_triton.launch_all(launches, arrays[0].device)
