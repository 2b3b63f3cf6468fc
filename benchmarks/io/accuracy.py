"""python -m benchmarks.io.accuracy

What each tool counts in the phase `data` of jobs whose true traffic is known.
"""

import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks.io.job import KINDS, TRUE_BYTES, Samples
from lightning_llmft.io import tracing
from lightning_llmft.io.comparison import compare
from lightning_llmft.io.sources import load
from lightning_llmft.reports.io_tables import io_page


def main() -> None:
    tools = [tool for tool in ("dftracer", "strace") if tracing.locate(tool)]
    print(f"Bytes read over the true {TRUE_BYTES:,}, and in brackets those of the samples' files.")
    print(f"| Data | Workers | profiler | {' | '.join(tools)} |")
    print("|---" * (len(tools) + 3) + "|")
    for kind, workers in itertools.product(KINDS, (0, 2)):
        with tempfile.TemporaryDirectory() as scratch:
            Samples(kind, data := Path(scratch, "data")).write()
            (out := Path(scratch, "out")).mkdir()
            command = [sys.executable, "-m", "benchmarks.io.job", kind, str(data), f"--workers={workers}"]
            tracing.trace(command, tools, 1, out, lambda _: None)
            study = load([out])
        notes, cells = io_page(study, compare(study.runs)).notes, []
        for run in study.runs:
            own = [note for note in notes if note.startswith(run.tool)]
            cell = f"{run.phases['data'].bytes_read / TRUE_BYTES:.1%}"
            if run.files:
                samples = sum(one.bytes_read for (path, _), one in run.files.items() if path.endswith(".bin"))
                cell += f" ({samples / TRUE_BYTES:.1%})"
            named = [word for word, text in (("mapping", "all.bin"), ("code", "Python code")) if text in str(own)]
            cells.append(f"{cell}; names {' and '.join(named)}" if named else cell)
        print(f"| {KINDS[kind]} | {workers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
