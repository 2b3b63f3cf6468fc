"""Checksums of checkpoints on disk, and the newest one that matches them. Nothing is unpickled.

A file from ``torch.save`` is a zip archive with a CRC-32 for each tensor, which ``torch.load`` does not check.
A folder gets a manifest, written last, so that it also shows that the folder is complete.
"""

import json
import os
import pickletools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from lightning_llmft.arguments import user_path
from lightning_llmft.errors import ConfigurationError, DamagedCheckpoint, LLMFTWarning
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.text import listed

MANIFEST_NAME = "llmft-checksums.json"
MANIFEST_VERSION = 1
# A key that marks a file without an optimizer.
WEIGHTS_ONLY = "llmft_weights_only"
# transformers deletes it once a checkpoint that a signal asked for is written.
_SENTINEL = "checkpoint-is-incomplete.txt"
# More than are saved within the reach of a rollback.
_CHECKPOINTS_KEPT = 256
_CHUNK = 1 << 24
_LARGEST_INDEX = 1 << 28
_FOLDER_NAME = re.compile(r".*\.ckpt|checkpoint[-_]\d+")
_FOLDER_MARKS = (MANIFEST_NAME, ".metadata", "meta.pt", "trainer_state.json", "random_states_0.pkl")


def seal_checkpoint(path: Path, step: int, collectives: Collectives, *, weights_only: bool = False) -> None:
    """Gives a folder its manifest. Every rank must call it once its own files are written."""
    if collectives.rank == 0:
        with suppress(OSError, ValueError):
            _mark_of(path).unlink()
    collectives.any(False)  # all files are written
    path, names = collectives.broadcast((path, _files_in(path) if collectives.rank == 0 and path.is_dir() else None))
    if names is None:
        return
    files = _digests(path, names, collectives)
    if collectives.rank == 0:
        scratch = path / f".{MANIFEST_NAME}"
        try:
            manifest = {"version": MANIFEST_VERSION, "step": step, "weights_only": weights_only, "files": files}
            scratch.write_text(json.dumps(manifest, indent=1))
            scratch.replace(path / MANIFEST_NAME)
        except OSError as error:
            warnings.warn(f"{path} was saved without checksums: {error}.", LLMFTWarning, stacklevel=2)
    collectives.any(False)  # no rank goes on to load or delete a folder that is not sealed yet


class SavedCheckpoints:
    """The latest that a run has written, each with its step."""

    def __init__(self, *, writes_marks: bool) -> None:
        self._writes_marks = writes_marks
        self._steps: dict[Path, int] = {}

    def note(self, path: Path, step: int) -> None:
        self._steps.pop(path, None)
        self._steps = dict([*self._steps.items(), (path, step)][-_CHECKPOINTS_KEPT:])

    def disown_since(self, step: int) -> list[tuple[Path, str]]:
        """Marks those that are whole, but hold the results of a step that has since proved wrong."""
        wrong = [
            (path, f"{path} was saved after step {step}, which has proved wrong. No restart will use it.")
            for path, saved_at in self._steps.items()
            if saved_at > step
        ]
        for path, cause in wrong:
            del self._steps[path]
            with suppress(OSError):
                if self._writes_marks and path.exists():
                    _mark_of(path).write_text(f"{cause}\n")
        return wrong


def _mark_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.llmft-wrong")


def verify_checkpoint(path: Path, collectives: Collectives) -> bool:
    """Returns whether it has checksums, and raises if they are wrong. The ranks share the reading."""
    path, is_folder, is_disowned = collectives.broadcast(
        (path, path.is_dir(), bool(path.name) and _mark_of(path).exists())
    )
    if is_disowned:
        raise DamagedCheckpoint(
            f"{path} holds the results of a faulty step. To load it anyway, delete {_mark_of(path)}."
        )
    if is_folder:
        manifest = collectives.together(lambda: _manifest(path) if collectives.rank == 0 else None)
        if (expected := collectives.broadcast(manifest and manifest["files"])) is None:
            return False
        expected.pop(_SENTINEL, None)
        found = _digests(path, list(expected), collectives)
        wrong = [name for name in expected if found[name] != expected[name]]
    else:
        results = collectives.together(lambda: _wrong_records(path, collectives))
        if collectives.any(results is None):
            return False
        wrong = collectives.union(results or ())
    if wrong:
        raise DamagedCheckpoint(f"{path} is damaged: the checksum of {listed(wrong)} is wrong.")
    return True


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The checkpoint with the highest step in or below ``folder`` that matches its checksums, or ``None``.

    Each one that is passed over, because it is cut short, damaged or has no checksums, gives an ``LLMFTWarning``.
    """
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
        raise ConfigurationError(f"latest_checkpoint: `folder` must be a local folder, got {folder!r}.")
    root = user_path(folder)
    if root.is_file():
        raise ConfigurationError(f"latest_checkpoint: {root} is a file. Give the folder that holds the checkpoints.")
    return newest_good(find_checkpoints(root))


def newest_good(candidates: Iterable[Path], *, weights_suffice: bool = False) -> Path | None:
    ranked = []
    for path in candidates:
        try:
            if (step := _step_of(path, weights_suffice)) is not None:
                ranked.append((step, path.stat().st_mtime_ns, path))
        except (DamagedCheckpoint, OSError) as error:
            _pass_over(str(error))
    for *_, path in sorted(ranked, reverse=True):
        try:
            if verify_checkpoint(path, Collectives(torch.device("cpu"))):
                return path
            _pass_over(f"{path} has no checksums.")
        except DamagedCheckpoint as error:
            _pass_over(str(error))
    return None


def find_checkpoints(root: Path) -> Iterator[Path]:
    """Whatever looks like a checkpoint, good or not."""
    if _is_checkpoint_folder(root) and any((root / mark).exists() for mark in _FOLDER_MARKS):
        yield root
        return
    for parent, folders, files in os.walk(root):
        found = [name for name in folders if _is_checkpoint_folder(Path(parent, name))]
        folders[:] = [name for name in folders if name not in found]
        yield from (Path(parent, name) for name in found)
        yield from (Path(parent, name) for name in files if name.endswith((".ckpt", ".pt", ".pth")))


def _pass_over(cause: str) -> None:
    warnings.warn(f"{cause} It is passed over.", LLMFTWarning, stacklevel=3)


def _is_checkpoint_folder(path: Path) -> bool:
    return bool(_FOLDER_NAME.fullmatch(path.name)) or any((path / mark).exists() for mark in _FOLDER_MARKS)


def _step_of(path: Path, weights_suffice: bool) -> int | None:
    """``None`` for a file that no run can resume from, such as weights alone."""
    if path.is_dir():
        if (manifest := _manifest(path)) is None:
            raise DamagedCheckpoint(f"{path} has no checksums: it was cut short, or saved without FaultDetector.")
        return None if manifest.get("weights_only") and not weights_suffice else manifest["step"]
    step, keys, previous = None, set(), None
    try:
        with zipfile.ZipFile(path) as archive:
            index = next(one for one in archive.infolist() if one.filename.endswith("/data.pkl"))
            for opcode, argument, _ in pickletools.genops(archive.open(index).read(_LARGEST_INDEX)):
                if "PUT" in opcode.name or opcode.name == "MEMOIZE":
                    continue
                if previous == "global_step" and step is None and isinstance(argument, int):
                    step = argument
                if (previous := argument) in ("optimizer_states", "pytorch-lightning_version", WEIGHTS_ONLY):
                    keys.add(argument)
    except Exception as error:  # what a damaged archive raises depends on where it is damaged
        raise DamagedCheckpoint(f"{path} is cut short or damaged ({error or 'it has no index'}).") from error
    if keys == {"pytorch-lightning_version"} or WEIGHTS_ONLY in keys:
        return None
    return -1 if step is None and path.suffix == ".ckpt" else step


def _wrong_records(path: Path, collectives: Collectives) -> list[str] | None:
    """``None`` if there is nothing to check against. A missing file is left to the framework's own error."""
    try:
        with path.open("rb") as file:
            is_legacy = file.read(2) == b"\x80\x02"  # a plain pickle, as before PyTorch 1.6
    except OSError:
        return None
    if is_legacy:
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            if not any(record.CRC for record in records):  # torch.serialization.set_crc32_options(False)
                return None
            return [one.filename for one in records[collectives.rank :: collectives.size] if not _reads(archive, one)]
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is cut short, damaged, or not a checkpoint ({error}).") from error


def _reads(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bool:
    try:
        with archive.open(record) as file:
            while file.read(_CHUNK):
                pass
    except zipfile.BadZipFile:
        return False
    return True


def _files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(MANIFEST_NAME))
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _digests(folder: Path, names: list[str], collectives: Collectives) -> dict[str, str | None]:
    own = {name: _digest(folder / name) for name in names[collectives.rank :: collectives.size]}
    found = {name: digest for part in collectives.gather(own) for name, digest in part.items()}
    # Another host may not see every file yet, or ever.
    unseen = [name for name in names if found[name] is None]
    return found | collectives.broadcast({name: _digest(folder / name) for name in unseen if collectives.rank == 0})


def _digest(path: Path) -> str | None:
    import xxhash  # only folders need it

    digest = xxhash.xxh3_128()
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    except OSError:
        return None
    return digest.hexdigest()


def _manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error}).") from error
    if not isinstance(manifest, dict) or not all(isinstance(manifest.get(key), int) for key in ("version", "step")):
        raise DamagedCheckpoint(f"{path} is damaged: it lacks a version or a step.")
    if manifest["version"] > MANIFEST_VERSION:
        raise ConfigurationError(f"{path} has version {manifest['version']}. Upgrade lightning-llmft.")
    files = manifest.get("files")
    if not isinstance(files, dict) or not files or not all(map(_is_entry, files.items())):
        raise DamagedCheckpoint(f"{path} is damaged: its list of files is wrong.")
    return manifest


def _is_entry(entry: tuple[str, object]) -> bool:
    name = PurePosixPath(entry[0])
    return isinstance(entry[1], str) and not name.is_absolute() and ".." not in name.parts
