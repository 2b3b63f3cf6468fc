"""Builds a C++ file on first use and keeps the library, so that installing needs no compiler."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

BUILD_ERRORS = (OSError, ValueError, subprocess.SubprocessError)
_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=fast")
# The first that the compiler accepts. Apple's has no OpenMP.
_TUNINGS = (("-march=native", "-fopenmp"), ("-mcpu=native", "-fopenmp"), ("-march=native",), ())


def load(source: Path) -> ctypes.CDLL:
    """Raises one of ``BUILD_ERRORS`` where there is no working compiler."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # A cluster's nodes share a home folder, and need not share a kind of processor.
    identity = repr((source.read_bytes(), compiler, _FLAGS, _TUNINGS, _processor()))
    name = f"{source.stem}-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.so"
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_llmft"
        if (cache / name).exists():
            return ctypes.CDLL(str(cache / name))
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache)
    except (OSError, RuntimeError):  # no home, a read-only one, or a damaged file
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(compiler, source, Path(folder, name))))
    with scratch as folder:
        # Moved into place, since other ranks may be building it too.
        return ctypes.CDLL(str(_build(compiler, source, Path(folder, name)).replace(cache / name)))


def _build(compiler: list[str], source: Path, target: Path) -> Path:
    for tuning in _TUNINGS:
        command = [*compiler, *_FLAGS, *tuning, str(source), "-o", str(target)]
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
