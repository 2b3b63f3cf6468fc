"""Where snapshots keep their tensors: host memory or a folder."""

import contextlib
import itertools
import shutil
import socket
import tempfile
import warnings
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil
import torch
from filelock import FileLock
from torch import Tensor

from lightning_llmft.errors import LLMFTWarning, UnsupportedSetup
from lightning_llmft.measure.copies import copy_of, is_packed
from lightning_llmft.pytorch.bits import raw_bytes
from lightning_llmft.text import byte_size, listed, say

# Left for the data loader, activations and everything else on the host.
_HEADROOM = 0.8
_PREFIX = "llmft-snapshots-"


class Store(Protocol):
    place: str

    def put(self, tensor: Tensor, *, overlap: bool = False) -> Any:
        """Copies a tensor and returns a handle. With ``overlap``, it must not change before ``finish_copies``."""

    def finish_copies(self) -> None:
        """Whatever the device does from now on comes after the copies. The host does not wait."""

    def await_copies(self) -> None: ...

    def get(self, handle: Any) -> Tensor | None:
        """The copy, or ``None`` if it is gone."""

    def release(self, handle: Any) -> None: ...

    def require(self, size: int, also_on_host: int = 0) -> None:
        """Raises unless ``size`` bytes in all fit here, while the run itself takes ``also_on_host`` more."""

    def trim(self) -> None:
        """Gives back whatever is held for reuse."""

    def close(self) -> None: ...


def open_store(folder: Path | None, limit: int | None, neighbours: int) -> Store:
    """``neighbours`` counts the ranks that share this host's memory and disks."""
    return FolderStore(folder, limit, neighbours) if folder else HostStore(limit, neighbours)


def _is_array(tensor: Tensor) -> bool:
    """Other tensors are rare, and get a fresh copy in host memory each time."""
    return tensor.layout == torch.strided and not is_packed(tensor)


class HostStore:
    """Reuses its buffers, because fresh pages cost more than the copy. A GPU's go to pinned ones, unawaited."""

    place = "host memory"

    def __init__(self, limit: int | None, neighbours: int = 1) -> None:
        self._limit, self._neighbours = limit, neighbours
        self._free: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = {}
        self._held = 0
        self._spare_room = self._planned = 0
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        self._overlapping: set[torch.device] = set()
        self._unawaited: set[torch.device] = set()

    def put(self, tensor: Tensor, *, overlap: bool = False) -> Tensor:
        if not _is_array(tensor):
            return copy_of(tensor, torch.device("cpu"))
        source, tensor = tensor, tensor.detach()
        spare = self._free.get((tensor.shape, tensor.dtype))
        buffer = spare.pop() if spare else self._allocate(tensor)
        if not tensor.is_cuda:
            if getattr(source, "is_paged", False):  # in managed memory, which a kernel may still be writing
                torch.cuda.synchronize()
            return buffer.copy_(tensor)
        device = tensor.device
        stream = torch.cuda.current_stream(device)
        if overlap:
            side = self._side_streams.get(device) or self._side_streams.setdefault(device, torch.cuda.Stream(device))
            side.wait_stream(stream)
            tensor.record_stream(stream := side)
            self._overlapping.add(device)
        self._unawaited.add(device)
        with torch.cuda.stream(stream):
            return buffer.copy_(tensor, non_blocking=True)

    def _allocate(self, like: Tensor) -> Tensor:
        self._held += like.nbytes
        # The pinned allocator rounds up to a power of two, which the check at the start did not count on.
        rounded = 1 << max(like.nbytes - 1, 0).bit_length()
        if like.is_cuda and self._spare_room >= rounded - like.nbytes:
            self._spare_room -= rounded - like.nbytes
            with contextlib.suppress(RuntimeError):  # over the limit on locked memory
                return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")

    def finish_copies(self) -> None:
        while self._overlapping:
            device = self._overlapping.pop()
            torch.cuda.current_stream(device).wait_stream(self._side_streams[device])

    def await_copies(self) -> None:
        while self._unawaited:
            torch.cuda.synchronize(self._unawaited.pop())

    def get(self, handle: Tensor) -> Tensor:
        self.await_copies()
        return handle

    def release(self, handle: Tensor) -> None:
        if _is_array(handle):
            self._free.setdefault((handle.shape, handle.dtype), []).append(handle)

    def require(self, size: int, also_on_host: int = 0) -> None:
        if size <= self._planned:  # by now the other ranks of this host may have taken their shares
            return
        room = self._held + max(0, int(_HEADROOM * available_host_memory()) // self._neighbours - also_on_host)
        if size > (room := room if self._limit is None else min(room, self._limit)):
            raise UnsupportedSetup(
                f"DualRecovery needs {byte_size(size)} of host memory for snapshots, and may use "
                f"{byte_size(room)}. Keep them on disk with DualRecovery(snapshot_dir=...), give the job more "
                "memory (and raise `max_host_gb` if you set it), or use FaultDetector alone."
            )
        self._planned, self._spare_room = size, room - size

    def trim(self) -> None:
        self._held -= sum(buffer.nbytes for buffers in self._free.values() for buffer in buffers)
        self._free.clear()

    def close(self) -> None:
        self.trim()


class FolderStore:
    """Raw bytes in a private subfolder, which is removed at the end. What a full disk refuses goes to host memory."""

    def __init__(self, folder: Path, limit: int | None = None, neighbours: int = 1) -> None:
        self._limit, self._neighbours = limit, neighbours
        self._reserved = (1 - _HEADROOM) * available_host_memory()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(folder)
            # Locked before it has the name by which other runs look for it.
            new = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=folder))
            self._lock = _lock_of(new, socket.gethostname())
            with contextlib.suppress(NotImplementedError):  # a file system without locks
                self._lock.acquire()
            self._folder = new.rename(folder / new.name.removeprefix("."))
        except OSError as error:
            raise UnsupportedSetup(f"DualRecovery cannot write to `snapshot_dir` {folder}: {error}.") from error
        self.place = f"disk in {folder}"
        self._numbers = itertools.count()
        self._in_memory = 0
        self._was_measured = self._has_overflowed = False

    def finish_copies(self) -> None:
        pass

    def await_copies(self) -> None:
        pass

    def put(self, tensor: Tensor, *, overlap: bool = False) -> Any:
        if not _is_array(tensor):
            return copy_of(tensor, torch.device("cpu"))
        path = self._folder / f"{next(self._numbers)}.bin"
        try:
            path.write_bytes(np.from_dlpack(raw_bytes(tensor.detach().cpu())).data)
        except OSError as error:
            with contextlib.suppress(OSError):
                path.unlink()
            return self._put_in_memory(tensor, f"Snapshots cannot be written to {self._folder.parent}: {error}.")
        return path, tensor.shape, tensor.dtype

    def _put_in_memory(self, tensor: Tensor, cause: str) -> Tensor:
        is_allowed = self._limit is None or self._in_memory + tensor.nbytes <= self._limit
        if not is_allowed or self._neighbours * tensor.nbytes > available_host_memory() - self._reserved:
            raise OSError(f"{cause} Host memory has no room for them either.")
        if not self._has_overflowed:
            self._has_overflowed = True
            warnings.warn(f"{cause} Until they can, host memory takes them.", LLMFTWarning, stacklevel=2)
        self._in_memory += tensor.nbytes
        return copy_of(tensor, torch.device("cpu"))

    def get(self, handle: Any) -> Tensor | None:
        if isinstance(handle, Tensor):
            return handle
        path, shape, dtype = handle
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        try:
            with path.open("rb") as file:
                return tensor if file.readinto(raw_bytes(tensor).numpy().data) == tensor.nbytes else None
        except OSError:
            return None

    def release(self, handle: Any) -> None:
        if not isinstance(handle, Tensor):
            with contextlib.suppress(OSError):
                handle[0].unlink()
        elif _is_array(handle):
            self._in_memory -= handle.nbytes

    def require(self, size: int, also_on_host: int = 0) -> None:
        """Only at the start. Later a write finds out."""
        is_start, self._was_measured = not self._was_measured, True
        if is_start and size > (room := shutil.disk_usage(self._folder).free // self._neighbours):
            raise UnsupportedSetup(
                f"DualRecovery needs {byte_size(size)} of {self.place} for snapshots, and {byte_size(room)} is "
                "free. Choose another `snapshot_dir`, or use FaultDetector alone."
            )

    def trim(self) -> None:
        pass

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.release()


def _lock_of(folder: Path, host: str) -> FileLock:
    return FileLock(folder / f"{host}.lock", timeout=0, thread_local=False)


def _remove_abandoned(parent: Path) -> None:
    """What killed runs left. A lock may not reach other hosts, so a free one is believed only on its own."""
    removed, doubtful = [], []
    for folder in sorted(one for one in parent.glob(f"{_PREFIX}*") if one.is_dir() and not one.is_symlink()):
        with contextlib.suppress(OSError):  # in use, gone meanwhile, or another user's
            host = next((lock.stem for lock in folder.glob("*.lock")), None)
            try:
                with _lock_of(folder, host) if host else contextlib.nullcontext():
                    if host == socket.gethostname():
                        shutil.rmtree(folder)
                        removed.append(folder.name)
                    elif any(folder.glob("*.bin")):
                        doubtful.append(folder.name)
            except NotImplementedError:
                doubtful.append(folder.name)
    if removed:
        say(f"removed the snapshots that killed runs left in {parent}: {listed(removed)}.")
    if doubtful:
        say(f"{parent} holds snapshots that may be left from killed runs: {listed(doubtful)}. If so, delete them.")


def available_host_memory(root: Path = Path("/")) -> int:
    """Free memory, within the limits that containers and SLURM set through cgroups."""
    available = [psutil.virtual_memory().available]
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        memberships = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers == "":
            mount, files = "", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount, files = "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            available += _room_in_cgroup(root / "sys/fs/cgroup" / mount / level, *files)
    return min(available)


def _room_in_cgroup(folder: Path, limit: str, usage: str, reclaimable: str) -> list[int]:
    try:
        counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used = int((folder / usage).read_text()) - int(counters.get(reclaimable, 0))
        return [int((folder / limit).read_text()) - used]
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return []
