"""Builds kernels.cpp on first use, and calls it. A check in PyTorch's operations costs more than a small product."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

from lightning_llmft.abft.tables import SMALLEST_NORM, Tables
from lightning_llmft.errors import LLMFTWarning

DTYPES = (torch.float32, torch.bfloat16)
# Beyond this the library's own product, which blocks for the caches, is the quicker one.
MOST_FUSED_ROWS = 16
_SOURCE = Path(__file__).with_name("kernels.cpp")
_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=fast")
# The first that the compiler accepts. Apple's has no OpenMP.
_TUNINGS = (("-march=native", "-fopenmp"), ("-mcpu=native", "-fopenmp"), ("-march=native",), ())


class _Plan(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "signs", "sums", "norms", "bias_sums", "bias_norms")),
        *((name, ctypes.c_int64) for name in ("count", "depth", "width", "is_transposed", "is_bf16")),
        *((name, ctypes.c_float) for name in ("accumulation", "output", "floor", "smallest_norm")),
    ]


class Kernels:
    """The kernels for one set of tables. Their callers vouch for the types, sizes and contiguity of x and y."""

    def __init__(
        self, library: ctypes.CDLL, tables: Tables, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None
    ) -> None:
        """``weight`` is outputs by inputs. Only a contiguous one, or the transpose of one, can be multiplied here."""
        is_transposed = weight is not None and not weight.is_contiguous()
        usable = weight is not None and (weight.T if is_transposed else weight).is_contiguous()
        self.can_fuse = usable and (bias is None or bias.is_contiguous())
        self._held = weight, bias, tables.signs, tables.sums, tables.norms, tables.bias_sums, tables.bias_norms
        self._plan = _Plan(
            *(None if tensor is None else tensor.data_ptr() for tensor in self._held),
            *(len(tables.signs), tables.sums.shape[1], tables.width, is_transposed, dtype == torch.bfloat16),
            *(*tables.allowance, SMALLEST_NORM),
        )
        self.check = functools.partial(library.llmft_check, ctypes.addressof(self._plan))
        self.fused = functools.partial(library.llmft_fused, ctypes.addressof(self._plan))


def kernels_for(
    tables: Tables, dtype: torch.dtype, weight: Tensor | None = None, bias: Tensor | None = None
) -> Kernels | None:
    if not tables.sums.is_cpu or dtype not in DTYPES or tables.reach is not None or (found := library()) is None:
        return None
    return Kernels(found, tables, dtype, weight, bias)


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        loaded = _load()
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        warnings.warn(
            f"The CPU kernels could not be built ({error}), so every product is checked by `global`, in PyTorch, "
            "which is slow for small ones. Install a C++ compiler, or name one in CXX.",
            LLMFTWarning,
            stacklevel=2,
        )
        return None
    common = [ctypes.c_void_p] * 3 + [ctypes.c_int64, ctypes.c_int]
    loaded.llmft_check.argtypes, loaded.llmft_fused.argtypes = common, [*common, ctypes.c_void_p]
    loaded.llmft_check.restype = loaded.llmft_fused.restype = ctypes.c_float
    return loaded


def _load() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # A cluster's nodes share a home folder, and need not share a kind of processor.
    identity = repr((_SOURCE.read_bytes(), compiler, _FLAGS, _processor()))
    name = f"kernels-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.so"
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_llmft"
        if (cache / name).exists():
            return ctypes.CDLL(str(cache / name))
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache)
    except (OSError, RuntimeError):  # no home, a read-only one, or a damaged file
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(compiler, Path(folder, name))))
    with scratch as folder:
        # Moved into place, since other ranks may be building it too.
        return ctypes.CDLL(str(_build(compiler, Path(folder, name)).replace(cache / name)))


def _build(compiler: list[str], target: Path) -> Path:
    for tuning in _TUNINGS:
        command = [*compiler, *_FLAGS, *tuning, str(_SOURCE), "-o", str(target)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
        if done.returncode == 0:
            return target
    raise OSError(f"{compiler[0]} failed: {(done.stderr.strip().splitlines() or ['no message'])[0]}")


def _processor() -> list[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    return [platform.platform(), features]
