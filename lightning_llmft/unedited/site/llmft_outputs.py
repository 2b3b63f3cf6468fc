"""Under `llmft check`, keeps the command's own code from changing files that were there before it began.

What it writes to such a file goes to a shadow in a scratch folder, and removing one does nothing. So there is nothing
to put back, however the check ends. New files are written, and noted. Like its neighbour, it uses the standard library
alone.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_CACHES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)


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
    """A file is the user's if it is older than the file ``began`` in the folder ``notes``, and not noted as new."""

    def __init__(self, notes: Path) -> None:
        self._notes, self._open, self._shadows = notes, open, notes / "shadows"
        self._not_removed: set[Path | None] = set()
        # The file system's clock, which may not be this host's.
        self._began = (notes / "began").stat().st_mtime_ns
        caches = [*filter(None, map(os.environ.get, _CACHES)), "~/.cache", "~/.triton", "/dev", "/proc", "/sys"]
        homes = [notes, *(Path(os.path.expanduser(one)) for one in caches)]  # noqa: PTH111
        self._free = [home for one in homes if not Path.cwd().is_relative_to(home := one.resolve())]

    def guard(self) -> None:
        builtins.open = io.open = _Wrapper(open, self._opening)
        shutil.rmtree = _Wrapper(shutil.rmtree, self._removing)  # type: ignore[assignment]
        guards: dict[str, Any] = {
            "open": self._opening_descriptor,
            "truncate": self._truncating,
            "utime": self._touching,
        }
        guards |= dict.fromkeys(("remove", "unlink"), self._removing) | {"mkdir": self._making}
        for name, around in (guards | dict.fromkeys(("rename", "replace"), self._moving)).items():
            setattr(os, name, _Wrapper(getattr(os, name), around))

    def guard_saving(self, owner: Any, function: str, argument: str) -> None:
        """For a function or method that opens its file in native code. ``argument`` is its second."""

        def saving(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if argument in kwargs:
                kwargs[argument] = self._target(kwargs[argument])
            return original(*args[:1], *map(self._target, args[1:2]), *args[2:], **kwargs)

        wrapper = _Wrapper(getattr(owner, function), saving)
        setattr(owner, function, functools.partialmethod(wrapper) if isinstance(owner, type) else wrapper)

    def _guarded(self, name: Any, *, follows_link: bool = True) -> Path | None:
        if not isinstance(name, (str, bytes, os.PathLike)):
            return None
        given = Path(os.fsdecode(name))
        path = Path(os.path.realpath(given.parent), given.name)
        path = Path(os.path.realpath(path)) if follows_link or not path.is_symlink() else path
        # An empty lock is one that processes share. Others, such as dvc.lock, hold data.
        is_lock = path.suffix == ".lock" and not (path.is_file() and path.stat().st_size)
        is_cache = path.suffix == ".pyc" or any(part.startswith("torchinductor_") for part in path.parts)
        return None if is_lock or is_cache or any(map(path.is_relative_to, self._free)) else path

    def _is_users(self, path: Path | None) -> bool:
        """A folder is if any file in it is."""
        with suppress(OSError):
            return path is not None and any(self._is_old(one) and not self._is_new(one) for one in _files(path))
        return False

    def _is_old(self, file: Path) -> bool:
        """A copy or a skewed clock may have put the time of its content into the future, but not that of its inode."""
        status = file.lstat()
        return min(status.st_mtime_ns, status.st_ctime_ns) < self._began

    def _is_new(self, path: Path) -> bool:
        with suppress(OSError), self._open(self._notes / "written", "rb") as file:
            return os.fsencode(path) + b"\n" in file
        return False

    def _shadow(self, path: Path) -> Path:
        return self._shadows / path.relative_to(path.anchor)

    def _target(self, name: Any, *, keeps_content: bool = False) -> Any:
        """Where a write to ``name`` goes."""
        if (path := self._guarded(name)) is None or path.is_dir():
            return name
        if not self._is_users(path):
            self._note_new(path)
            return name
        self._note("spared", path)
        (shadow := self._shadow(path)).parent.mkdir(parents=True, exist_ok=True)
        if keeps_content and not shadow.exists():
            shutil.copyfile(path, shadow)
        return str(shadow)

    def _source(self, name: Any) -> Any:
        """A job may read back what it has written, such as its settings."""
        path = self._guarded(name) if self._shadows.exists() else None
        return str(self._shadow(path)) if path and self._shadow(path).is_file() else name

    def _opening(self, original: Callable[..., Any], /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(mode, str) and "opener" not in kwargs:  # an opener has its own idea of the name
            if "x" in mode:
                self._note_new(self._guarded(file))
            else:
                file = (
                    self._target(file, keeps_content="w" not in mode) if set(mode) & set("wa+") else self._source(file)
                )
        return original(file, mode, *args, **kwargs)

    def _opening_descriptor(
        self, original: Callable[..., Any], /, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("dir_fd") is None and flags & os.O_EXCL:
            self._note_new(self._guarded(path))
        elif kwargs.get("dir_fd") is None and flags & (os.O_WRONLY | os.O_RDWR):
            path = self._target(path, keeps_content=not flags & os.O_TRUNC)
        return original(path, flags, *args, **kwargs)

    def _truncating(self, original: Callable[..., Any], /, path: Any, length: int) -> Any:
        return original(self._target(path, keeps_content=True), length)

    def _touching(self, original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        """It would make the user's file look new."""
        found = self._guarded(path) if kwargs.get("dir_fd") is None else None
        return None if found and found.is_file() and self._is_users(found) else original(path, *args, **kwargs)

    def _removing(self, original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        # `rmtree` has looked at what it names by a descriptor.
        if kwargs.get("dir_fd") is None and self._is_users(found := self._guarded(path, follows_link=False)):
            self._not_removed.add(found)
            return self._note("spared", found)
        return original(path, *args, **kwargs)

    def _making(self, original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        if (found := self._guarded(path) if kwargs.get("dir_fd") is None else None) and found in self._not_removed:
            return None
        original(path, *args, **kwargs)
        return self._note("saved", found) if self._is_training else None

    def _moving(self, original: Callable[..., Any], /, src: Any, dst: Any, **kwargs: Any) -> Any:
        source, target = self._guarded(src, follows_link=False), self._guarded(dst, follows_link=False)
        is_folder = (given := Path(os.fsdecode(src))).is_dir()
        if self._is_users(target):
            self._note("spared", target)
            if is_folder:
                return shutil.rmtree(src)
            shutil.copyfile(src, dst)  # to its shadow
            return given.unlink()
        if self._is_users(source):  # a folder may hold every checkpoint of a run, so it is not copied
            self._not_removed.add(source)
            self._note("spared", source)
            return None if is_folder else shutil.copyfile(src, dst)
        for one in [given, *given.rglob("*")] if is_folder else [given]:
            self._note_new(target and target / one.relative_to(given))
        return original(src, dst, **kwargs)

    @property
    def _is_training(self) -> bool:
        return (self._notes / "training").exists()

    def _note_new(self, path: Path | None) -> None:
        """Unless another program has made it just now. What training has saved will be removed."""
        if path and not os.path.lexists(path):
            self._note("written", path)
        if path and self._is_training and self._is_new(path):
            self._note("saved", path)

    def _note(self, kind: str, path: Path | None) -> None:
        if path:
            with suppress(OSError), self._open(self._notes / kind, "ab") as file:
                file.write(os.fsencode(path) + b"\n")


def _files(path: Path) -> Iterator[Path]:
    found = path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
    return (one for one in found if one.is_file() or one.is_symlink())
