"""Writes small logs in Darshan's format 3.41, for its own library to read. PyDarshan ships none of these kinds."""

import struct
import zlib
from pathlib import Path

import pytest

# Each module's place in the header, and the version of its records.
MODULES = {
    "POSIX": (1, 4),
    "MPI-IO": (2, 3),
    "H5D": (4, 2),
    "STDIO": (9, 2),
    "MDHIM": (12, 1),
    "DFS": (16, 1),
    "DAOS": (17, 1),
}
HEADER_BYTES = 32 + 16 * 65 + 4 * 64


def record(module, number, read=0, written=0):
    backend = pytest.importorskip("darshan.backend.cffi_backend")
    if module == "MDHIM":
        return module, number, bytes(200)
    made = backend.ffi.new(backend._structdefs[module].removesuffix("*"))
    made.base_rec.id = number
    for place, name in enumerate(backend.counter_names(module)):
        made.counters[place] = read * name.endswith("BYTES_READ") + written * name.endswith("BYTES_WRITTEN")
    return module, number, bytes(backend.ffi.buffer(made))


def write_log(path, records, *, job=7, span=(0, 100), command="python train.py", parent=None, partial=(), names=()):
    hints = b"lib_ver=3.5.0\n" + (b"fork_parent=%d\n" % parent if parent else b"")
    times = (1_700_000_000 + span[0], 0, 1_700_000_000 + span[1], 0)
    mounts = "\nfuse.daos\t/dfuse\next4\t/"
    body = zlib.compress(struct.pack("<7q1024s", 1000, *times, 1, job, hints) + f"{command}{mounts}\0".encode())
    paths = {number: b"/data/%d" % number for _, number, _ in records} | dict(names)
    regions = {0: b"".join(struct.pack("<Q", number) + name + b"\0" for number, name in paths.items())}
    for module, _, data in sorted(records, key=lambda one: MODULES[one[0]]):
        regions[MODULES[module][0] + 1] = regions.get(MODULES[module][0] + 1, b"") + data
    table, versions = [0] * 130, [0] * 64
    for place, data in regions.items():
        table[2 * place : 2 * place + 2] = HEADER_BYTES + len(body), len(packed := zlib.compress(data))
        body += packed
    for module, _, _ in records:
        versions[MODULES[module][0]] = MODULES[module][1]
    flags = sum(1 << MODULES[module][0] for module in partial)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(struct.pack("<8sqB7xQ130Q64I", b"3.41", 6567223, 0, flags, *table, *versions) + body)
    return Path(path)


def write_process(pid, read, folder="logs", job=7, **details):
    name = f"{folder}/me_python_id{job}-{pid}_1-1-1-{pid}_1.darshan"
    return write_log(name, [record("POSIX", 1, read)], job=job, **details)
