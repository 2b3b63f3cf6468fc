"""The options of the commands that protect another one, from flags and a YAML file."""

import argparse
import math
import multiprocessing
import re
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_llmft.arguments import Problems, suggestion, user_path
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.files.yaml_files import naming_lines, read_yaml
from lightning_llmft.unedited.options import OPTIONS, check


def parse_command(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """The user's command, the options of its protection, and the flags that the caller has added to ``parser``."""
    own = argv.index("--") if "--" in argv else 0
    # Trainers spell their flags with underscores, and so will their users.
    spelt = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv[:own]]
    flags = vars(parser.parse_args(spelt + argv[own:]))
    command, config = flags.pop("command"), flags.pop("config", None)
    if not (command := command[1:] if command[:1] == ["--"] else command):
        parser.error(f"give the command to protect, as in: {parser.prog} -- python train.py")
    added = {name: flags.pop(name) for name in list(flags) if name not in OPTIONS}
    options = _read(config) if config else {}
    with naming_lines([config] if config else [], overridden=list(flags)):
        return command, _checked(options | flags), added


def _read(config: Path) -> dict[str, Any]:
    found = read_yaml(config, "config")
    if not isinstance(found, dict | None):
        raise ConfigurationError(f"The config {config} must hold options, such as `snapshot_every: 20`.")
    options: dict[str, Any] = {}
    with naming_lines([config]), Problems(str(config)) as problems:
        for key, value in (found or {}).items():
            name = str(key).lower().replace("-", "_")
            problems.require(name in OPTIONS, f"`llmft run` has no option `{key}`{suggestion(key, OPTIONS)}")
            problems.require(name not in options, f"`{key}` is given twice")
            options[name] = value
        if len(problems.found) > 3:
            problems.found[3:] = ["if this is the trainer's own config, it goes after the `--`"]
    return {name: value for name, value in options.items() if value is not None}


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Now, not after the model has loaded. In another process, so that this one stays small and has one thread."""
    for name, value in options.items():
        if (kind := OPTIONS[name].kind) == "path" and isinstance(value, str):
            options[name] = str(user_path(value).absolute())  # the command may change its folder
        elif kind in ("name", "fault") and isinstance(value, str | dict):
            options[name] = [value]
        elif kind == "number" and str(value).lower() in ("inf", ".inf"):
            options[name] = math.inf
    if options:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(check, options).result()
    return options


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _fault(text: str) -> dict[str, Any]:
    pairs = [[word.strip() for word in part.partition("=")] for part in text.split(",")]
    if not all(sign for _, sign, _ in pairs):
        raise argparse.ArgumentTypeError(f"expected pairs such as site=activation,step=20,bits=30, got {text!r}")
    patterns = "module", "parameter"  # a module may be named "0"
    return {name: value if name in patterns else _value(value) for name, _, value in pairs}


def command_parser(verb: str, description: str, hidden: Collection[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"llmft {verb}",
        usage=f"llmft {verb} [options] -- COMMAND",
        description=description,
        epilog=f"Example: llmft {verb} --snapshot-every 20 -- trl sft --config sft.yaml",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=user_path, metavar="FILE", help="a YAML file of these options; flags win")
    kinds: dict[str, dict[str, Any]] = {
        "flag": {"action": argparse.BooleanOptionalAction},
        "number": {"type": float, "metavar": "X"},
        "count": {"type": int, "metavar": "N"},
        "path": {"metavar": "PATH"},
        "word": {"metavar": "WORD"},
        "name": {"action": "append", "metavar": "NAME"},
        "fault": {"action": "append", "type": _fault, "metavar": "FAULT"},
    }
    for name, option in OPTIONS.items():
        flag = "--fault" if name == "faults" else f"--{name.replace('_', '-')}"
        parser.add_argument(
            flag, dest=name, help=argparse.SUPPRESS if name in hidden else option.purpose, **kinds[option.kind]
        )
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser
