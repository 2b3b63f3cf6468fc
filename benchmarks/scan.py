"""python -m benchmarks.scan

The native scan's bandwidth over that of a plain read of the same bytes, on the same threads. The plain read is the
faster of PyTorch's sum and maximum over one flat tensor. Exits with 1 if a scan stays below 80% of it.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch

from benchmarks.setups import hardware
from lightning_llmft.measure.scan import Scan

AIM = 0.8
SCANS = {
    "before the update (checksums)": Scan(checksums=True),
    "after it (checksums, peaks)": Scan(checksums=True, peaks=True),
    "gradients (peaks, sums, squares, dots)": Scan(peaks=True, moments=True),
}


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def shares(dtype: torch.dtype, megabytes: int, repeats: int) -> tuple[float, dict[str, float]]:
    """The plain read's bytes a second, and the median share of that which each scan reaches."""
    flat = torch.randn((megabytes << 20) // dtype.itemsize, dtype=dtype)
    tensors = list(flat.chunk(256))
    reads = flat.view(torch.float32).sum, flat.view(torch.int32).amax
    plain: list[float] = []
    found: dict[str, list[float]] = {name: [] for name in SCANS}
    for _ in range(1 + repeats):
        plain.append(min(map(_seconds, reads)))
        for name, scan in SCANS.items():
            # With partners, each half of the bytes is the other's.
            given = (tensors[:128], tensors[128:]) if "dots" in name else (tensors,)
            found[name].append(plain[-1] / _seconds(lambda: scan(*given).result()))  # noqa: B023
    return flat.nbytes / statistics.median(plain[1:]), {name: statistics.median(one[1:]) for name, one in found.items()}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2048, help="far more than the caches hold")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args(argv)
    if min(options.megabytes, options.repeats, *options.threads) < 1:
        parser.error("--megabytes, --threads and --repeats must be at least 1")
    lowest, before = 1.0, torch.get_num_threads()
    for threads in options.threads:
        torch.set_num_threads(threads)
        for dtype in (torch.float32, torch.bfloat16):
            rate, found = shares(dtype, options.megabytes, options.repeats)
            print(f"{hardware()}; {options.megabytes:,} MB of {dtype}: a plain read reaches {rate / 1e9:.1f} GB/s")
            print("".join(f"  {name}: {share:.0%}\n" for name, share in found.items()), end="")
            lowest = min(lowest, *found.values())
    torch.set_num_threads(before)
    return int(lowest < AIM)


if __name__ == "__main__":
    sys.exit(main())
