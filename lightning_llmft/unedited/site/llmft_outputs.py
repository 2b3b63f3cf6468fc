"""Under `llmft check`, keeps the command's own code from changing files that were there before it began.

What it writes to such a file goes to a scratch folder, and removing one does nothing. So there is nothing to put back,
however the check ends. New files are written, and noted. Like its neighbour, it uses the standard library alone.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")


class _Wrapper:
    """No function, since a class that keeps ``open`` as an attribute would bind that."""

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(around, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__  # type: ignore[attr-defined]


class Outputs:
    """A file is the user's if it was last changed before the folder ``notes`` got its file ``began``."""

    def __init__(self, notes: Path) -> None:
        self._notes, self._open = notes, open
        self._not_removed: set[Path | None] = set()
        # The file system's clock, which may not be this host's.
        self._began = (notes / "began").stat().st_mtime_ns
        caches = [*filter(None, map(os.environ.get, _CACHES)), "~/.cache", "~/.triton", "/dev", "/proc", "/sys"]
        homes = [notes, *(Path(os.path.expanduser(one)) for one in caches)]  # noqa: PTH111
        self._free = [home for one in homes if not Path.cwd().is_relative_to(home := one.resolve())]

    def guard(self) -> None:
        builtins.open = io.open = _Wrapper(open, self._opening)
        os.remove, os.unlink = _Wrapper(os.remove, self._removing), _Wrapper(os.unlink, self._removing)
        os.rename, os.replace = _Wrapper(os.rename, self._moving), _Wrapper(os.replace, self._moving)
        os.mkdir = _Wrapper(os.mkdir, self._making)
        shutil.rmtree = _Wrapper(shutil.rmtree, self._removing)  # type: ignore[assignment]

    def guard_saving(self, module: Any, function: str, argument: str) -> None:
        """For one that opens its file in native code. ``argument`` is its second."""

        def saving(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if argument in kwargs:
                kwargs[argument] = self._target(kwargs[argument])
            return original(*args[:1], *map(self._target, args[1:2]), *args[2:], **kwargs)

        setattr(module, function, _Wrapper(getattr(module, function), saving))

    def _guarded(self, name: Any, *, follows_link: bool = True) -> Path | None:
        if not isinstance(name, (str, bytes, os.PathLike)):
            return None
        given = Path(os.fsdecode(name))
        path = Path(os.path.realpath(given.parent), given.name)
        path = Path(os.path.realpath(path)) if follows_link or not path.is_symlink() else path
        return None if any(map(path.is_relative_to, self._free)) or path.suffix in (".pyc", ".lock") else path

    def _is_users(self, path: Path | None) -> bool:
        """A folder is if any file in it is."""
        with suppress(OSError):
            files = () if path is None else path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
            return any((one.is_file() or one.is_symlink()) and one.lstat().st_mtime_ns < self._began for one in files)
        return False

    def _target(self, name: Any, *, reads: bool = False) -> Any:
        if (path := self._guarded(name)) is None or path.is_dir():
            return name
        if not self._is_users(path):
            self._note("written", path)
            return name
        self._note("spared", path)
        copy = Path(tempfile.mkdtemp(dir=self._notes), path.name)
        return str(shutil.copyfile(path, copy) if reads else copy)

    def _opening(self, original: Callable[..., Any], /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(mode, str) and set(mode) & set("wa+") and "x" not in mode:
            file = self._target(file, reads="r" in mode)
        return original(file, mode, *args, **kwargs)

    def _removing(self, original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        # `rmtree` has looked at what it names by a descriptor.
        if kwargs.get("dir_fd") is None and self._is_users(found := self._guarded(path, follows_link=False)):
            self._not_removed.add(found)
            return self._note("spared", found)
        return original(path, *args, **kwargs)

    def _making(self, original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        is_there = self._not_removed and self._guarded(path) in self._not_removed
        return None if is_there else original(path, *args, **kwargs)

    def _moving(self, original: Callable[..., Any], /, src: Any, dst: Any, **kwargs: Any) -> Any:
        source, target = self._guarded(src, follows_link=False), self._guarded(dst, follows_link=False)
        if self._is_users(target):
            self._note("spared", target)
            return shutil.rmtree(src) if Path(os.fsdecode(src)).is_dir() else os.remove(src)  # noqa: PTH107
        self._note("written", target)
        if source and self._is_users(source):
            self._note("spared", source)
            return (shutil.copytree if source.is_dir() else shutil.copyfile)(source, dst)
        return original(src, dst, **kwargs)

    def _note(self, kind: str, path: Path | None) -> None:
        if path:
            with suppress(OSError), self._open(self._notes / kind, "ab") as file:
                file.write(os.fsencode(path) + b"\n")
