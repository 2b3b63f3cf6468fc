"""Comparing the checksums of ranks that should hold the same values."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from lightning_llmft.engine.events import ReplicasApart
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.measure.scan import Checksums
from lightning_llmft.text import listed

# Small enough that sums over two million ranks stay exact in a float64.
_DIGEST_RANGE = 2**32
# A warm-up may keep weights still for a step or two, which hides what a recipe never keeps equal.
_EARLY_UPDATES = 3


class Replicas:
    """Attributes:
    updates: Applied since protection began.
    """

    def __init__(self, loop: Loop, sink: Sink, verifier: StateVerifier) -> None:
        self._loop, self._sink, self._verifier, self._collectives = loop, sink, verifier, loop.collectives
        self.updates = 0
        self._apart: set[str] = set()
        self._partial: set[str] = set()
        self._terms: tuple[object, list[tuple[int, np.ndarray]]] = None, []
        weights = {name: slot.tensor for name, slot in loop.state.model_slots().items() if slot.kind == "parameter"}
        key_of, device = loop.parallelism.replica_key, self._collectives.device
        keys = {name: key for name, weight in weights.items() if (key := key_of(name, weight, device))}
        layouts = self._collectives.gather(dict(keys.values()))
        peers = {
            (kind, part): tuple(rank for rank, layout in enumerate(layouts) if layout.get(kind) == part)
            for kind, part in set(keys.values())
        }
        self._groups = {name: peers[key] for name, key in keys.items() if len(peers[key]) > 1}

    def group_of(self, name: str) -> tuple[int, ...]:
        """The ranks whose tensor of this name must equal this rank's."""
        owner = name.partition("[")[0]
        return () if name in self._apart or owner in self._verifier.self_updating else self._groups.get(owner, ())

    def digest(self) -> int:
        """This rank's term of a sum that is 0 if, and by a wide margin only if, all replicas agree."""
        if not self._groups:
            return 0
        sums = self._verifier.sums
        # Both sets only grow.
        if self._terms[0] != (layout := (sums.names, len(self._apart), len(self._verifier.self_updating))):
            places: dict[tuple[int, ...], list[int]] = {}
            for place, name in enumerate(sums.names):
                places.setdefault(self.group_of(name), []).append(place)
            rank, groups = self._collectives.rank, filter(None, places)
            self._terms = layout, [(1 - len(one) if rank == one[0] else 1, np.array(places[one])) for one in groups]
        return sum(int(sums.values[members].sum()) % _DIGEST_RANGE * weight for weight, members in self._terms[1])

    def compare(self) -> dict[str, list[int]]:
        """The tensors on which replicas disagree, each with the ranks that a majority outvotes."""
        own = {name: value for name, value in self._verifier.sums.by_name().items() if self.group_of(name)}
        everyone: list[Checksums] = self._collectives.gather(own)
        mine = []
        for name in own:
            values = {rank: everyone[rank].get(name) for rank in self.group_of(name)}
            common, votes = Counter(values.values()).most_common(1)[0]
            if votes < len(values):
                losers = [rank for rank, value in values.items() if value != common]
                mine.append((name, tuple(losers) if 2 * votes > len(values) else (), None in values.values()))
        found: dict[str, list[int]] = {}
        for name, outvoted, is_partial in self._collectives.union(mine):
            found.setdefault(name, []).extend(outvoted)
            if is_partial:
                self._partial.add(name)
        return found

    def may_be_meant(self, names: Iterable[str]) -> list[str]:
        """Those that a recipe may never have kept equal. DDP leaves no such doubt about what all ranks hold."""
        early, whole = self.updates <= _EARLY_UPDATES, self._loop.parallelism.has_whole_replicas
        doubtful = (early and not whole) or self._loop.parallelism.has_local_updates
        unsynced = tuple(self._loop.state.companions) if early else ()  # no wrapper has broadcast those
        return [name for name in names if doubtful or name in self._partial or name.startswith(unsynced)]

    def set_apart(self, names: list[str], *, meant: bool) -> None:
        self._apart.update(names)
        if names and meant:
            message = f"the ranks keep different values of {listed(names)}, so those are not compared."
            self._sink.event(ReplicasApart(names[:20], message=f"step {self._loop.step}: {message}"))
