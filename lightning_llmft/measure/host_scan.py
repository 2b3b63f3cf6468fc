"""Reads tensors in host memory once, for their hashes and their largest magnitudes. Memory's speed is the limit."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_llmft.pytorch.bits import raw_bytes
from lightning_llmft.pytorch.shards import is_allocated

# A piece is still in the cache for its second and third reading. Hashes depend on this, and not on the threads.
_PIECE = 1 << 20
_THREADS_FROM_PIECES, _MOST_THREADS = 16, 4
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100
# Below this, PyTorch finds the magnitude as quickly.
SMALLEST_MEASURED = 1 << 16
_WORDS = {2: (np.int16, np.uint16), 4: (np.int32, np.uint32), 8: (np.int64, np.uint64)}


class Scan(NamedTuple):
    digest: int
    magnitude: Tensor | None


def scan(tensors: list[Tensor], measured: list[bool]) -> list[Scan]:
    """``tensors`` are strided. Those that are ``measured`` must be real floating-point ones of two bytes or more."""
    ready = [index for index, tensor in enumerate(tensors) if _is_in_order(tensor)]
    scans = dict(zip(ready, _scan([tensors[at] for at in ready], [measured[at] for at in ready]), strict=True))
    # The others are copied one at a time.
    return [
        scans.get(index) or _scan([tensor.resolve_conj().resolve_neg().contiguous()], [measured[index]])[0]
        for index, tensor in enumerate(tensors)
    ]


def _scan(dense: list[Tensor], measured: list[bool]) -> list[Scan]:
    jobs = [
        (index, data[start : start + _PIECE], tensor.element_size() if measured[index] else 0)
        for index, (tensor, data) in enumerate(zip(dense, map(_memory, dense), strict=True))
        for start in range(0, len(data), _PIECE)
    ]
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    if threads > 1 and sum(tensor.nbytes for tensor in dense) >= _THREADS_FROM_PIECES * _PIECE:
        results = _read_in_threads(jobs, threads)
    else:
        results = _read(jobs)
    digests, peaks = [0] * len(dense), [0] * len(dense)
    for index, digest, peak in results:
        digests[index] = hash((digests[index], digest >> 32, digest & 0xFFFFFFFF))
        peaks[index] = max(peaks[index], peak)
    return [
        Scan(digest, _from_bits(peak, tensor.dtype) if wanted else None)
        for digest, peak, tensor, wanted in zip(digests, peaks, dense, measured, strict=True)
    ]


def _is_in_order(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _memory(tensor: Tensor) -> memoryview:
    address = tensor.data_ptr() if type(tensor) is Tensor else 0
    if not address or (tensor.storage_offset() and not is_allocated(tensor)):
        return raw_bytes(tensor).numpy().data
    # Not through NumPy, after which a storage can never be resized, as FSDP needs.
    return _view(address, tensor.nbytes, _READ_ONLY)


def _read_in_threads(jobs: list[tuple[int, memoryview, int]], threads: int) -> list[tuple[int, int, int]]:
    try:
        # A pool that outlasted the call would not outlast a fork.
        with ThreadPoolExecutor(threads) as pool:
            shares = list(pool.map(_read, (jobs[number::threads] for number in range(threads))))
    except RuntimeError:  # no thread can start once the main one has returned, or at a limit on processes
        return _read(jobs)
    return [shares[number % threads][number // threads] for number in range(len(jobs))]


def _read(jobs: list[tuple[int, memoryview, int]]) -> list[tuple[int, int, int]]:
    results = []
    for index, piece, width in jobs:
        digest, peak = xxhash.xxh3_64_intdigest(piece), 0
        if width:
            # As integers, floats are ordered by magnitude within each sign, with NaN on top.
            signed, unsigned = _WORDS[width]
            has_negatives, peak = divmod(int(np.frombuffer(piece, unsigned).max()), 1 << 8 * width - 1)
            if has_negatives:
                peak = max(peak, int(np.frombuffer(piece, signed).max()))
        results.append((index, digest, peak))
    return results


def _from_bits(bits: int, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(bits.to_bytes(dtype.itemsize, sys.byteorder)), dtype=dtype)[0]
