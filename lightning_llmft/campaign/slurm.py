"""Jobs as SLURM arrays. Each task runs a pool of its own, and appends its results to a file of its own."""

import contextlib
import functools
import json
import subprocess
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import install_hint
from lightning_llmft.campaign.folder import encode
from lightning_llmft.campaign.pool import Job, Pool, Result, Setup
from lightning_llmft.errors import ConfigurationError, LLMFTError

_POLL_SECONDS = 1.0


class Slurm:
    def __init__(self, setup: Setup, workers: int) -> None:
        try:
            import submitit
        except ImportError:
            raise ConfigurationError(f"`slurm` needs the slurm extra. {install_hint('slurm')}") from None
        assert setup.plan.slurm is not None
        options = setup.plan.slurm
        self._setup, self._workers, self._tasks = setup, workers, options["tasks"]
        self.size = workers * self._tasks
        self._folder = setup.out / "slurm"
        self._offsets: dict[Path, int] = {}
        try:
            self._executor = submitit.SlurmExecutor(self._folder)
        except RuntimeError:
            raise ConfigurationError("The plan has `slurm`, but SLURM's commands are not on the PATH.") from None
        self._executor.update_parameters(
            job_name="llmft-campaign",
            time=60,
            cpus_per_task=workers * setup.plan.threads,
            additional_parameters={key.replace("-", "_"): value for key, value in options["sbatch"].items()},
            setup=options["setup"],
        )
        self._folder.mkdir(exist_ok=True)
        self._submitted = self._folder / "submitted"
        self.close()  # whatever a killed run left in the queue

    def run(self, jobs: Iterable[Job], timeout: float | None = None) -> Iterator[Result]:
        jobs = list(jobs)
        wanted = {unit for job in jobs for unit in job}
        # Trials that finished after an earlier run was killed still count.
        yield from self._collect(wanted, leftovers=True)
        while jobs := [left for job in jobs if (left := [unit for unit in job if unit in wanted])]:
            before, tasks = len(wanted), self._submit(jobs, timeout)
            while wanted:
                ended = all(task.done() for task in tasks)
                yield from self._collect(wanted)
                if ended:
                    break
                time.sleep(_POLL_SECONDS)
            # Tasks that ran out of time or were preempted are submitted again, as long as that gets anywhere.
            if len(wanted) == before:
                raise LLMFTError(f"SLURM job {tasks[0].job_id} ended with no result. See the logs in {self._folder}.")

    def _submit(self, jobs: list[Job], timeout: float | None) -> list[Any]:
        count = min(self._tasks, len(jobs))
        self._executor.update_parameters(array_parallelism=count)
        task = functools.partial(run_task, self._setup, self._workers, timeout=timeout, folder=self._folder)
        try:
            tasks = self._executor.map_array(task, [jobs[number::count] for number in range(count)])
        except RuntimeError as error:  # submitit's errors derive from it
            raise ConfigurationError(f"`slurm`: sbatch refused the job: {error}") from error
        self._submitted.write_text(tasks[0].job_id.partition("_")[0])
        return tasks

    def _collect(self, wanted: set[str], *, leftovers: bool = False) -> Iterator[Result]:
        for path in sorted(self._folder.glob("results-*.jsonl")):
            with path.open("rb") as file:
                file.seek(0 if leftovers else self._offsets.get(path, 0))
                while (line := file.readline()).endswith(b"\n"):
                    self._offsets[path] = file.tell()
                    message = json.loads(line)
                    if "error" in message and not leftovers:
                        raise (ConfigurationError if message["is_configuration"] else LLMFTError)(message["error"])
                    unit = message.get("unit", "")
                    if unit in wanted and (not leftovers or unit.startswith(("step-", "full-"))):
                        wanted.remove(unit)
                        yield unit, message["result"]

    def close(self) -> None:
        if self._submitted.exists():
            if (job := self._submitted.read_text()).isdecimal():
                subprocess.run(["scancel", job], check=False, capture_output=True)
            self._submitted.unlink()


def run_task(setup: Setup, workers: int, jobs: list[Job], timeout: float | None, folder: Path) -> None:
    path = folder / f"results-{uuid.uuid4().hex}.jsonl"
    with contextlib.closing(Pool(setup, workers)) as pool, path.open("ab", buffering=0) as file:
        try:
            for unit, result in pool.run(jobs, timeout):
                file.write(encode({"unit": unit, "result": result}) + b"\n")
        except LLMFTError as error:
            failure = {"error": str(error), "is_configuration": isinstance(error, ConfigurationError)}
            file.write(encode(failure) + b"\n")
