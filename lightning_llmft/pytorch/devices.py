"""A device's lasting name, its platform, and what an error says about it."""

import functools
import gc
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import ClassVar

import torch


def name_of(device: torch.device) -> str:
    """A GPU's index need not outlast a restart."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else str(device)


@functools.cache
def platform_of(device: torch.device) -> dict[str, str | None]:
    """What a provider asks about a device that has erred."""
    is_gpu, own = device.type == "cuda", None
    with suppress(PackageNotFoundError):
        own = version("lightning-llmft")
    driver = _first_match(f"/sys/module/{'amdgpu' if torch.version.hip else 'nvidia'}/version", r"(\S+)")
    processor = _first_match("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()
    return {
        "model": torch.cuda.get_device_name(device) if is_gpu else processor if device.type == "cpu" else device.type,
        "driver": driver or _first_match("/proc/driver/nvidia/version", r" (\d+\.[\d.]+) ") if is_gpu else None,
        "cuda": torch.version.cuda or torch.version.hip if is_gpu else None,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "lightning_llmft": own,
    }


def _first_match(path: str, pattern: str) -> str | None:
    with suppress(OSError), Path(path).open(errors="replace") as file:
        return next((found[1] for line in file if (found := re.search(pattern, line))), None)
    return None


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
