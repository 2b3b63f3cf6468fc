"""What an error says about a device."""

import gc

import torch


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


def free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
