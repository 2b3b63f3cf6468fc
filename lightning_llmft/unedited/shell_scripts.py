"""`llmft check` can hold back what Python does to files, but not what a shell does. So it reads the script first."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.text import printable

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_PROGRAMS = ("rm", "mv", "cp", "rsync", "tee", "truncate")
_REDIRECTIONS = (">", ">>", ">|", "&>", "&>>")


def refuse_file_changes(command: list[str]) -> None:
    for name, script in _scripts(command):
        for number, line in enumerate(script.splitlines(), 1):
            if word := _first_change(line):
                raise ConfigurationError(
                    f"line {number} of {printable(name)} changes files with `{word}`, which the check cannot hold "
                    "back. Check the training command alone, or a copy of the script without that."
                )


def _scripts(command: list[str]) -> Iterator[tuple[str, str]]:
    shell = None
    for before, word in pairwise(["", *command]):
        if shell and before.startswith("-") and before.endswith("c") and not before.startswith("--"):
            yield f"the command for {shell}", word
        elif (shell and not word.startswith("-")) or word.endswith(_SUFFIXES):
            with suppress(OSError):
                yield word, Path(word).read_text(errors="replace")
        shell = word if Path(word).name in _SHELLS else shell if word.startswith("-") else None


def _first_change(line: str) -> str | None:
    lexer = shlex.shlex(line.removesuffix("\\"), punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # a quote that spans lines
        words = line.split()
    for word, after in pairwise([*words, ""]):
        if word.rpartition("/")[2] in _PROGRAMS or (word in _REDIRECTIONS and not after.startswith("/dev/")):
            return word
    return None
