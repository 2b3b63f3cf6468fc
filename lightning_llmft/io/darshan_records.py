"""Prints a Darshan log as JSON lines. It is a program of its own, since a damaged log can crash Darshan's library."""

import json
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

MODULES = ("POSIX", "STDIO")
_HEADER_BYTES = 2048


def main(path: Path) -> None:
    from darshan.backend import cffi_backend as backend

    log = backend.log_open(str(path))
    if not log["handle"]:
        sys.exit("its header cannot be read")
    modules = backend.log_get_modules(log)
    full = [name for name in MODULES if modules.get(name, {}).get("partial_flag")]
    with tempfile.TemporaryDirectory() as folder:
        if shortened := _shortened(path, [module["len"] for module in modules.values()]):
            (copy := Path(folder, "log")).write_bytes(shortened)
            log = backend.log_open(str(copy))
        names = backend.log_get_name_records(log)
        print(json.dumps({"modules": list(modules), "full": full, "is_cut": bool(shortened)}))
        for module in MODULES:
            while (record := backend.log_get_generic_record(log, module, dtype="dict")) is not None:
                found: dict[str, Any] = record["counters"] | record["fcounters"]
                counters = {key.removeprefix(f"{module}_"): value.item() for key, value in found.items()}
                name = names.get(record["id"], f"/(file {record['id']})")
                print(json.dumps({"path": name, "rank": record["rank"], "module": module, **counters}))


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
    main(Path(sys.argv[1]))
