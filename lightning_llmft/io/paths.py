"""Paths with a meaning of their own."""

import os
import re

# Before the profiler was made, and after it has finished.
OUTSIDE = "outside"
MARK = "/llmft-phase/"
# Set by `llmft io trace`, so that each run's profile lands beside its trace.
FOLDER_VARIABLE = "LLMFT_IO_DIR"
_NO_FILE = re.compile(r"/(proc|sys)/|/dev/(?!shm/)|/dev/shm/(torch_|sem\.|__KMP)|/memfd:|[^/]")
_NO_DATA = re.compile(r".*(\.so(\.[\d.]+)?|\.so\.cache| \(deleted\))$|/usr/(lib|share)/(.*/)?(locale|gconv)/|/etc/")


def mark(phase: str) -> None:
    """Asks for a file that does not exist. Tracers record that, and so learn the phase on their own clock."""
    os.access(MARK + phase, os.F_OK)


def is_file(path: str) -> bool:
    """As opposed to a pipe, a socket, a device or the kernel's own pages."""
    return bool(path) and not _NO_FILE.match(path)


def is_data_mapping(path: str) -> bool:
    return is_file(path) and not _NO_DATA.match(path)
