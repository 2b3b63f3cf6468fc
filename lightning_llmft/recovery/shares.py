"""Replicas hold the same tensors, so each rank keeps one share of them, and a restore gathers the shares.

Cutting a share needs no other rank. Whether the shares belong together is settled when they are needed.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_llmft.engine.health import Health
from lightning_llmft.errors import LLMFTWarning, UnrecoverableFault
from lightning_llmft.measure.copies import is_packed
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import Checksums, Scan, checksum, checksums, inner_tensors
from lightning_llmft.pytorch.bits import raw_bytes
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.writes import untraced

# What one collective carries. A transfer takes about twice this much device memory, whatever the model's size.
CHUNK_BYTES = 1 << 25
# A tensor with fewer elements for each rank is not worth a collective.
_LEAST_ELEMENTS = 64
# Each rank's part of a chunk travels behind its checksum, and stays aligned.
_HEADER = 16
_MOST_TRANSFERS = 3
_CHECKSUMS = Scan(checksums=True)


@dataclass(frozen=True)
class Share:
    """Of a tensor with this shape and dtype.

    Attributes:
        sums: The checksum of each chunk of the share. ``None`` if the tensor was wrong when it was cut.
    """

    shape: torch.Size
    dtype: torch.dtype
    sums: Pending[list[int] | None]


class Held(NamedTuple):
    """This rank's share of a tensor whose whole has ``checksum``."""

    checksum: int
    share: Share
    device: torch.device
    read: Callable[[], Tensor | None]


class Transfer(NamedTuple):
    """``source`` is a rank whose live tensor is right. Without one, the shares are gathered."""

    name: str
    source: int | None
    sums: list[int]


@dataclass(eq=False)
class Shares:
    _collectives: Collectives
    _health: Health
    is_replicated: Callable[[str], bool]

    def cut(self, name: str, tensor: Tensor) -> Tensor | None:
        """A view of this rank's share, or ``None`` for a tensor that it keeps whole.

        Shares are equally long, so where the ranks do not divide a tensor they overlap by the remainder.
        """
        ranks, rank = self._collectives.size, self._collectives.rank
        if not self.is_replicated(name) or (array := _array_of(tensor)) is None:
            return None
        stride, rest = divmod(array.numel(), ranks)
        return array.view(-1)[rank * stride : (rank + 1) * stride + rest] if stride >= _LEAST_ELEMENTS else None

    def describe(self, parts: dict[str, Tensor], wholes: Mapping[str, Tensor], sums: Checksums) -> dict[str, Share]:
        """Of the ``parts`` that were just cut. It does not wait for the device."""
        found = _chunk_sums(parts, self._collectives.size, wholes, sums)
        arrays = {name: inner_tensors(wholes[name])[0] for name in parts}
        return {name: Share(array.shape, array.dtype, found[name]) for name, array in arrays.items()}

    def plan(
        self, held: dict[str, Held], live: Mapping[str, Tensor], sums: Checksums
    ) -> tuple[list[Transfer], list[str]]:
        """What must travel for every rank to have these tensors, and those that this rank finds lost. A collective.

        ``sums`` are the checksums of the ``live`` tensors.
        """
        collectives = self._collectives
        first = collectives.broadcast({name: one.checksum for name, one in held.items()})
        wrong = dict.fromkeys(name for name, one in held.items() if sums.get(name) != one.checksum)
        # A snapshot that was taken after the replicas had parted holds shares of different tensors.
        alike = {name for name, one in held.items() if first.get(name) == one.checksum}
        votes = [(name not in alike, name in wrong, -1 if name in wrong else collectives.rank) for name in first]
        transfers, lost = [], [name for name in wrong if name not in first]
        for name, (differs, is_needed, source) in zip(first, collectives.maxima(votes), strict=True):
            if not is_needed:
                continue
            chunks: list[int] | None = []
            if differs:
                chunks = None
            elif source < 0:
                chunks = self._verified(held[name])
            elif source == collectives.rank:
                chunks = _chunk_sums({name: inner_tensors(live[name])[0]}, 1, live, first)[name].result()
            if chunks is None:
                lost.append(name)
            else:
                transfers.append(Transfer(name, None if source < 0 else source, chunks))
        return transfers, lost

    def _verified(self, held: Held) -> list[int] | None:
        if (part := held.read()) is None:
            return None
        found = [checksum(chunk.to(held.device)) for chunk in _chunks(part, self._collectives.size)]
        return found if found == held.share.sums.result() else None

    def carry(self, transfer: Transfer, held: Held, live: Tensor | None) -> Tensor | None:
        """Writes into ``live`` if it fits, and else returns a new tensor. A collective."""
        share, rank, ranks = held.share, self._collectives.rank, self._collectives.size
        if transfer.source == rank:
            assert live is not None
            whole = raw_bytes(inner_tensors(live)[0])
            for _ in self._exchange(transfer, whole, len(whole), 1):
                pass
            return None
        array = None if live is None else _array_of(live)
        fresh = None
        if array is None or (array.shape, array.dtype) != (share.shape, share.dtype):
            array = fresh = torch.empty(share.shape, dtype=share.dtype, device=held.device)
        rows = ranks if transfer.source is None else 1
        target, stride = raw_bytes(array), array.numel() // rows * array.itemsize
        # The last share alone reaches beyond these rows.
        table, last = target[: rows * stride].view(rows, stride), target[(rows - 1) * stride :]
        own = held.read() if transfer.source is None else None
        for start, arrived in self._exchange(transfer, None if own is None else raw_bytes(own), len(last), rows):
            end = start + arrived.shape[1]
            table[:, start:end].copy_(arrived[:, : max(stride - start, 0)])
            if end > stride:
                last[start:end].copy_(arrived[-1])
        return fresh

    def _exchange(self, transfer: Transfer, own: Tensor | None, length: int, rows: int) -> Iterator[tuple[int, Tensor]]:
        """Yields each chunk's start and a row of bytes from each sender, once all ranks have it right."""
        collectives, width = self._collectives, _width(rows)
        for number, start in enumerate(range(0, length, width)):
            size = min(width, length - start)
            failures = 0
            while failures < _MOST_TRANSFERS:
                sent = torch.zeros(_HEADER + size, dtype=torch.uint8, device=collectives.device)
                if own is not None:
                    sent[:8].view(torch.int64).fill_(transfer.sums[number])
                    sent[_HEADER:].copy_(own[start : start + size])
                arrived = collectives.exchange(sent, transfer.source)
                found = _CHECKSUMS(arrived[:, _HEADER:].unbind()).result().checksums
                expected = arrived[:, :8].flatten().cpu().view(torch.int64)
                if not collectives.any(found.tolist() != expected.tolist()):
                    break
                failures += 1
            else:
                self._health.damage()
                raise UnrecoverableFault(
                    f"{transfer.name} arrived with a wrong checksum {_MOST_TRANSFERS} times while the ranks restored "
                    "a snapshot, so the link between them or their memory is faulty. Resume from the newest checkpoint."
                )
            if failures:
                message = f"{transfer.name} was damaged on its way between the ranks, and was sent again."
                warnings.warn(message, LLMFTWarning, stacklevel=2)
            yield start, arrived[:, _HEADER:]


def _array_of(tensor: Tensor) -> Tensor | None:
    """Its memory, if that is one run of bytes."""
    if is_packed(tensor) or getattr(tensor, "is_paged", False) or len(inner := inner_tensors(tensor)) != 1:
        return None
    array = inner[0]
    is_dense = array.layout == torch.strided and not (array.is_quantized or array.is_nested or array.is_conj())
    return untraced(array) if is_dense and array.is_contiguous() else None


def _width(rows: int) -> int:
    return max(CHUNK_BYTES // rows // _HEADER, 1) * _HEADER


def _chunks(part: Tensor, rows: int) -> tuple[Tensor, ...]:
    return raw_bytes(part).split(_width(rows))


def _chunk_sums(
    parts: dict[str, Tensor], rows: int, wholes: Mapping[str, Tensor], expected: Checksums
) -> dict[str, Pending[list[int] | None]]:
    """The wholes are read after their parts. If they are still right, no flip has got into a chunk's checksum."""
    chunks: list[Tensor] = []
    places = {}
    for name, part in parts.items():
        start = len(chunks)
        chunks += _chunks(part, rows)
        places[name] = slice(start, len(chunks))
    scanned, after = _CHECKSUMS(chunks), checksums({name: wholes[name] for name in parts})

    def sums_of(name: str) -> Pending[list[int] | None]:
        place, right = places[name], expected[name]
        return scanned.then(lambda found: found.checksums[place].tolist() if after.result()[name] == right else None)

    return {name: sums_of(name) for name in parts}
