"""Reads strace's output, with or without -f, -ff, -y, -T and time stamps."""

import functools
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from lightning_llmft.io.schema import Run
from lightning_llmft.io.tally import Process, Tally, marked_phase, phase_of_child
from lightning_llmft.text import counted

_PREFIX = r"(?:\[pid +(\d+)\] +|(\d+)(?:<[^>]*>)? +)?(?:\d[\d:]*[:.][\d.]+ +)?(?:\[ *[0-9a-f?]+\] +)*"
# The stacks of -k, and the table of -C.
_ASIDE = re.compile(r"> .*|% time .*|-{6}[ -]*|\d+\.\d+ +\d+\.\d+ +\d+ .*")
LINE = re.compile(_PREFIX + r"(?:(\w+)\((.*)|<\.\.\. (\w+) resumed> ?(.*)|(\+\+\+|---|strace:) .*)")
_RESULT = re.compile(r"(.*)\) += (\?|-?\d+|0x[0-9a-f]+)(?:<([^>]*)>+)?(?:[ (][^<]*)?(?:<(?:(\d+\.\d+)|\w+)>)?")
_DESCRIPTOR = re.compile(r"(-?\d+|AT_FDCWD)(?:<([^>]*)>+(?:\(deleted\))?)?")
_TEXT = re.compile(r'"((?:[^"\\]|\\.)*)"')
_UNFINISHED = "<unfinished ...>"

# For each form of read and write, which argument from the end is its offset.
_OFFSETS = {"{}": 0, "{}v": 0, "p{}64": 1, "p{}": 1, "p{}v": 1, "p{}v2": 2}
_TRANSFERS = {form.format(verb): (verb == "write", at) for verb in ("read", "write") for form, at in _OFFSETS.items()}
_COPIES = ("sendfile", "copy_file_range", "splice")
_OPENS = ("open", "openat", "openat2", "creat")
_FORKS = ("clone", "clone3", "fork", "vfork")
_METADATA = re.compile(
    r"(new)?[fl]?stat(at|x|fs|64)?|f?access(at2?)?|lseek|getdents(64)?|f(data)?sync|f?truncate|fallocate|"
    r"(read|un|sym)?link(at)?|rename(at2?)?|mkdir(at)?|rmdir|f?ch(mod|own)(at)?|utimensat|flock|fadvise64"
)
# What `llmft io trace` asks for. Every other call runs at full speed.
TRACED = ",".join(
    ["%file", "%process", "%fstat", "close", "lseek", "mmap", "fcntl", "fsync", "fdatasync", "ftruncate", "fallocate"]
    + [f"?{name}" for name in (*_TRANSFERS, *_COPIES, "getdents64", "dup", "dup2", "dup3", "flock", "fadvise64")]
)


@dataclass(slots=True)
class _Handle:
    path: str
    position: int | None = None


@dataclass(slots=True)
class _Task:
    """A process, shared by its threads."""

    process: Process = field(default_factory=Process)
    handles: dict[str, _Handle] = field(default_factory=dict)
    folder: str = ""


def read_strace(traces: list[dict[Path, str]]) -> Run:
    """Each of the ``traces`` is from one start of strace: a file, or those of -ff with their processes' numbers."""
    tally, readers = Tally(), []
    for files in traces:
        readers.append(reader := _Reader(tally))  # of its own, since two hosts may use the same number
        for path, pid in files.items():
            tally.read(path, "strace", functools.partial(reader.count, default_pid=pid if len(files) > 1 else ""))
    if unnamed := sum(reader.unnamed for reader in readers):
        tally.gaps.append(
            f"{counted(unnamed, 'read or write call')} used files whose opening is not in the trace, and are "
            "left out. Run strace with -y."
        )
    if any(reader.has_forked and len(reader.seen) < 2 for reader in readers):
        tally.gaps.append("The job started threads or processes, which were not traced. Run strace with -f.")
    if tally.has_phases and any(len(files) > 1 and one.has_threads for files, one in zip(traces, readers, strict=True)):
        tally.notes.append("With -ff, what threads did falls outside the phases. Run strace with -f.")
    return tally.run("strace", next(iter(traces[0])))


class _Reader:
    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.unnamed = 0
        self.has_forked = self.has_threads = False
        self.seen: set[str] = set()
        self._tasks: dict[str, _Task] = {}
        self._unfinished: dict[str, tuple[str, str]] = {}

    def count(self, line: str, default_pid: str) -> None:
        if (match := LINE.fullmatch(line)) is None:
            if _ASIDE.fullmatch(line):
                return
            raise ValueError(line)
        bracketed, plain, name, rest, resumed, ending, event = match.groups()
        pid = bracketed or plain or default_pid
        if len(self.seen) < 2:
            self.seen.add(pid)
        if event:
            if event == "+++":
                self._forget(pid)
            return
        task = self._tasks.get(pid) or self._newcomer(pid)
        task.process.thread = pid
        if resumed:
            if (begun := self._unfinished.pop(pid, None)) is None:
                return
            name, rest = resumed, begun[1] + ending
        if rest.endswith((_UNFINISHED, "<detached ...>")):
            self._unfinished[pid] = name, rest.rpartition("<")[0]
        elif (result := _RESULT.fullmatch(rest)) is None:
            raise ValueError(line)
        elif name in ("exit", "exit_group"):
            self._forget(pid)
        elif result[2] != "?":
            seconds = None if result[4] is None else float(result[4])
            self._call(task, name, result[1], int(result[2], 16 if "x" in result[2] else 10), result[3], seconds)

    def _forget(self, pid: str) -> None:
        self._tasks.pop(pid, None)
        self._unfinished.pop(pid, None)

    def _newcomer(self, pid: str) -> _Task:
        """A child often speaks before its parent's call has returned."""
        for parent, (name, arguments) in reversed(self._unfinished.items()):
            if name in _FORKS and parent in self._tasks:
                return self._tasks.setdefault(pid, _child(self._tasks[parent], arguments))
        # On a terminal, strace leaves out the number while there is only one process.
        return self._tasks.setdefault(pid, self._tasks.get("") or _Task())

    def _call(
        self, task: _Task, name: str, arguments: str, result: int, opened: str | None, seconds: float | None
    ) -> None:
        if name in _TRANSFERS:
            writes, from_end = _TRANSFERS[name]
            offset = int(arguments.rsplit(",", 2)[-from_end]) if from_end else -1
            self._transfer(task, arguments, writes, result, offset, seconds)
        elif name in _COPIES:
            first, second, *_ = re.findall(r"(?:^|, )(\d+(?:<[^>]*>)?)", arguments)
            for descriptor, writes in ((first, name == "sendfile"), (second, name != "sendfile")):
                self._transfer(task, descriptor, writes, result, -1, seconds and seconds / 2)
        elif name in _OPENS:
            path = _unescaped(opened) if opened else self._named(task, arguments)
            self.tally.metadata(task.process, path, seconds)
            if result >= 0:
                task.handles[str(result)] = _Handle(path, 0)
        elif name == "close":
            if handle := self._handle(task, arguments):
                self.tally.metadata(task.process, handle.path, seconds, counts=False)
                task.handles.pop(arguments.partition("<")[0], None)
        elif name.startswith("mmap"):
            self.tally.has_mappings = True
            _, length, protection, _, descriptor = arguments.split(", ", 4)
            if result > 0 and "EXEC" not in protection and (handle := self._handle(task, descriptor)):
                self.tally.mapping(task.process, handle.path, int(length))
        elif name.startswith("dup") or (name == "fcntl" and "F_DUPFD" in arguments):
            task.handles.pop(str(result), None)
            if result >= 0 and (handle := self._handle(task, arguments)):
                task.handles[str(result)] = handle
        elif name in _FORKS and result > 0:
            self.has_forked, self.has_threads = True, self.has_threads or "CLONE_THREAD" in arguments
            self._tasks.setdefault(str(result), _child(task, arguments))
        elif name == "chdir" and result == 0:
            task.folder = self._named(task, arguments)
        elif _is_metadata(name):
            self._metadata(task, name, arguments, result, seconds)

    def _metadata(self, task: _Task, name: str, arguments: str, result: int, seconds: float | None) -> None:
        path = self._named(task, arguments)
        if phase := marked_phase(path):
            task.process.phase, self.tally.has_phases = phase, True
            return
        if name == "lseek" and result >= 0 and (handle := self._handle(task, arguments)):
            handle.position = result
        self.tally.metadata(task.process, path, seconds)

    def _transfer(
        self, task: _Task, descriptor: str, writes: bool, size: int, offset: int, seconds: float | None
    ) -> None:
        if (handle := self._handle(task, descriptor)) is None:
            self.unnamed += not re.match(r"[012]\b", descriptor)
            return
        size, start = max(size, 0), handle.position if offset < 0 else offset
        self.tally.transfer(task.process, handle.path, writes, size, start, seconds)
        if offset < 0 and start is not None:
            handle.position = start + size

    def _handle(self, task: _Task, arguments: str) -> _Handle | None:
        """Of the first argument."""
        if (match := _DESCRIPTOR.match(arguments)) is None:
            return None
        number, shown = match.groups()
        if number == "AT_FDCWD":
            task.folder = _unescaped(shown) if shown else task.folder
            return _Handle(task.folder)
        handle = task.handles.get(number)
        if shown and (handle is None or handle.path != _unescaped(shown)):
            handle = task.handles[number] = _Handle(_unescaped(shown))
        return handle

    def _named(self, task: _Task, arguments: str) -> str:
        """The path that a call is about, from a descriptor, a name, or both."""
        handle, descriptor = self._handle(task, arguments), _DESCRIPTOR.match(arguments)
        text = _TEXT.match(arguments, descriptor.end() + 2 if descriptor else 0)
        base = handle.path if handle else "" if descriptor else task.folder
        if not (text and text[1]):
            return base
        return posixpath.normpath(posixpath.join(base or "/(working folder)", _unescaped(text[1])))


def _child(parent: _Task, arguments: str) -> _Task:
    if "CLONE_THREAD" in arguments:
        return parent
    return _Task(Process(phase_of_child(parent.process.phase)), dict(parent.handles), parent.folder)


@functools.cache
def _is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(name))


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="backslashreplace")
