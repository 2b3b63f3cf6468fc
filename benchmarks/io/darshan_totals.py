"""python -m benchmarks.io.darshan_totals FOLDER

Compares the report's totals with PyDarshan's, for each job in each folder of logs below FOLDER, such as a clone of
github.com/darshan-hpc/darshan-logs. PyDarshan's side groups the logs by their job id alone. Fails on a difference.
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from lightning_llmft.io.sources import load

MODULES = ("POSIX", "STDIO", "DFS", "DAOS", "MPI-IO", "H5D", "PNETCDF_VAR", "PNETCDF_FILE")
FIGURES = ("BYTES_READ", "BYTES_WRITTEN")


@dataclass
class Row:
    job: str
    logs: int
    processes: int
    ours: tuple[int, int]
    theirs: tuple[int, int]
    differences: list[str]


def pydarshans_jobs(folder: Path) -> dict[int, tuple[list[Path], Counter]]:
    import darshan

    jobs = defaultdict(lambda: ([], Counter()))
    for path in sorted(folder.glob("*.darshan")):
        with darshan.DarshanReport(str(path), read_all=False) as report:
            paths, sums = jobs[report.metadata["job"]["jobid"]]
            paths.append(path)
            sums["processes"] += report.metadata["job"]["nprocs"]
            for module in (name for name in MODULES if name in report.modules):
                report.mod_read_all_records(module, warnings=False)
                if len(report.records[module]):
                    table = report.records[module].to_df()["counters"]
                    for figure in (*FIGURES, "READS", "WRITES"):
                        if (column := f"{module.replace('-', '')}_{figure}") in table:
                            sums[module, figure] += int(table[column].clip(lower=0).sum())  # -1 is "not recorded"
    return jobs


def compare_folder(folder: Path) -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jobs = pydarshans_jobs(folder)
        runs = {frozenset(run.parts): run for run in load(sorted(folder.glob("*.darshan"))).runs}
    rows = []
    for job, (paths, sums) in jobs.items():
        # DAOS lies below DFS, and so has its bytes too.
        lowest = ("POSIX", "STDIO", "DAOS" if ("DAOS", "BYTES_READ") in sums else "DFS")
        theirs = tuple(sum(sums[module, figure] for module in lowest) for figure in FIGURES)
        ours, differences = (0, 0), ["grouping"]
        if run := runs.get(frozenset(paths)):
            ours = run.whole.bytes_read or 0, run.whole.bytes_written or 0
            pairs = {"totals": (ours, theirs)}
            for name in MODULES:
                module = run.modules.get(name)
                found = (module.bytes_read or 0, module.bytes_written or 0) if module else (0, 0)
                pairs[name] = found, tuple(sums[name, figure] for figure in FIGURES)
            if not {"DFS", "DAOS"} & run.modules.keys():  # which have several kinds of read
                calls = tuple(sums["POSIX", figure] + sums["STDIO", figure] for figure in ("READS", "WRITES"))
                pairs["calls"] = (run.whole.reads or 0, run.whole.writes or 0), calls
            differences = [name for name, (one, other) in pairs.items() if one != other]
        rows.append(Row(f"{folder.name} {job}", len(paths), sums["processes"], ours, theirs, differences))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    if not (folders := sorted({path.parent for path in parser.parse_args().folder.rglob("*.darshan")})):
        parser.error("there is no Darshan log in that folder")
    print("| Job | Logs | Processes | Read | Written | PyDarshan: read | Written | Differs in |\n" + "|---" * 8 + "|")
    rows = []
    for folder in folders:
        for row in compare_folder(folder):
            rows.append(row)
            numbers = " | ".join(f"{one:,}" for one in (row.logs, row.processes, *row.ours, *row.theirs))
            print(f"| {row.job} | {numbers} | {', '.join(row.differences)} |", flush=True)
    agreeing = [row for row in rows if not row.differences]
    print(
        f"{len(agreeing)} of {len(rows)} jobs agree to the byte, in {sum(row.logs for row in rows)} logs. "
        f"{sum(row.processes > 1 for row in rows)} have several processes."
    )
    sys.exit(len(agreeing) < len(rows))


if __name__ == "__main__":
    main()
