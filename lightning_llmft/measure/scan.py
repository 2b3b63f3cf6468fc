"""One pass over many tensors, wherever they live, for their checksums, sums, peaks and dot products."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain, compress, repeat
from operator import not_, or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.measure import scan_native, scan_reference, scan_triton
from lightning_llmft.measure.pending import Pending, ready
from lightning_llmft.measure.scan_native import DEVICE, FIRST_MEASURABLE, HOST, KIND, KIND_OF, KINDS
from lightning_llmft.measure.scan_reference import MEASURABLE, Wanted
from lightning_llmft.pytorch.bits import dense_parts
from lightning_llmft.pytorch.shards import local

Checksums = dict[str, int]
Partners = Sequence[Tensor | None] | None
Homes = Sequence[torch.device | None] | None

_CPU = torch.device("cpu")
_PLAIN = frozenset({Tensor, nn.Parameter})


class Rows(NamedTuple):
    """An entry for each tensor. What was not asked for is 0, as is everything of a tensor without elements or memory.

    Attributes:
        checksums: Of the bytes in logical order: the same on every back end, whatever the strides.
        peaks: The largest magnitude, or NaN if there is one.
        measurable: Whether the values are floats that can be read. Complex ones count as pairs of those. Integers,
            and subclasses that pack their values into several tensors, have only a checksum.
    """

    checksums: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    peaks: np.ndarray
    dots: np.ndarray
    measurable: np.ndarray


class Scan:
    """Reads each byte once, sums in a fixed order, and keeps nothing between calls.

    Args:
        moments: Sums, sums of squares, and dot products with the partners.
    """

    def __init__(self, *, checksums: bool = False, peaks: bool = False, moments: bool = False) -> None:
        self._wanted = Wanted(checksums * Wanted.CHECKSUMS | peaks * Wanted.PEAKS | moments * Wanted.MOMENTS)
        self._has_dots = moments

    def __call__(self, tensors: Sequence[Tensor], partners: Partners = None, homes: Homes = None) -> Pending[Rows]:
        """Host memory is read now, and a device's in the order of its current stream, without a wait.

        A tensor with memory of its own costs no Python call, whatever its class. A wrapper costs a few, and makes the
        others cost one. A sparse, complex or meta tensor makes them all cost a few.

        Args:
            partners: The dot product is 0 with one that is None, has no memory, or has another shape or device.
            homes: Where to read bitsandbytes' paged tensors, which claim to be on the CPU. No other tensor heeds it.
        """
        for name, given in (("partners", partners), ("homes", homes)):
            if given is not None and len(given) != len(tensors):
                raise ValueError(f"There are {len(given)} {name} for {len(tensors)} tensors.")
        partners = partners if self._has_dots else None
        if _any_wrapper(tensors, partners):
            tensors = list(map(local, tensors))
            partners = partners and [None if partner is None else local(partner) for partner in partners]
            if _any_wrapper(tensors, partners):
                wrapped = map(or_, map(_wraps, map(type, tensors)), map(_wraps, map(type, partners or repeat(None))))
                return self._by_parts(tensors, partners, homes, list(map(not_, wrapped)))
        return self._by_table(tensors, partners, homes) or self._by_parts(tensors, partners, homes)

    def _by_table(self, tensors: Sequence[Tensor], partners: Partners, homes: Homes) -> Pending[Rows] | None:
        loaded = scan_native.library()
        if loaded is None or (described := scan_native.describe(loaded, tensors, partners)) is None:
            return None
        table, is_in_host_memory = described
        measurable = table[:, KIND] >= FIRST_MEASURABLE
        paged = _paged(tensors, homes)
        if is_in_host_memory and not paged and on_host(_CPU):
            return ready(_rows(scan_native.scan(loaded, table, self._wanted), measurable))
        if paged:
            table[list(paged), DEVICE] = list(paged.values())
        results = np.zeros((5, len(table)), np.int64)
        places, launched = [], []
        for index in sorted(set(table[:, DEVICE].tolist()), reverse=True):
            device = _CPU if index == HOST else torch.device("cuda", index)
            place = np.flatnonzero(table[:, DEVICE] == index)
            if on_host(device):
                results[:, place] = scan_native.scan(loaded, table[place], self._wanted)
            elif (found := scan_triton.scan(table[place], device, self._wanted)) is None:
                return None
            else:
                places.append(place)
                launched.append(found)

        def finish(copies: list[Tensor]) -> Rows:
            for place, copy in zip(places, copies, strict=True):
                results[:, place] = np.from_dlpack(copy)
            return _rows(results, measurable)

        return Pending(launched, finish)

    def _by_reference(
        self, tensors: Sequence[Tensor], partners: Sequence[Tensor | None], homes: Homes
    ) -> Pending[Rows]:
        for index in set(_paged(tensors, homes).values()):
            torch.cuda.synchronize(index)  # the host is about to read what the device writes
        measurable = np.array([tensor.dtype in MEASURABLE for tensor in tensors], bool)
        columns = [scan_reference.scan(*pair, self._wanted) for pair in zip(tensors, partners, strict=True)]

        def finish(copies: list[Tensor]) -> Rows:
            return _rows(np.array(list(map(np.from_dlpack, copies)), np.int64).reshape(-1, 5).T.copy(), measurable)

        return Pending(columns, finish)

    def _by_parts(
        self, tensors: Sequence[Tensor], partners: Partners, homes: Homes, whole: Sequence[bool] = ()
    ) -> Pending[Rows]:
        """Scans the arrays that each tensor is made of, and merges their rows. Those marked ``whole`` are one."""
        parts = list(compress(tensors, whole))
        others = list(compress(partners or repeat(None), whole))
        owners, keys = list(compress(range(len(tensors)), whole)), [1] * len(parts)
        values_at = np.full(len(tensors), -1)
        values_at[owners] = range(len(owners))
        for owner in np.flatnonzero(values_at < 0).tolist():
            tensor, partner = tensors[owner], partners[owner] if partners else None
            arrays, values = _arrays(tensor)
            parts += arrays
            others += [None] * len(arrays)
            owners += [owner] * len(arrays)
            keys += [_part_key(number) for number in range(len(arrays))]
            if values is None:
                continue
            values_at[owner] = len(parts) - 1
            if partner is not None and tensor.layout == partner.layout == torch.strided:
                other = _arrays(partner)[1]
                if other is not None and other.shape == values.shape and other.device == values.device:
                    others[-1] = other
        given = parts, others, homes and [homes[owner] for owner in owners]

        def merge(rows: Rows) -> Rows:
            sums = np.zeros(len(values_at), np.int64)
            np.add.at(sums, owners, rows.checksums * np.array(keys, np.int64))
            # Place -1 is the appended zero.
            return Rows(sums, *(np.append(column, column.dtype.type(0))[values_at] for column in rows[1:]))

        if (found := self._by_table(*given)) is None and any(whole):
            return self._by_parts(tensors, partners, homes)
        return (found or self._by_reference(*given)).then(merge)


def on_host(device: torch.device) -> bool:
    """Whether work on this device is done when its call returns. If not, launches and waits are what it costs."""
    return device.type == "cpu"


def peak_on_host(tensor: Tensor) -> float | None:
    """Of a plain tensor of floats in host memory, or else None. Within a pass, a ``Scan`` costs more than the read."""
    if type(tensor) is not Tensor or not on_host(_CPU) or (loaded := scan_native.library()) is None:
        return None
    return scan_native.peak(loaded, tensor)


def checksums(tensors: Mapping[str, Tensor]) -> Pending[Checksums]:
    names = list(tensors)
    scanned = _CHECKSUMS(list(tensors.values()))
    return scanned.then(lambda rows: dict(zip(names, rows.checksums.tolist(), strict=True)))


def checksum(tensor: Tensor) -> int:
    return int(_CHECKSUMS([tensor]).result().checksums[0])


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold this rank's bytes of a tensor. They share its memory, and may be sparse."""
    inner: Any = local(tensor)
    if type(inner) in _PLAIN:
        return [inner]
    if hasattr(inner, "__tensor_flatten__"):
        held = (getattr(inner, name) for name in inner.__tensor_flatten__()[0])
        return [plain for part in held if isinstance(part, Tensor) for plain in inner_tensors(part)]
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        if _wraps(inner.__class__) and inner.numel() and not inner.data_ptr():
            _warn_of_hidden_bytes(type(inner).__name__)
            return []
        return [inner.detach()]


@functools.cache
def _wraps(kind: Any) -> bool:
    """Whether tensors of this class may keep their bytes anywhere but in their own storage."""
    if not issubclass(kind, Tensor | None):  # native code would take any object for a tensor
        raise TypeError(f"Only tensors can be scanned, got {kind.__name__}.")
    dispatch = getattr(kind, "__torch_dispatch__", Tensor.__torch_dispatch__)
    return dispatch is not Tensor.__torch_dispatch__ or hasattr(kind, "__tensor_flatten__")


def _any_wrapper(tensors: Sequence[Tensor], partners: Partners) -> bool:
    return any(map(_wraps, set(map(type, chain(tensors, partners or ())))))


def _arrays(tensor: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """Strided tensors with memory and a dtype that the back ends know, and the last again if it holds the values."""
    inner = inner_tensors(tensor)
    arrays = []
    for part in inner:
        if part.is_meta:
            continue
        if part.is_nested:
            pieces = part.detach().unbind()
        elif part.layout != torch.strided or part.is_quantized:
            pieces = tuple(dense_parts(part.detach().to_dense() if part.is_mkldnn else part))
        else:
            pieces = (part,)
        arrays += [_of_known_dtype(piece) for piece in pieces if _has_memory(piece)]
    has_values = len(inner) == 1 and inner[0].dtype == tensor.dtype and not inner[0].is_nested
    return arrays, arrays[-1] if has_values and arrays and arrays[-1].dtype in MEASURABLE else None


def _has_memory(tensor: Tensor) -> bool:
    """Sharding frees a weight's storage and leaves its shape."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
    return not tensor.numel() or (needed <= tensor.untyped_storage().nbytes() and not tensor._is_zerotensor())


def _of_known_dtype(tensor: Tensor) -> Tensor:
    if tensor.dtype in KIND_OF:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.detach().view(KINDS[tensor.itemsize.bit_length() - 1])


@functools.cache
def _part_key(number: int) -> int:
    """1 for the first, so that a wrapper has the checksum of the one tensor that it wraps."""
    return scan_reference.signed(scan_reference.key(number) | 1) if number else 1


def _paged(tensors: Sequence[Tensor], homes: Homes) -> dict[int, int]:
    """The CUDA device of each tensor in managed memory, by its place."""
    if not torch.cuda.is_initialized():
        return {}
    places = compress(range(len(tensors)), map(getattr, tensors, repeat("is_paged"), repeat(False)))
    return {at: _home_index(tensors[at], homes[at] if homes else None) for at in places if tensors[at].is_cpu}


def _home_index(tensor: Tensor, home: torch.device | None) -> int:
    index = home.index if home is not None and home.type == "cuda" else getattr(tensor, "page_deviceid", None)
    return torch.cuda.current_device() if index is None else index


def _rows(results: np.ndarray, measurable: np.ndarray) -> Rows:
    floats = results.view(np.float64)
    return Rows(results[0], floats[1], floats[2], floats[3], floats[4], measurable)


@functools.cache
def _warn_of_hidden_bytes(name: str) -> None:
    warnings.warn(
        f"Tensors of the class {name} have neither memory of their own nor `__tensor_flatten__`, so they are not "
        "checked.",
        LLMFTWarning,
        stacklevel=2,
    )


_CHECKSUMS = Scan(checksums=True)
