"""The ``llmft`` command: finds the subcommand, and turns the project's errors into plain messages."""

import argparse
import errno
import io
import sys
import traceback
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from lightning_llmft.arguments import install_hint
from lightning_llmft.errors import ConfigurationError, LLMFTError

# Each is a module here with run(argv) -> int, which is imported only when chosen.
_COMMANDS = {
    "abft": "profile checksummed matrix products on a model",
    "campaign": "inject many faults into a recipe, and report how it fails",
    "check": "run a few steps of your job: what protection covers, and what it costs",
    "demo": "fine-tune three times: clean, with faults, and with faults and protection",
    "detector": "train or evaluate a detector model on campaigns",
    "fit": "fine-tune a language model from a recipe",
    "io": "trace a job's I/O, compare the tools, and advise on checkpoints",
    "replay": "run the operator of an evidence file again, and say whether this device errs",
    "report": "write one HTML page on a run: can it be trusted, and which device should go",
    "run": "protect an unedited script or trainer command",
    "screen": "test this node's devices: exit 0 if good, 1 if bad, 2 if unknown",
    "strikes": "list the devices that had faults, and the hosts to exclude",
}
# Their status 1 is a finding, which a failure of their own must not pass for.
_JUDGES = ("check", "replay", "screen")
_NEED_RECIPES = ("abft", "demo", "fit")
# What the recipes extra in pyproject.toml installs.
_RECIPES = ("transformers", "peft", "datasets", "jsonargparse", "docstring_parser", "matplotlib", "torchdata")
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status: 2 for a wrong argument, config or file, 1 for a stopped run, 75 for bad hardware."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a character
    parser = _parser()
    try:
        # Only the first word is parsed here. The rest, --help too, belongs to the subcommand.
        name = parser.parse_args(argv[:1]).command
        if name is None:
            parser.print_help(sys.stderr)
            return 2
        if name in _NEED_RECIPES and (missing := ", ".join(one for one in _RECIPES if find_spec(one) is None)):
            hint = install_hint("recipes")
            raise ConfigurationError(f"`llmft {name}` needs the recipes extra (not installed: {missing}). {hint}")
        return import_module(f"lightning_llmft.cli.{name}").run(argv[1:])
    except LLMFTError as error:
        print(f"llmft: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigurationError) else getattr(error, "exit_code", 1)
    except Exception as error:
        if argv[0] in _JUDGES:
            traceback.print_exc(limit=0 if isinstance(error, OSError) else None)
            return 2
        if not (isinstance(error, OSError) and error.errno in _STORAGE_ERRORS):
            raise
        print(f"llmft: {error}. What was saved before is kept.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:  # argparse ends --help and usage errors this way.
        if isinstance(stop.code, int):
            return stop.code
        raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llmft",
        description="Keeps LLM training correct on faulty hardware.",
        epilog="Run `llmft COMMAND --help` for a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"llmft {version('lightning-llmft')}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser
