"""How many GPUs a node should have, by those who know it better than a driver that may have failed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# By vendor, the PCI classes of GPUs that train. AMD's plain display class is mostly a processor's own graphics.
_GPU_CLASSES = {"0x10de": ("0x0300", "0x0302"), "0x1002": ("0x0380", "0x1200")}
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_FILES = Path("/dev")


class Expectation(NamedTuple):
    gpus: int
    source: str


def expected_gpus() -> Expectation:
    """SLURM knows a job's share of the node, so its word counts before the bus's."""
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
        return Expectation(int(count), "SLURM_GPUS_ON_NODE")
    for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if numbers := os.environ.get(name):
            return Expectation(len(numbers.split(",")), name)
    found = [
        Expectation(_on_the_bus(), "the PCI bus"),
        Expectation(len(list(_DEVICE_FILES.glob("nvidia[0-9]*"))), "/dev"),
    ]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # Whoever hides all GPUs has some.
        found.append(Expectation(len(visible.strip(",").split(",")), f"CUDA_VISIBLE_DEVICES={visible!r}"))
    return max(found, key=lambda one: one.gpus)


def _on_the_bus() -> int:
    count = 0
    for folder in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            classes = _GPU_CLASSES.get((folder / "vendor").read_text().strip(), ())
            is_virtual = (folder / "physfn").exists()
            count += (folder / "class").read_text().startswith(classes) and not is_virtual
    return count
