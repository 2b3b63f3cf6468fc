"""Running the user's command so that its Trainers are protected, and saying so if none was."""

import json
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_llmft import run_notes
from lightning_llmft.text import counted, printable, say
from lightning_llmft.unedited.options import OPTIONS_VARIABLE

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
# Seconds. Loading a large model and its data takes a while.
_PATIENCE = 900


@contextmanager
def reporting(options: dict[str, Any]) -> Iterator[tuple[Path, dict[str, str]]]:
    """The folder in which the command's processes leave their notes, and the environment that makes them do so."""
    # In the working folder if possible, which the hosts of a cluster share.
    shared = Path.cwd() if os.access(".", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".llmft-run-", dir=shared, ignore_cleanup_errors=True) as folder:
        site = str(Path(__file__).parent / "site")
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH")))),
            OPTIONS_VARIABLE: json.dumps(options),
            run_notes.FOLDER_VARIABLE: folder,
        }
        yield Path(folder), os.environ | variables


def run_protected(command: list[str], options: dict[str, Any]) -> int:
    """Returns the command's exit code, as a shell would give it."""
    with reporting(options) as (notes, environment):
        try:
            code = _supervise(command, environment, lambda: _tell_if_unprotected(notes, "nothing is protected yet"))
        except OSError as error:
            say(cannot_run(command[0], error), logging.ERROR)
            return 127 if isinstance(error, FileNotFoundError) else 126
        _tell_if_unprotected(notes, "NOTHING WAS PROTECTED")
        if runs := len(run_notes.read(notes, "protected") or ""):
            # The count shows a stage of a pipeline that has slipped through.
            other = run_notes.read(notes, "other_loop")
            say(f"protected {counted(runs, 'training run')}{f', but not all: {printable(other)}' if other else '.'}")
        if code and (cause := run_notes.read(notes, "bad_device")) is not None:
            say(printable(cause), logging.ERROR)
            return os.EX_TEMPFAIL
        return code


def cannot_run(program: str, error: OSError) -> str:
    return f"cannot run {printable(program)}: {error.strerror}.{_hint(program)}"


def _hint(program: str) -> str:
    if "=" in program:
        return " Set variables in front of `llmft`."
    runner = {".py": "python", ".sh": "bash"}.get(Path(program).suffix)
    return f" Did you mean `{runner} {printable(program)}`?" if runner else ""


def _supervise(command: list[str], environment: dict[str, str], when_patience_ends: Callable[[], None]) -> int:
    """The command shares our process group, and with that the terminal."""
    awaited = {*_PASSED_ON, signal.SIGCHLD, signal.SIGALRM}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        # Python ignores these two for itself.
        defaults = signal.SIGPIPE, signal.SIGXFSZ
        child = os.posix_spawnp(command[0], command, environment, setsigmask=before, setsigdef=defaults)
        signal.alarm(_PATIENCE)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            number, is_from_terminal = _next_signal(awaited)
            if number == signal.SIGALRM:
                when_patience_ends()
            elif number in _PASSED_ON and not is_from_terminal:  # a second Ctrl-C would mean "at once"
                os.kill(child, number)
    finally:
        signal.alarm(0)
        while signal.sigpending() & awaited:  # they were meant for the command
            signal.sigwait(awaited)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _next_signal(awaited: set[signal.Signals]) -> tuple[int, bool]:
    """With whether a key sent it to the whole group. macOS does not tell who sent it."""
    keys = signal.SIGINT, signal.SIGQUIT
    if not hasattr(signal, "sigwaitinfo"):
        return (number := signal.sigwait(awaited)), number in keys and os.isatty(0)
    found = signal.sigwaitinfo(awaited)
    return found.si_signo, found.si_signo in keys and found.si_code > 0  # from the kernel


def _tell_if_unprotected(notes: Path, finding: str) -> None:
    if run_notes.read(notes, "protected") is None:
        say(f"{finding}: {printable(why_unprotected(notes))}", logging.WARNING)


def why_unprotected(notes: Path) -> str:
    if not (reason := run_notes.read(notes, "other_loop") or run_notes.read(notes, "unprotected")):
        has_started = run_notes.read(notes, "started") is not None
        seen = "Lightning or transformers Trainer has begun to train" if has_started else "Python process has reported"
        reason = (
            f"no {seen}. The command must keep PYTHONPATH as it finds it, and start Python without -I, -E or -S. For "
            "hosts that do not share this folder, put `llmft run` inside the launcher: `srun llmft run -- python ...`."
        )
    return reason
