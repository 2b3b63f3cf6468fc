"""A process that runs jobs. A job is a list of units, each named by a string and ending in one result."""

import functools
import gc
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from lightning_llmft.campaign.clean_run import clean_run
from lightning_llmft.campaign.folder import Folder, clean_unit
from lightning_llmft.campaign.full_trials import FailedBeforeFault, full_trial, reference
from lightning_llmft.campaign.plan import Plan
from lightning_llmft.campaign.plan_checks import import_problems, refusal
from lightning_llmft.campaign.pool import receive, send
from lightning_llmft.campaign.step_trials import step_trials
from lightning_llmft.campaign.survey import survey
from lightning_llmft.campaign.trial_runner import Fork, TrialRunner
from lightning_llmft.campaign.trials import PROTECTED
from lightning_llmft.errors import ConfigurationError, LLMFTWarning


class Worker:
    def __init__(self, connection: Connection, plan: Plan, folder: Folder, device: str) -> None:
        self._connection = connection
        self._plan, self._folder, self._device = plan, folder, device
        self._band, self._trials = functools.cache(folder.band), functools.cache(folder.trials)

    @functools.cached_property
    def _runner(self) -> TrialRunner:
        if problems := list(import_problems(self._plan)):
            raise refusal(problems)
        runner = TrialRunner(self._plan, self._device, self._folder.scratch)
        # What is left stays for good, and collections between runs need not walk it.
        gc.collect()
        gc.freeze()
        return runner

    def run(self, units: list[str]) -> None:
        runner, kind = self._runner, units[0].partition("-")[0]
        if kind == "step":
            trials = [self._trials()[unit] for unit in units]
            precision, phase = trials[0].precision, trials[0].phase
            expected = self._folder.prepared(clean_unit(precision))["digests"].get(str(phase))
            step_trials(runner, trials, self._fork(precision, phase), self._running, expected)
            return
        columns: dict[str, Any] = {}
        for unit in units:
            if unit.endswith(PROTECTED) and self._plan.paired == "damaged" and columns.get("outcome") == "masked":
                send(self._connection, {"unit": unit, "result": {}})
            elif kind == "full":
                trial = self._trials()[unit.removesuffix(PROTECTED)]
                fork, band = self._fork(trial.precision, trial.phase), self._band(trial.precision, trial.phase)
                with self._running(unit) as columns:
                    columns.update(full_trial(runner, trial, fork, band, protected=unit != trial.id))
            else:
                send(self._connection, {"unit": unit, "result": self._prepare(unit)})

    def _prepare(self, unit: str) -> dict[str, Any]:
        kind, _, rest = unit.partition("-")
        if kind == "survey":
            return survey(self._runner)
        if kind == "clean":
            groups = self._trials().groups("step") + self._trials().groups("full")
            phases = sorted({phase for precision, phase in groups if precision == rest})
            return clean_run(self._runner, rest, phases, self._folder.clean)
        precision, phase, number = rest.rsplit("-", 2)
        return reference(self._runner, precision, int(phase), int(number), self._fork(precision, int(phase)))

    def _fork(self, precision: str, phase: int) -> Fork | None:
        fork = self._folder.prepared(clean_unit(precision))["forks"].get(str(phase))
        return Fork(self._folder.clean / fork["file"], fork["position"]) if fork else None

    @contextmanager
    def _running(self, unit: str) -> Iterator[dict[str, Any]]:
        """From here to its result, a crash or a hang is that trial's."""
        send(self._connection, {"begin": unit})
        columns: dict[str, Any] = {}
        yield columns
        send(self._connection, {"unit": unit, "result": columns})


def _die_with_parent() -> None:
    os.read(0, 1)  # returns when the other end closes, however the parent ended
    os.killpg(0, 9)


def _describe(error: BaseException) -> dict[str, Any]:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    own = str(Path(__file__).parents[1])
    places = [f"{frame.filename}, line {frame.lineno}" for frame in frames if not frame.filename.startswith(own)]
    known = isinstance(error, ConfigurationError)
    text = str(error) if known else f"{type(error).__name__}: {error}"
    return {"error": text[:4000], "is_configuration": known, "place": places[-1] if places and not known else None}


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    setup = receive(connection)
    plan = Plan.from_json(setup["plan"])
    sys.path[:0] = setup["import_from"]
    torch.set_num_threads(plan.threads)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # These would come once a trial.
    warnings.filterwarnings("ignore", module="lightning\\.")
    warnings.filterwarnings("ignore", category=LLMFTWarning)
    worker = Worker(connection, plan, Folder(Path(setup["out"])), setup["device"])
    while True:
        units = receive(connection)["units"]
        try:
            worker.run(units)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            before_fault = isinstance(error, FailedBeforeFault)
            send(connection, _describe((before_fault and error.__cause__) or error) | {"before_fault": before_fault})
        else:
            send(connection, {"finished": True})


if __name__ == "__main__":
    main()
