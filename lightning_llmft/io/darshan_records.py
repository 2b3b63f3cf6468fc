"""Prints Darshan logs as JSON lines. It is a program of its own, since a damaged log can crash Darshan's library.

Its input is a list of paths. For each it prints a header, then the records of the modules that its arguments name,
then what the library complained of.
"""

import json
import os
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

_HEADER_BYTES = 2048


def main(paths: list[str], wanted: list[str]) -> None:
    from darshan.backend import cffi_backend as backend

    for path in paths:
        with tempfile.TemporaryFile() as errors:
            os.dup2(errors.fileno(), sys.stderr.fileno())
            try:
                _print_log(backend, Path(path), wanted)
            except (ValueError, OSError) as error:
                print(f"Error: {error}", file=sys.stderr, flush=True)
            errors.seek(0)
            print(json.dumps({"complaints": errors.read().decode(errors="replace").strip().splitlines()}), flush=True)


def _print_log(backend: Any, path: Path, wanted: list[str]) -> None:
    log = backend.log_open(str(path))
    if not log["handle"]:
        raise ValueError("its header cannot be read")
    modules = backend.log_get_modules(log)
    header = {"modules": list(modules), "partial": [name for name in modules if modules[name]["partial_flag"]]}
    with tempfile.TemporaryDirectory() as folder:
        if shortened := _shortened(path, [module["len"] for module in modules.values()]):
            (copy := Path(folder, "log")).write_bytes(shortened)
            backend.log_close(log)
            log = backend.log_open(str(copy))
        print(json.dumps(header | _job(backend, log) | {"is_cut": bool(shortened)}), flush=True)
        names = _names(backend, log) if wanted else {}
        for module in wanted:
            while (record := backend.log_get_generic_record(log, module, dtype="dict")) is not None:
                found: dict[str, Any] = record["counters"] | record["fcounters"]
                prefix = f"{module.replace('-', '')}_"
                counters = {key.removeprefix(prefix): value.item() for key, value in found.items()}
                name = names.get(record["id"]) or f"/(file {record['id']})"
                print(
                    json.dumps({"path": name, "id": record["id"], "rank": record["rank"], "module": module} | counters)
                )
        backend.log_close(log)


# PyDarshan's own functions for the next two raise on a name or a command that is not UTF-8.
def _names(backend: Any, log: dict[str, Any]) -> dict[int, str]:
    ffi = backend.ffi
    records, count = ffi.new("struct darshan_name_record **"), ffi.new("int *")
    backend.libdutil.darshan_log_get_name_records(log["handle"], records, count)
    found = [records[0][place] for place in range(count[0])]
    names = {one.id: ffi.string(one.name).decode(errors="backslashreplace") for one in found}
    for pointer in (*(one.name for one in found), records[0]):
        backend.libdutil.darshan_free(pointer)
    return names


def _job(backend: Any, log: dict[str, Any]) -> dict[str, Any]:
    ffi, library = backend.ffi, backend.libdutil
    job, command = ffi.new("struct darshan_job *"), ffi.new("char[]", 4096)
    if library.darshan_log_get_job(log["handle"], job) < 0:
        raise ValueError("its job record cannot be read")
    library.darshan_log_get_exe(log["handle"], command)
    hints = ffi.string(job.metadata).decode(errors="replace").splitlines()
    return {
        "job": job.jobid,
        "user": job.uid,
        "span": [job.start_time_sec + job.start_time_nsec / 1e9, job.end_time_sec + job.end_time_nsec / 1e9],
        "command": ffi.string(command).decode(errors="replace").strip(),
        "parent": next((hint.partition("=")[2] for hint in hints if hint.startswith("fork_parent=")), None),
        "mounts": backend.log_get_mounts(log),
    }


def _shortened(path: Path, lengths: list[int]) -> bytes | None:
    """A log that was cut off, with a header that says so. The library reads nothing of a part that ends early."""
    with path.open("rb") as file:
        header, size = bytearray(file.read(_HEADER_BYTES)), path.stat().st_size
        # Its table has an offset and a length for each part.
        pairs = [(at, *struct.unpack_from("<QQ", header, at)) for at in range(24, len(header) - 15, 8)]
        cut = [(at, start) for at, start, length in pairs if length in lengths and size < start + length < 2**40]
        cut = [(at, start) for at, start in cut if start and not any(at == other + 8 for other, _ in cut)]
        for at, start in cut:
            struct.pack_into("<Q", header, at + 8, max(size - start, 0))
        return bytes(header) + file.read() if cut else None


if __name__ == "__main__":
    main(json.load(sys.stdin), sys.argv[1:])
