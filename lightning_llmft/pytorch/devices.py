"""A device's lasting name, and what an error says about it."""

import gc
from typing import ClassVar

import torch


def name_of(device: torch.device) -> str:
    """A GPU's index need not outlast a restart."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else str(device)


def is_lost(device: torch.device) -> bool:
    """After an illegal address or a failed assertion in a kernel, every call to that device fails."""
    try:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    except RuntimeError:
        return True
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """Libraries and the host's allocator raise a plain ``RuntimeError``."""
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Shortages:
    """Counts out-of-memory errors, also those that user code catches. Nothing runs until there is one."""

    _open: ClassVar[list["Shortages"]] = []

    def __init__(self) -> None:
        self.count = 0
        self._open.append(self)
        torch.OutOfMemoryError.__init__ = _counting_init  # type: ignore[method-assign,assignment]

    def close(self) -> None:
        if self in self._open:
            self._open.remove(self)
            if not self._open:
                del torch.OutOfMemoryError.__init__


def _counting_init(error: RuntimeError, *args: object) -> None:
    RuntimeError.__init__(error, *args)
    for shortages in Shortages._open:
        shortages.count += 1


def free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
