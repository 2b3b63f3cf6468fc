"""`llmft check`: runs a few steps of the user's command twice, bare and protected, and ends it each time."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lightning_llmft import run_notes
from lightning_llmft.errors import ConfigurationError, LLMFTError
from lightning_llmft.run_notes import CheckPlan, Drill
from lightning_llmft.text import printable, say
from lightning_llmft.unedited.command import cannot_run, reporting, why_unprotected
from lightning_llmft.unedited.shell_scripts import refuse_file_changes

# Nothing of the check may show up in a tracker.
_QUIET = {"WANDB_MODE": "disabled", "COMET_AUTO_LOG_DISABLE": "1", "NEPTUNE_MODE": "debug"}


class Trial(NamedTuple):
    """What ``Inspection`` found in each run, and the files that the command's own code has written or tried to."""

    plan: CheckPlan
    bare: dict[str, Any]
    protected: dict[str, Any]
    written: list[Path]
    removed: list[Path]
    spared: list[Path]


class ProtectionFailed(LLMFTError):
    """The job trains bare, but not when it is protected."""


def try_out(command: list[str], options: dict[str, Any], steps: int) -> Trial | None:
    """``None`` on a host whose ranks do not include the first, where `llmft check` is inside the launcher."""
    refuse_file_changes(command)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    files: dict[run_notes.Kind, list[Path]] = {"written": [], "saved": [], "spared": []}
    say(f"running {steps} steps without protection.")
    bare = _measure(command, options, CheckPlan(steps), files)
    plan, numbers = CheckPlan(len(bare["steps"])), bare["numbers"]
    plan = plan._replace(
        drill=Drill(numbers[plan.drill_step], bare["weight"], numbers[plan.snapshot_step] - numbers[0])
    )
    say("running them again with protection, and with a drill.")
    protected = _measure(command, options, plan, files)
    made = [path for path in dict.fromkeys(files["written"] + files["saved"]) if not _is_temporary(path)]
    written = [path for path in made if path.exists()]
    removed = [path for path in made if path in files["saved"] and path in files["written"] and not path.exists()]
    spared = [path for path in dict.fromkeys(files["spared"]) if path not in files["written"]]
    return None if protected["rank"] else Trial(plan, bare, protected, written, removed, spared)


def _measure(
    command: list[str], options: dict[str, Any], plan: CheckPlan, files: dict[run_notes.Kind, list[Path]]
) -> dict[str, Any]:
    with reporting(options) as (notes, environment):
        (notes / "began").touch()
        (notes / run_notes.SCRATCH).mkdir()
        try:
            # Its output goes with the messages, so that standard output holds the findings alone.
            child = psutil.Popen(command, env=environment | _QUIET | plan.as_environment(), stdout=sys.__stderr__)
        except OSError as error:
            raise ConfigurationError(cannot_run(command[0], error)) from error
        try:
            while child.poll() is None and run_notes.read(notes, "done") is None:
                time.sleep(0.1)
        finally:
            code = child.poll()
            _end(child)
            noted = {kind: list(map(Path, (run_notes.read(notes, kind) or "").splitlines())) for kind in files}
            _remove(noted["saved"])
        for kind, paths in files.items():
            paths += noted[kind]
        if found := run_notes.read_measured(notes):
            return found
        reason = printable(run_notes.read(notes, "bad_device") or why_unprotected(notes))
        ending = "" if code is None else f" The command ended with {code}."
        has_not_trained = all(
            run_notes.read(notes, kind) is None for kind in ("protected", "unprotected", "other_loop")
        )
        if code and has_not_trained and not plan.drill and run_notes.read(notes, "started") is not None:
            raise ConfigurationError(f"the command ended with {code} before it trained. Its own output is above.")
        if plan.drill and has_not_trained:
            reason = "the command's second run ended before it trained. Does it refuse what its first run has made?"
        elif plan.drill:
            raise ProtectionFailed(f"the job trains without protection, but not with it: {reason}{ending}")
        raise ConfigurationError(f"nothing could be checked: {reason}{ending}")


def _remove(saved: list[Path]) -> None:
    """They may hold the drill's fault, and the next run would resume from them. A folder goes only if it is empty."""
    for path in sorted(set(saved), reverse=True):
        with suppress(OSError):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def _end(child: psutil.Popen) -> None:
    """With SIGKILL, since trainers answer other signals with a checkpoint. Launchers first, or they would restart."""
    with suppress(psutil.NoSuchProcess):
        family = [child, *child.children(recursive=True)]
        for process in family:
            with suppress(psutil.Error):
                # It cancels its job step, whose ranks are busy with nothing.
                process.send_signal(signal.SIGTERM if process.name() == "srun" else signal.SIGKILL)
        # A GPU's memory is free only once its process is gone.
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and any(map(_is_alive, family)):
            time.sleep(0.05)
    with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
        child.wait(1)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_temporary(path: Path) -> bool:
    return path.is_relative_to(os.path.realpath(tempfile.gettempdir())) and not path.is_relative_to(Path.cwd())
