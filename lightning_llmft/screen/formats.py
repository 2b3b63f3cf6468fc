"""The number formats that a device trains in, and a product in each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    """``is_for_products`` if training uses it for nothing else."""

    name: str
    dtype: torch.dtype
    is_for_products: bool = False

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """``left @ right.T``, since that is the one layout that the kernels of all formats take."""
        if self.dtype == torch.int8:
            return torch._int_mm(left, right.T)
        if self.dtype.itemsize > 1:
            return left @ right.T
        scale = torch.ones((), device=left.device)
        return torch._scaled_mm(left, right.T, scale, scale, out_dtype=torch.bfloat16)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.name == "tf32" else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)


FORMATS = (
    Format("fp32", torch.float32),
    Format("tf32", torch.float32, is_for_products=True),
    Format("bf16", torch.bfloat16),
    Format("fp16", torch.float16),
    Format("fp8", torch.float8_e4m3fn, is_for_products=True),
    Format("int8", torch.int8, is_for_products=True),
)
_LEAST_CAPABILITY = {"tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9), "int8": (7, 5)}


def formats_of(device: torch.device) -> list[Format]:
    return [one for one in FORMATS if _is_built_for(device, one) and _has_kernel(device, one)]


def _is_built_for(device: torch.device, format: Format) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return format.name != "tf32"
    return torch.cuda.get_device_capability(device) >= _LEAST_CAPABILITY.get(format.name, (0, 0))


def _has_kernel(device: torch.device, format: Format) -> bool:
    """Any other failure than a refusal is the device's, and must not pass as a format that it lacks."""
    if format.dtype.itemsize > 1:
        return True
    operand = torch.ones(64, 64, device=device).to(format.dtype)
    try:
        format.product(operand, operand)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or re.search("support|implement|primitive desc", str(error), re.I):
            return False
        raise
    return True
