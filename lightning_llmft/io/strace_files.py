"""Which of strace's files belong together. It records no job, so names, forks and time stamps have to tell."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from lightning_llmft.files.decoding import lines_of
from lightning_llmft.io.jobs import Part
from lightning_llmft.io.strace import LINE

_NUMBERED = re.compile(r"(.*)\.(\d+)(\.(?:gz|bz2|xz))?")
_RANK = re.compile(r"rank[-_.]?\d+", re.IGNORECASE)
_FORK = re.compile(r"(?:[\d:.]+ +|\[[^]]*\] +)*(?:clone3?|v?fork)\(.*\) += (\d+)")
_COMMAND = re.compile(r"execve\((.*\]), ")
_STAMP = re.compile(r"(?:\[pid +\d+\] +|\d+(?:<[^>]*>)? +)?(?:(\d\d):(\d\d):(\d\d(?:\.\d+)?)|(\d{9,}\.\d+)) ")
_DAY = 86_400
# Below this, a file's number is more likely a rank's or a repeat's than a process's.
_LOWEST_PID = 100


@dataclass
class _File:
    path: Path
    number: int | None  # that -ff may have given it
    span: tuple[float, float] | None = None
    command: str = ""  # if it begins with one
    children: list[int] = field(default_factory=list)


def number_of(path: Path) -> str:
    return match[2] if (match := _NUMBERED.fullmatch(path.name)) else ""


def strace_parts(paths: list[Path]) -> list[Part]:
    """One for each time that strace was started."""
    families = defaultdict(list)
    for file in map(_survey, paths):
        match = _NUMBERED.fullmatch(file.path.name) if file.number is not None else None
        families[file.path.with_name(f"{match[1]}.*") if match else file.path].append(file)
    parts = []
    for name, family in families.items():
        for tree in (trees := _trees(sorted(family, key=lambda file: file.number or 0))):
            spans = [file.span for file in tree if file.span]
            span = (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None
            scope = _RANK.sub("rank", str(tree[0].path if len(trees) > 1 or tree[0].number is None else name))
            parts.append(Part([file.path for file in tree], scope, span, tree[0].command))
    return parts


def _trees(family: list[_File]) -> list[list[_File]]:
    """Of files that differ only in their number. A parent comes before its children."""
    by_number = {file.number: file for file in family}
    forked = {child for file in family for child in file.children if child != file.number} & by_number.keys()
    if not forked and all((file.number or 0) < _LOWEST_PID for file in family):
        return [[file] for file in family]
    heads = [file for file in family if file.number not in forked]
    # Without the forks in the trace, a child that runs another program looks like a first process.
    commands = [file.command for file in heads if file.command]
    trees: list[list[_File]] = []
    left = {file.path: file for file in family}
    for head in heads:
        begins = head.command and (forked or head.command == commands[0])
        if not trees or (begins and any(file.command for file in trees[-1])):
            trees.append([])
        waiting = [head]
        while waiting:
            if file := left.pop(waiting.pop().path, None):
                trees[-1].append(file)
                waiting += [by_number[child] for child in reversed(file.children) if child in by_number]
    # Numbers that were used twice can make a ring, which has no head.
    return [*trees[:-1], [*(trees[-1] if trees else ()), *left.values()]]


def _survey(path: Path) -> _File:
    file = _File(path, int(number) if (number := number_of(path)) else None)
    start = end = None
    days, is_first = 0, True
    for line in lines_of(path):
        if is_first and (call := LINE.fullmatch(line)) and not line.startswith("strace:"):
            is_first, command = False, _COMMAND.search(line)
            file.command = command[1] if command else ""
            if call[1] or call[2]:  # -f names the process in each line, and -ff does not
                file.number = None
            if file.number is None and not _STAMP.match(line):
                break
        if stamp := _STAMP.match(line):
            moment = float(stamp[4]) if stamp[4] else 3600 * int(stamp[1]) + 60 * int(stamp[2]) + float(stamp[3])
            days += end is not None and not stamp[4] and moment + (days + 0.5) * _DAY < end
            end = moment + days * _DAY
            start = end if start is None else start
        if file.number is not None and ("clone" in line or "fork" in line) and (fork := _FORK.match(line)):
            file.children.append(int(fork[1]))
    if start is not None and end is not None:
        file.span = start, max(start, end)
    return file
