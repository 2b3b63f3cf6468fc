"""Which of a Darshan log's modules are added up. A byte passes through several layers, and each records it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from lightning_llmft.io.schema import Module, Traffic

# Side by side: the C library's streams do not pass through the calls that Darshan wraps, nor does DAOS's file system.
_FILE_LAYERS = ("POSIX", "STDIO", "DFS")
# From the bottom up. Each passes its bytes to those before it.
_LIBRARIES = (("MPI-IO",), ("H5D", "PNETCDF_VAR"), ("PNETCDF_FILE",))
# In this order, so that what lies below a record is known by the time it comes.
READ = (*_FILE_LAYERS, "DAOS", *(name for layer in _LIBRARIES for name in layer))
# They say when the bytes of other modules moved.
TIMELINES = ("DXT_POSIX", "DXT_MPIIO", "HEATMAP")
WITHOUT_BYTES = ("H5F", "LUSTRE", "BG/Q", "APXC", "APMPI")
_MOST_FILES = 1024
_BINS = ("0_100", "100_1K", "1K_10K", "10K_100K", "100K_1M", "1M_4M", "4M_10M", "10M_100M", "100M_1G", "1G_PLUS")
_WAYS = ("INDEP", "COLL", "SPLIT", "NB")
# The counters of reads, of writes, and of calls that move no data.
_PLAIN = ["READS"], ["WRITES"], ["OPENS", "SEEKS", "STATS", "FSYNCS", "FDSYNCS", "FLUSHES", "RENAME_SOURCES"]
_PARALLEL = (
    [f"{way}_READS" for way in _WAYS],
    [f"{way}_WRITES" for way in _WAYS],
    ["OPENS", "INDEP_OPENS", "COLL_OPENS", "SYNCS"],
)
_CALLS = {
    "DFS": (
        ["READS", "READXS"],
        ["WRITES", "WRITEXS"],
        ["OPENS", "GLOBAL_OPENS", "LOOKUPS", "GET_SIZES", "PUNCHES", "REMOVES", "STATS"],
    ),
    "DAOS": (
        ["OBJ_FETCHES", "ARRAY_READS", "KV_GETS"],
        ["OBJ_UPDATES", "ARRAY_WRITES", "KV_PUTS"],
        ["OBJ_OPENS", "ARRAY_OPENS", "KV_OPENS", "ARRAY_GET_SIZES", "ARRAY_SET_SIZES", "ARRAY_STATS"],
    ),
    "MPI-IO": _PARALLEL,
    "PNETCDF_VAR": _PARALLEL,
}


class Layers:
    """Adds up the logs of one run."""

    def __init__(self) -> None:
        self.files: dict[tuple[str, str | None], Traffic] = {}
        self.modules: defaultdict[str, Module] = defaultdict(Module)
        self.mappings = 0

    def add(self, header: dict[str, Any], records: Iterable[dict[str, Any]]) -> set[str]:
        """Returns the log's modules that ran out of room."""
        dfuse = tuple(f"{folder.rstrip('/')}/" for folder, form in header["mounts"] if form == "fuse.daos")
        moved: set[str] = set()  # the modules that have bytes in the totals
        dfs_files: set[int] = set()
        uses_dfuse, by_rank = False, Counter[tuple[str, int]]()
        for record in records:
            name, traffic = record["module"], _traffic(record)
            if name in ("DFS", "DAOS"):
                # DFS keeps a file in a DAOS object with the same id. With interception, dfuse's files show in both.
                counts = not uses_dfuse and (name == "DFS" or record["id"] not in dfs_files)
                dfs_files.update([record["id"]] if name == "DFS" else ())
            else:
                counts = name in _FILE_LAYERS or moved.isdisjoint(_below(name))
            self.modules[name].add(traffic, counts)
            if name in ("POSIX", "STDIO"):
                by_rank[name, record["rank"]] += 1
                self.mappings += max(record.get("MMAPS", 0), 0)
            if counts:
                # DFS knows a file by its last name alone, and DAOS by a number.
                key = f"{name}:{record['path']}" if name in ("DFS", "DAOS") else record["path"], None
                self.files[key] = Traffic.total([self.files.get(key, Traffic()), traffic])
                if traffic.bytes_read or traffic.bytes_written:
                    moved.add(name)
                    uses_dfuse = uses_dfuse or record["path"].startswith(dfuse)
        partial = {*header["partial"], *(name for (name, _), count in by_rank.items() if count == _MOST_FILES)}
        for name in header["modules"]:
            self.modules[name].is_partial |= name in partial
        return partial


def _below(library: str) -> list[str]:
    layer = next(place for place, names in enumerate(_LIBRARIES) if library in names)
    below = ["POSIX", "DFS", "DAOS", *(name for names in _LIBRARIES[:layer] for name in names)]
    return [*below, "STDIO"] if library == "H5D" else below  # HDF5 has a driver for streams


def _traffic(record: dict[str, Any]) -> Traffic:
    def total(names: Iterable[str]) -> Any:
        known = [value for name in names if (value := record.get(name, -1)) >= 0]  # -1 stands for "not recorded"
        return sum(known) if known else None

    reads, writes, metadata = map(total, _CALLS.get(record["module"], _PLAIN))
    traffic = Traffic(total(["BYTES_READ"]), total(["BYTES_WRITTEN"]), reads, writes, metadata or 0)
    traffic.seconds = total(f"F_{name}_TIME" for name in ("READ", "WRITE", "META")) or 0.0
    if (form := next((one for one in ("", "_AGG") if f"SIZE_READ{one}_0_100" in record), None)) is not None:
        traffic.sizes = [total(f"SIZE_{verb}{form}_{size}" for verb in ("READ", "WRITE")) or 0 for size in _BINS]
    if record["module"] == "POSIX":
        traffic.consecutive = total(["CONSEC_READS", "CONSEC_WRITES"]) or 0
        traffic.followers = sum(max((calls or 0) - 1, 0) for calls in (reads, writes))
    return traffic
